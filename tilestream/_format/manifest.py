"""The manifest: the `tilestream` attribute of the root `zarr.json`. Writing it is what commits an ingest."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

import google_crc32c
import numpy as np

from tilestream._format import zarr_metadata
from tilestream._format.column import DENSE_KINDS, RAGGED_KINDS, Column
from tilestream._format.part import MAX_TILE, MIN_TILE, Part
from tilestream._format.table import TableArray
from tilestream._storage import Store
from tilestream.errors import CorruptError

VERSION = 1
ATTRIBUTE = "tilestream"

MAX_SIDE = 1_000_000
MAX_CHANNELS = 4096
MAX_SAMPLES = 2**32 - 1
MAX_CHUNK_BYTES = 1 << 30
MAX_INDEX_ENTRIES = 1 << 16

DTYPES = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip

PART, ROW, HEIGHT, WIDTH, ORIENTATION = range(5)
"""The columns of an image field's `layout` array. Height and width are the stored ones."""


class Role(Enum):
    """What an image field's values mean, which decides how they are converted, resized and handed over."""

    PICTURE = "picture"
    BANDS = "bands"
    MASK = "mask"


def is_mask(name: str) -> bool:
    """For sources and batches, which have only names. A stored field has a `Role`."""
    return name == "masks" or name.endswith("_masks")


def without_types(fingerprint: str) -> str:
    """The first half of a segment's fingerprint, which is all that the first release wrote."""
    return fingerprint.partition("-")[0]


@dataclass(frozen=True)
class Images:
    """One image field of one segment."""

    layout: TableArray
    parts: tuple[Part, ...]
    bands: bool
    """Whether any image's channels are measurements, and not grey, colour and alpha."""
    scale: tuple[int, int]
    """Its size over the first image field's, as a fraction."""
    smallest: tuple[int, int]
    largest: tuple[int, int]
    """The least and the greatest upright height and width."""
    stored_bytes: int
    decoded_bytes: int


@dataclass(frozen=True)
class Segment:
    """The samples that one call of `ingest` added."""

    count: int
    fingerprint: str
    """Of the source and the options, so that a repeated call is recognised."""
    mode: str
    images: dict[str, Images]
    columns: dict[str, Column]
    skipped: Column
    """A JSON column of [name, reason] for each input that was left out."""

    @property
    def arrays(self) -> Iterator[tuple[str, TableArray]]:
        """Every array of the table, with the field that it belongs to."""
        for name, images in self.images.items():
            yield name, images.layout
        for name, column in [*self.columns.items(), ("", self.skipped)]:
            yield from ((name, array) for array in column.arrays)

    @property
    def folders(self) -> set[str]:
        paths = [array.path for _, array in self.arrays]
        paths += [part.path for images in self.images.values() for part in images.parts]
        return {path.partition("/")[0] for path in paths}

    def documents(self) -> Iterator[tuple[str, bytes]]:
        """The key and content of all its Zarr metadata."""
        yield from ((f"{folder}/{zarr_metadata.NAME}", zarr_metadata.group({})) for folder in sorted(self.folders))
        yield from (array.document({"field": name}) for name, array in self.arrays)
        for name, images in self.images.items():
            for part in images.parts:
                yield from part.documents(name)


@dataclass(frozen=True)
class Manifest:
    generation: int = 0
    """The number of commits so far, overwritten ones included."""
    fields: tuple[str, ...] = ()
    """Image fields come first, and boxes refer to the very first."""
    classes: tuple[str, ...] = ()
    channels: int | None = None
    """The count that pictures are read with, if the user chose one."""
    segments: tuple[Segment, ...] = ()

    def role(self, name: str) -> Role:
        """This version of the format states a mask by its name alone."""
        if is_mask(name):
            return Role.MASK
        return Role.BANDS if any(segment.images[name].bands for segment in self.segments) else Role.PICTURE

    @property
    def count(self) -> int:
        return sum(segment.count for segment in self.segments)


@dataclass(frozen=True)
class Root:
    """The root `zarr.json` as it was read."""

    manifest: Manifest | None = None
    version: str | None = None
    """The store's token for a conditional write."""
    document: dict[str, Any] = field(default_factory=dict)


def read_root(store: Store) -> Root:
    """One request. A root with no manifest is no dataset: `zarr.open` makes one wherever it is pointed."""
    found = store.read_versioned(zarr_metadata.NAME)
    if found is None:
        return Root()
    try:
        document = json.loads(found[0])
        content = document.get("attributes", {}).get(ATTRIBUTE)
        return Root(None if content is None else _decode(content), found[1], document)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = error if isinstance(error, ValueError) else f"malformed manifest ({type(error).__name__}: {error})"
        repair = "If it is damaged, restore it from a copy, or delete the store and ingest its source again"
        raise CorruptError(f"{store.describe(zarr_metadata.NAME)} cannot be read: {reason}. {repair}") from error


