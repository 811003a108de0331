"""Files with more than 8 bits a sample, which Pillow would refuse or cut down to 8."""

import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
from PIL import ImageFile

from tilestream._ingest.decoding import exif, limits
from tilestream._ingest.decoding.rasters import normalised
from tilestream._ingest.records import Picture

_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # By colour type. Pillow keeps the bits of plain grey.
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class JpegFrame(NamedTuple):
    bits: int
    height: int
    width: int
    arithmetic: bool
    exif: bytes | None


def jpeg_frame(data: bytes) -> JpegFrame | None:
    """The frame header (ITU-T T.81, B.2.2), or None if the segments before it are not in order."""
    at, found = 2, None
    while at + 9 <= len(data) and data[at] == 0xFF:
        marker, length, bits, height, width = struct.unpack_from(">BHBHH", data, at + 1)
        if marker in _FRAME_MARKERS:
            return JpegFrame(bits, height, width, marker > 0xC8, found)
        if marker == 0xE1 and found is None and data.startswith(b"Exif\0\0", at + 4):
            found = data[at + 4 : at + 2 + length]
        at += 1 if marker == 0xFF else 2 + length
    return None


def jpeg(data: bytes, frame: JpegFrame, name: str) -> Picture:
    limits.check_whole(name, frame.height, frame.width)
    limits.check_plausible(name, frame.height, frame.width, len(data), 512)
    if data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):  # imagecodecs would fill in the rest.
        raise ValueError("the image data is truncated")
    decoded = normalised(imagecodecs.jpeg_decode(data))
    return Picture(name, lambda: decoded, exif.orientation({"exif": frame.exif}), bands=decoded.shape[2] not in (1, 3))


def pixels(data: bytes, header: ImageFile.ImageFile) -> np.ndarray | None:
    """Every bit of a deep image, or None if Pillow loses nothing."""
    if header.format == "PNG" and data[24] == 16 and data[25] in _PNG_CHANNELS:
        # libpng turns a transparent colour into an alpha channel, which Pillow does not do for 8 bits.
        return imagecodecs.png_decode(data)[:, :, : _PNG_CHANNELS[data[25]]]
    if header.format == "JPEG2000" and header.mode in ("LA", "RGB", "RGBA") and _jpeg2000_bits(data) > 8:
        return normalised(imagecodecs.jpeg2k_decode(data))
    if header.format == "AVIF" and _avif_is_deep(data):
        return normalised(imagecodecs.avif_decode(data, index=0))
    if header.format == "PPM" and header.mode == "RGB":
        codec, _, offset, arguments = header.tile[0]
        if codec == "ppm" and isinstance(arguments, tuple) and arguments[-1] > 255:
            return normalised(np.ndarray((header.height, header.width, 3), ">u2", data, offset))
    return None


def _jpeg2000_bits(data: bytes) -> int:
    """From the first component of the SIZ segment (ITU-T T.800, A.5.1)."""
    return (data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def _avif_is_deep(data: bytes) -> bool:
    """From the high_bitdepth flag of the AV1 configuration box."""
    at = data.find(b"av1C")
    return at >= 0 and bool(data[at + 6] & 0x40)
