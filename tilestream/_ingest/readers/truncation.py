"""Load a Pillow image so that missing data is an error, never grey fill."""

import imagecodecs
import simplejpeg
from PIL import Image, ImageFile

from tilestream._codecs.jpeg import markers, parse
from tilestream._codecs.jpeg.tile import EOI

_TRUNCATED = "the image data is truncated"


def load(image: ImageFile.ImageFile, data: bytes) -> None:
    """A JPEG must have been through `whole_jpeg`."""
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        _decode_strictly(image, data)
    image.load()


def whole_jpeg(data: bytes) -> bytes:
    """Refuse a JPEG whose data stops at a marker, which Pillow would fill in. One that lacks only its EOI gets it."""
    found = [marker for marker in markers.walk(data) if marker.code not in markers.REMARKS]
    # libjpeg reports only its first complaint, so a harmless one must not come first.
    verified = _scans_are_whole(markers.tidy(data, found) + EOI)
    if verified and found[-1].code != markers.EOI and _has_every_scan(found):
        return data + EOI
    return data


def _scans_are_whole(data: bytes) -> bool:
    """Raises if one is not, and gives False if there is no telling. A decode at 1/8 scale is the quickest way."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)
        return True
    except ValueError as error:
        if "premature end of data segment" in str(error):
            raise ValueError(_TRUNCATED) from error

    # The complaint is about something else, such as junk after a scan, and may hide an early end.
    try:
        parse.parse(data)
    except parse.Truncated:
        raise ValueError(_TRUNCATED) from None
    except parse.Unsupported:
        return False
    return True


def _has_every_scan(found: list[markers.Marker]) -> bool:
    """Whether the scans bring the last bit of every coefficient. Arithmetic coding hides an early end, so never."""
    frame = next(marker for marker in found if marker.code in markers.FRAMES)
    scans = [marker.body for marker in found if marker.code == markers.SOS]
    components = frame.body[5]
    if frame.code == markers.SOF2:
        return sum(scan[0] * (scan[-2] - scan[-3] + 1) for scan in scans if scan[-1] % 16 == 0) == 64 * components
    return frame.code in (markers.SOF0, markers.SOF1) and sum(scan[0] for scan in scans) == components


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
