"""The samples of one or more stores under one numbering, and what their fields have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tilestream._arrays import fits, groups
from tilestream._dataset.channels import common_channels, common_dtype
from tilestream._format.manifest import HEIGHT, ORIENTATION, PART, ROW, WIDTH, Manifest, Role, Segment, read_root
from tilestream._format.part import Part
from tilestream._format.table import TableReader
from tilestream._read.field import Field
from tilestream._read.pixel_cache import PixelCache
from tilestream._storage import Store
from tilestream._storage.cached import with_caches
from tilestream.errors import CorruptError, MissingError


class Skipped(str):
    """The name of an input that `ingest` left out, with the `reason`."""

    reason: str

    def __new__(cls, name: str, reason: str = "") -> "Skipped":
        skipped = super().__new__(cls, name)
        skipped.reason = reason
        return skipped


@dataclass(frozen=True)
class Member:
    """One opened store."""

    store: Store
    origin: Store
    """The same store without its caches."""
    manifest: Manifest
    table: TableReader
    memory_bytes: int = 0
    """What it may spend on decoded pixels."""


def open_member(store: Store, memory_bytes: int = 0, disk_folder: Any = None, disk_bytes: int | None = None) -> Member:
    manifest = read_root(store).manifest
    if manifest is None:
        raise MissingError(
            f"there is no tilestream dataset at {store.url}. "
            "If an ingest to it was interrupted, the store is incomplete: run the same ingest again to finish it"
        )
    decoded = _decoded_bytes(manifest)
    for_pixels = decoded if decoded <= memory_bytes else 0
    folders = [folder for segment in manifest.segments for folder in segment.folders]
    cached = with_caches(
        store,
        memory_bytes=memory_bytes - for_pixels,
        disk_folder=disk_folder,
        disk_bytes=disk_bytes,
        own_prefixes=folders,
    )
    return Member(cached, store, manifest, TableReader(cached), for_pixels)


def _decoded_bytes(manifest: Manifest) -> int:
    return sum(images.decoded_bytes for segment in manifest.segments for images in segment.images.values())


class Catalog:
    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.stores = [member.store for member in members]
        self.segments: list[tuple[int, Segment]] = [
            (number, segment) for number, member in enumerate(members) for segment in member.manifest.segments
        ]
        self.starts = np.cumsum([0, *(segment.count for _, segment in self.segments)])
        self.fields = members[0].manifest.fields
        self.classes = list(dict.fromkeys(name for member in members for name in member.manifest.classes))
        ids = {name: i for i, name in enumerate(self.classes)}
        self._class_ids = [np.array([ids[name] for name in m.manifest.classes], np.int64) for m in members]
        self._check_fields()
        self._kinds: dict[str, str] = {}
        self.images = {name: self._image_field(name) for name in self.fields if name in self.segments[0][1].images}
        self.first_field = next(iter(self.images))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _check_fields(self) -> None:
        def outline(segment: Segment) -> dict[str, str]:
            kinds = {name: c.kind if c.kind.startswith("class") else "values" for name, c in segment.columns.items()}
            return {**{name: f"images at scale {Fraction(*i.scale)}" for name, i in segment.images.items()}, **kinds}

        first = outline(self.segments[0][1])
        for number, segment in self.segments:
            if outline(segment) != first:
                raise ValueError(
                    f"the fields differ: {self.stores[0].url} has {first}, "
                    f"but {self.stores[number].url} has {outline(segment)}"
                )

    def _image_field(self, field: str) -> Field:
        parts = [(number, part) for number, segment in self.segments for part in segment.images[field].parts]
        channels = field_channels(field, [member.manifest for member in self.members])
        roles = {member.manifest.role(field) for member in self.members}
        role = Role.BANDS if Role.BANDS in roles else roles.pop()
        dtype = common_dtype(role is Role.MASK, (part.dtype for _, part in parts))
        if channels is None or dtype is None:
            kinds = sorted({f"{part.channels} x {part.dtype} in {self.stores[n].url}" for n, part in parts})
            raise ValueError(f"the images of {field!r} cannot be read as one set: {', '.join(kinds)}")
        return Field(role, channels, dtype, self.stores, parts)

    def cache_pixels(self) -> None:
        """Keep decoded images, if every store set memory aside for all of its own."""
        if all(member.memory_bytes for member in self.members):
            for name, field in self.images.items():
                sizes = self.layout(name, np.arange(len(self)))[:, [HEIGHT, WIDTH]]
                field.cache = PixelCache(sizes, field.channels, field.dtype)

    def _by_segment(self, samples: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice, np.ndarray]]:
        """For each segment that holds some of the samples: its number, their positions, and their rows in it."""
        numbers, places = groups(self.starts.searchsorted(samples, "right") - 1)
        for number, at in zip(numbers, places, strict=True):
            yield number, at, samples[at] - self.starts[number]

    def layout(self, field: str, samples: np.ndarray) -> np.ndarray:
        """Rows of the field's layout, with parts numbered across all segments."""
        result = np.empty((len(samples), 5), np.int64)
        for number, at, rows in self._by_segment(samples):
            member, segment = self.segments[number]
            images = segment.images[field]
            layout = self.members[member].table.take(images.layout, rows).astype(np.int64)
            limits = np.array([part.shape for part in images.parts])[layout[:, PART] % len(images.parts)]
            sound = (layout[:, PART] < len(images.parts)) & (layout[:, [ROW, HEIGHT, WIDTH]] <= limits).all(axis=1)
            if not (sound & (layout[:, ORIENTATION] <= 8) & layout[:, HEIGHT:].all(axis=1)).all():
                where = self.stores[member].describe(images.layout.path)
                raise CorruptError(f"{where} is corrupt: it places an image outside the limits of its part")
            layout[:, PART] += sum(len(earlier.images[field].parts) for _, earlier in self.segments[:number])
            result[at] = layout
        return result

    def parts(self, field: str) -> list[Part]:
        """The field's parts, as `layout` numbers them."""
        return [part for _, segment in self.segments for part in segment.images[field].parts]

    def scale(self, field: str) -> Fraction:
        """The field's size over the first image field's."""
        return Fraction(*self.segments[0][1].images[field].scale)

    def size_range(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest upright (height, width), without reading the table."""
        images = [segment.images[field] for _, segment in self.segments]
        return np.min([i.smallest for i in images], axis=0), np.max([i.largest for i in images], axis=0)

    def stored_bytes(self, field: str) -> int:
        """Of the field's tiles, overviews included, or of its arrays before compression."""
        if field in self.images:
            return sum(segment.images[field].stored_bytes for _, segment in self.segments)
        return sum(array.nbytes for _, segment in self.segments for array in segment.columns[field].arrays)

    def kind(self, field: str) -> str:
        """A column kind, "mixed" if no one array holds the values of all segments, or "images"."""
        if field not in self._kinds:
            self._kinds[field] = "images" if field in self.images else self._column_kind(field)
        return self._kinds[field]

    def _column_kind(self, field: str) -> str:
        columns = [segment.columns[field] for _, segment in self.segments]
        kinds = {(column.kind, column.values.shape[1:] if column.kind == "numbers" else ()) for column in columns}
        if len(kinds) > 1:
            return "mixed"
        dtype = np.result_type(*(column.values.dtype for column in columns))
        for (member, _), column in zip(self.segments, columns, strict=True):
            if column.kind == "numbers" and column.values.dtype in ("int64", "uint64") and dtype.kind in "fc":
                chunks = self.members[member].table.chunks(column.values, range(column.values.chunk_count))
                if not all(fits(chunk, dtype) for chunk in chunks):
                    return "mixed"
        return columns[0].kind

    def values(self, field: str, samples: np.ndarray, multi_hot: bool = True) -> np.ndarray | list[Any]:
        """An array for numbers and classes, else a list. Several classes a sample are `multi_hot`, or arrays of ids."""
        kind = self.kind(field)
        result: Any = [None] * len(samples)
        if kind in ("numbers", "class"):
            arrays = [segment.columns[field].values for _, segment in self.segments]
            result = np.empty((len(samples), *arrays[0].shape[1:]), np.result_type(*(a.dtype for a in arrays)))
        for number, at, rows in self._by_segment(samples):
            member, segment = self.segments[number]
            values = segment.columns[field].read(self.members[member].table, rows)
            if kind in ("numbers", "class"):
                result[at] = self._class_ids[member][values] if kind == "class" else values
                continue
            for position, value in zip(np.arange(len(samples))[at].tolist(), values, strict=True):
                result[position] = self._class_ids[member][value] if kind == "classes" else value
        return self.multi_hot(result) if kind == "classes" and multi_hot else result

    def multi_hot(self, class_ids: np.ndarray | list[Any]) -> np.ndarray:
        result = np.zeros((len(class_ids), len(self.classes)), np.int64)
        for row, ids in zip(result, class_ids, strict=True):
            row[ids] = 1
        return result

    def skipped(self) -> list[Skipped]:
        found = []
        for member, segment in self.segments:
            rows = np.arange(segment.skipped.arrays[1].shape[0] - 1)
            found += [Skipped(*entry) for entry in segment.skipped.read(self.members[member].table, rows)]
        return found


def field_channels(field: str, manifests: Sequence[Manifest]) -> int | None:
    """The channels that a field is read with, or None if its images cannot be joined."""
    counts = []
    bands = False
    for manifest in manifests:
        images = [segment.images[field] for segment in manifest.segments]
        own_bands = manifest.role(field) is Role.BANDS
        forced = None if manifest.role(field) is Role.MASK else manifest.channels
        count = common_channels((part.channels for i in images for part in i.parts), own_bands, forced)
        if count is None:
            return None
        counts.append(count)
        bands |= own_bands
    return common_channels(counts, bands, None)
