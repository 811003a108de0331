"""JPEG 2000 that is not a picture of up to 8 bits. Pillow would shift its values, or refuse it."""

import struct
from typing import NamedTuple

import imagecodecs

from tilestream._ingest.readers import limits
from tilestream._ingest.readers.rasters import Wanted, normalised
from tilestream._ingest.records import Picture

_CODESTREAM = b"\xff\x4f\xff\x51"
_UNSIGNED_8 = 7


class Header(NamedTuple):
    height: int
    width: int
    depths: bytes
    """For each component, its bits less one, plus 128 if it is signed."""
    subsampled: bool

    def for_pillow(self, wanted: Wanted) -> bool:
        """Whether to let Pillow fill 8 bits. Unequal depths, such as 5-6-5 colour, make sense only when scaled."""
        if len(self.depths) > 4 or max(self.depths) > _UNSIGNED_8:
            return False
        return len(set(self.depths)) > 1 or self.depths[0] == _UNSIGNED_8 or not wanted.ids


def header(data: bytes) -> Header:
    """From the SIZ segment (ITU-T T.800, A.5.1)."""
    at = _codestream(data)
    right, bottom, left, top, count = struct.unpack_from(">4I16xH", data, at + 8)
    components = data[at + 42 : at + 42 + 3 * count]
    return Header(bottom - top, right - left, components[::3], max(components[1::3], default=1) > 1)


def from_bytes(data: bytes, header: Header, name: str) -> Picture:
    limits.check_whole(name, header.height, header.width, len(header.depths))
    pixels = normalised(imagecodecs.jpeg2k_decode(data, planar=False))
    return Picture(name, lambda: pixels, bands=pixels.shape[2] > 4)


def _codestream(data: bytes) -> int:
    """Where it starts. In a JP2 file, it is the content of the box "jp2c" (T.800, I.4)."""
    at = 0
    while not data.startswith(_CODESTREAM, at):
        length, kind = struct.unpack_from(">I4s", data, at)
        start = 8
        if length == 1:
            (length,), start = struct.unpack_from(">Q", data, at + 8), 16
        if kind != b"jp2c" and length < start:
            raise ValueError("it has no JPEG 2000 codestream")
        at += start if kind == b"jp2c" else length
    return at
