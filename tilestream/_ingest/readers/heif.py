"""HEIC and HEIF, through the optional pillow-heif."""

import io

import numpy as np

from tilestream._ingest.readers import limits
from tilestream._ingest.readers.rasters import FIRST_FRAME, normalised
from tilestream._ingest.records import Picture
from tilestream.errors import SourceError


def from_bytes(data: bytes, name: str) -> Picture:
    try:
        import pillow_heif
    except ImportError as error:
        raise SourceError(f"{name} is a HEIC file, which needs another package: pip install pillow-heif") from error
    file = pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)
    limits.check_whole(name, file.size[1], file.size[0])
    pixels = normalised(np.array(file))
    # The decoder has turned the image already. Its EXIF orientation only repeats what was done.
    return Picture(name, lambda: pixels, notes=[FIRST_FRAME] if len(file) > 1 else [])
