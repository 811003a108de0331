"""An image's JPEG tiles as they are, or as one file again with the same coefficients."""

import struct

import numpy as np

from tilestream._format.chunks import CHECKSUM_SIZE
from tilestream._read.fetch import checked, fetch
from tilestream._read.field import TiledField
from tilestream._read.plan import WINDOW, locate


def tiles_under(field: TiledField, layout: np.ndarray, box: tuple[int, int, int, int]) -> list[bytes]:
    """For a layout of one row, and a box of the stored image. They come row by row."""
    windows = np.zeros(1, WINDOW)
    windows["level"], windows["row"] = field.first_level[layout["part"][0]], layout["row"][0]
    windows["image_size"], windows["decoded"] = layout["size"][0], box
    plan = locate(field, windows, margins=False)
    return list(checked(field, plan, fetch(field, plan)).each(CHECKSUM_SIZE))


def jpeg_file(field: TiledField, layout: np.ndarray) -> bytes:
    """For a layout of one row."""
    from tilestream._codecs.jpeg import cut  # numba takes a while to import, and only JPEGs need it

    part, (height, width), orientation = (layout[name][0].tolist() for name in ("part", "size", "orientation"))
    data = cut.join(tiles_under(field, layout, (0, 0, height, width)), field.part(part).tile, height, width)
    if orientation == 1:
        return data
    # A TIFF header and one directory whose only entry is Orientation, a single SHORT.
    exif = b"Exif\0\0MM" + struct.pack(">HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
    return data[:2] + struct.pack(">HH", 0xFFE1, len(exif) + 2) + exif + data[2:]