def commit(store: Store, root: Root, manifest: Manifest) -> None:
    """Replace the manifest, keeping the root's other attributes. `ConflictError` if it changed since it was read."""
    content = {"version": VERSION, **asdict(manifest)}
    attributes = {**root.document.get("attributes", {}), ATTRIBUTE: {**content, "crc32c": _checksum(content)}}
    store.swap(zarr_metadata.NAME, zarr_metadata.group(attributes), root.version)


def _checksum(content: dict[str, Any]) -> int:
    return google_crc32c.value(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _decode(content: dict[str, Any]) -> Manifest:
    if content["version"] != VERSION:
        raise ValueError(f"its format is version {content['version']!r}, not {VERSION}; upgrade tilestream")
    manifest = Manifest(
        _number("generation", content["generation"], 1, MAX_SAMPLES),
        tuple(content["fields"]),
        tuple(content["classes"]),
        content["channels"] and _number("channel count", content["channels"], 1, MAX_CHANNELS),
        tuple(map(_segment, content["segments"])),
    )
    if content["crc32c"] != _checksum({key: value for key, value in content.items() if key != "crc32c"}):
        raise ValueError("it is corrupt (checksum mismatch)")
    if not manifest.segments or any({*s.images, *s.columns} != set(manifest.fields) for s in manifest.segments):
        raise ValueError("its segments do not hold its fields")
    return manifest


def _segment(content: dict[str, Any]) -> Segment:
    count = _number("sample count", content["count"], 1, MAX_SAMPLES)
    images = {name: _images(value) for name, value in content["images"].items()}
    columns = {name: _column(value) for name, value in content["columns"].items()}
    rows = [c.offsets.shape[0] - 1 if c.offsets else c.values.shape[0] for c in columns.values()]
    if not images or any(i.layout.shape != (count, 5) for i in images.values()) or any(n != count for n in rows):
        raise ValueError(f"a segment's arrays do not have its {count} rows")
    return Segment(count, content["fingerprint"], content["mode"], images, columns, _column(content["skipped"]))


def _images(content: dict[str, Any]) -> Images:
    def pair(key: str) -> tuple[int, int]:
        first, second = (_number("side", value, 1, MAX_SIDE) for value in content[key])
        return first, second

    sizes = [_number("byte count", content[key], 0, 2**63) for key in ("stored_bytes", "decoded_bytes")]
    parts = tuple(map(decode_part, content["parts"]))
    return Images(
        _array(content["layout"]), parts, content["bands"], pair("scale"), pair("smallest"), pair("largest"), *sizes
    )


def decode_part(content: dict[str, Any]) -> Part:
    rows, height, width = content["shape"]
    part = Part(
        _path(content["path"]),
        _choice("codec", content["codec"], tuple(zarr_metadata.CODECS)),
        _choice("dtype", content["dtype"], DTYPES),
        _number("channel count", content["channels"], 1, MAX_CHANNELS),
        _number("tile size", content["tile"], MIN_TILE, MAX_TILE),
        _number("shard size", content["shard_rows"], 1, MAX_INDEX_ENTRIES),
        _number("shard size", content["shard_tiles"], 1, MAX_INDEX_ENTRIES),
        _number("reduction", content["reduction"], 1, MAX_SIDE),
        tuple(map(decode_part, content["overviews"])),
        (
            _number("row count", rows, 0, MAX_SAMPLES),
            _number("side", height, 0, MAX_SIDE),
            _number("side", width, 0, MAX_SIDE),
        ),
    )
    _number("shard's tile count", part.index_entries, 1, MAX_INDEX_ENTRIES)
    _number("tile's byte count", part.tile**2 * part.channels * np.dtype(part.dtype).itemsize, 1, MAX_CHUNK_BYTES)
    return part


def _column(content: dict[str, Any]) -> Column:
    kind = _choice("column kind", content["kind"], DENSE_KINDS + RAGGED_KINDS)
    return Column(kind, _array(content["values"]), _array(content["offsets"]) if kind in RAGGED_KINDS else None)


def _array(content: dict[str, Any]) -> TableArray:
    rows, *others = (_number("array length", size, 0, 2**48) for size in content["shape"])
    array = TableArray(
        _path(content["path"]),
        _choice("dtype", content["dtype"], DTYPES),
        (rows, *others),
        _number("chunk length", content["chunk_rows"], 1, MAX_CHUNK_BYTES),
    )
    _number("chunk's byte count", math.prod(array.chunk_shape) * np.dtype(array.dtype).itemsize, 1, MAX_CHUNK_BYTES)
    return array


def _number(what: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"a {what} of {value!r} is outside the limits of {least:,} to {most:,}")
    return value


def _choice(what: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"unknown {what} {value!r}")
    return value


def _path(value: str) -> str:
    if not re.fullmatch(r"[\w-]+/[\w-]+", value, re.ASCII):
        raise ValueError(f"the path {value!r} is not one that tilestream writes")
    return value
