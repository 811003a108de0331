"""Read the orientation. Pillow's own EXIF reader warns about, or fails on, faults in tags that do not matter here."""

import re
import struct
from collections.abc import Mapping
from typing import Any

ORIENTATION = 0x0112

_XMP = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_INTEGERS = {3: "H", 4: "I", 8: "h", 9: "i"}


def orientation(info: Mapping[Any, Any]) -> int:
    """The orientation in a Pillow image's `info`, looked for where `ImageOps.exif_transpose` looks."""
    value = tag_value(info.get("exif") or _raw_profile(info), ORIENTATION)
    if value is None:
        xmp = info.get("XML:com.adobe.xmp") or info.get("xmp") or b""
        match = _XMP.search(xmp.encode() if isinstance(xmp, str) else xmp) if isinstance(xmp, str | bytes) else None
        value = int(match[1]) if match else None
    return valid(value)


def valid(value: Any) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def tag_value(block: Any, tag: int) -> int | None:
    """A whole-number tag of the first directory in a TIFF structure (TIFF 6.0, section 2)."""
    if not isinstance(block, bytes):
        return None
    while block.startswith(b"Exif\0\0"):
        block = block[6:]
    order = {b"II": "<", b"MM": ">"}.get(block[:2])
    if order is None:
        return None
    try:
        (start,) = struct.unpack_from(order + "I", block, 4)
        (count,) = struct.unpack_from(order + "H", block, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            found, kind = struct.unpack_from(order + "HH", block, entry)
            if found == tag and kind in _INTEGERS:
                return struct.unpack_from(order + _INTEGERS[kind], block, entry + 8)[0]
    except struct.error:
        pass
    return None


def _raw_profile(info: Mapping[Any, Any]) -> bytes | None:
    """ImageMagick keeps a PNG's EXIF as hexadecimal text, after three lines of header."""
    text = info.get("Raw profile type exif")
    try:
        return bytes.fromhex("".join(text.split("\n")[3:])) if text else None
    except ValueError:
        return None
