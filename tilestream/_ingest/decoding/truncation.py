"""Load a Pillow image so that missing data is an error, never grey fill."""

import imagecodecs
import simplejpeg
from PIL import Image, ImageFile


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    if image.format == "JPEG":
        _check_scans(data)
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        _decode_strictly(image, data)
    image.load()


def _check_scans(data: bytes) -> None:
    """Pillow fills in the rest of a JPEG whose data stops at an end marker. A decode at 1/8 scale finds that."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        # Other complaints are about files that Pillow reads in full, or refuses by itself.
        if "premature end of data segment" in str(error):
            raise ValueError("the image data is truncated") from error


def _decode_strictly(image: ImageFile.ImageFile, data: bytes) -> None:
    """The program told Pillow to hide errors, in every thread. So decode once more, in a way that ignores the flag."""
    if image.format == "PNG":
        imagecodecs.png_decode(data)
    elif image.format == "JPEG2000":
        imagecodecs.jpeg2k_decode(data)
    elif image.format not in ("WEBP", "AVIF"):  # Their libraries raise whatever the flag says.
        for codec, box, offset, arguments in image.tile:
            if box is not None and codec in ("jpeg", "gif", "raw"):
                Image.frombytes(image.mode, (box[2] - box[0], box[3] - box[1]), data[offset:], codec, arguments)
