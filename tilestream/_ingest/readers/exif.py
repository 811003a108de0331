"""Tags that Pillow reads from a file's metadata. Faults in metadata neither fail nor warn."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from PIL import Image

ORIENTATION = 0x0112

_LONGEST_BLOCK = 1 << 16
_IGNORE_PILLOW = ("ignore", None, Warning, re.compile(r"PIL\."), 0)


def orientation(info: Mapping[Any, Any]) -> int:
    """From a Pillow image's `info`, wherever `ImageOps.exif_transpose` looks for it."""
    return valid(tag_value(info, ORIENTATION))


def valid(value: Any) -> int:
    return int(value) if isinstance(value, int) and 1 <= value <= 8 else 1


def tag_value(info: Mapping[Any, Any], tag: int) -> Any:
    image = Image.Image()  # an image's own `getexif` may load its pixels, and keeps what it found
    image.info = dict(info)
    if isinstance(block := info.get("exif"), bytes) and block:  # Pillow stops at a tag whose value was cut off
        image.info["exif"] = block.ljust(_LONGEST_BLOCK, b"\0")
    with quietly(), suppress(Exception):  # its parser raises many kinds
        return image.getexif().get(tag)
    return None


@contextmanager
def quietly() -> Iterator[None]:
    """Ignore Pillow's warnings. `catch_warnings` is unsafe in threads, and makes the program's own warnings repeat."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_PILLOW)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_IGNORE_PILLOW)
