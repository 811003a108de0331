"""Choose a decoder by content, then fit its result to the field."""

import io
from typing import Any

from PIL import Image

from tilestream._ingest.decoding import arrays, formats, heif, pillow, tiff
from tilestream._ingest.decoding.colour import fit_channels
from tilestream._ingest.decoding.faults import decoding
from tilestream._ingest.decoding.files import File
from tilestream._ingest.decoding.masks import Colours, as_mask
from tilestream._ingest.records import Picture
from tilestream.errors import SourceError

_READ_AT_ONCE = 32 << 20


def decode(
    item: Any, *, name: str, mask: bool = False, channels: int | None = None, colours: Colours | None = None
) -> Picture:
    """Open one value of `Record.images`. Safe in any thread or process.

    Input that cannot be read raises `SourceError`, here or from the picture's pixels. A fault of the storage that
    holds it raises `StorageError` or `AccessError`, because skipping the file would be wrong.
    """
    if isinstance(item, File):
        name = item.name
    # A palette's indices are the class ids, unless the user said which colour is which class.
    indices = mask and not colours
    with decoding(name):
        if isinstance(item, File):
            picture = _from_file(item, indices)
        elif isinstance(item, bytes):
            picture = _from_bytes(item, name, indices)
        elif isinstance(item, Image.Image):
            picture = pillow.from_image(item, name, indices)
        else:
            picture = arrays.from_array(item, name)
    return as_mask(picture, colours) if mask else fit_channels(picture, channels)


def _from_file(file: File, indices: bool) -> Picture:
    if file.size > _READ_AT_ONCE:
        head = file.head(formats.HEAD)
        if _format(head, file.name) == "TIFF":
            return tiff.from_stream(file.open, file.name, indices)
    return _from_bytes(file.read(), file.name, indices)


def _from_bytes(data: bytes, name: str, indices: bool) -> Picture:
    kind = _format(data[: formats.HEAD], name)
    if kind == "TIFF":
        return tiff.from_stream(lambda: io.BytesIO(data), name, indices)
    if kind == "HEIF":
        return heif.from_bytes(data, name)
    return pillow.from_bytes(data, kind, name, indices)


def _format(head: bytes, name: str) -> str:
    kind = formats.sniff(head)
    if kind is not None:
        return kind
    if not head:
        raise SourceError(f"{name} is empty; replace or remove it")
    if head.startswith(b"version https://git-lfs"):
        raise SourceError(f"{name} is a Git LFS pointer, not an image; run `git lfs pull`")
    raise SourceError(f"{name} is not an image: it starts with {head[:16]!r}. The formats read are {formats.NAMES}")
