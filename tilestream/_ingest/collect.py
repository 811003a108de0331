"""The driver's side: gather what jobs report, check that it makes one dataset, and write the table."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any

import numpy as np

from tilestream._dataset.catalog import field_channels
from tilestream._dataset.channels import NAMES, common_channels, common_dtype
from tilestream._format import orientation
from tilestream._format.column import Column, flatten
from tilestream._format.manifest import HEIGHT, ORIENTATION, PART, ROW, WIDTH, Images, Manifest, Segment, is_mask
from tilestream._format.part import Part
from tilestream._format.table import TableArray
from tilestream._ingest.columns import Classes, Encoded, encode_values
from tilestream._ingest.jobs import Job
from tilestream._ingest.options import Options
from tilestream._ingest.receipt import Receipt, Written
from tilestream._ingest.records import Record
from tilestream._storage import Store
from tilestream.errors import SourceError

_WRITES_AT_ONCE = 16


class _ImageField:
    def __init__(self, name: str, base: Manifest, channels: int | None) -> None:
        self._name = name
        self._mask = is_mask(name)
        self._forced = None if self._mask else channels
        self._parts: dict[Part, int] = {}
        self._layouts: list[np.ndarray] = []
        self._shards: dict[str, int] = {}
        self._kinds: dict[tuple[str, int, bool, str], str] = {
            (part.dtype, part.channels, images.bands, str(Fraction(*images.scale))): "an image in the store"
            for images in (segment.images[name] for segment in base.segments)
            for part in images.parts
        }

    def add(self, written: Written) -> None:
        for dtype, channels, bands, scale, name in written.kinds:
            for other, other_name in self._kinds.items():
                self._check((dtype, channels, bands, scale), name, other, other_name)
            self._kinds.setdefault((dtype, channels, bands, scale), name)
        numbers = np.array([self._parts.setdefault(part, len(self._parts)) for part in written.parts], np.uint32)
        layout = np.array(written.layout, np.uint32).reshape(-1, 5)
        self._check_whole(written, layout)
        layout[:, PART] = numbers[layout[:, PART]]
        self._layouts.append(layout)
        self._shards |= written.shards

    def _check_whole(self, written: Written, layout: np.ndarray) -> None:
        """Every tile that a reader will look for lies in a shard that no other job has written."""
        needed = np.zeros(len(layout), np.int64)
        for number, part in enumerate(written.parts):
            own = layout[:, PART] == number
            needed[own] = sum(level.tile_grid(layout[own][:, [HEIGHT, WIDTH]]).prod(axis=1) for level in part.levels)
        if needed.tolist() != written.tile_counts or any(key in self._shards for key in written.shards):
            raise RuntimeError(
                f"the shards of {self._name!r} do not hold every tile, so nothing was committed. "
                "This is a bug in tilestream"
            )

    def _check(self, kind: tuple[Any, ...], name: str, other: tuple[Any, ...], other_name: str) -> None:
        if common_dtype(self._mask, (kind[0], other[0])) is None:
            raise SourceError(
                f"field {self._name!r} mixes dtypes: {other_name} is {other[0]}, but {name} is {kind[0]}. "
                "Convert one kind, or ingest them into separate stores"
            )
        if common_channels((kind[1], other[1]), kind[2] or other[2], self._forced) is None:
            raise SourceError(
                f"field {self._name!r} mixes channel counts: {other_name} has {other[1]}, but {name} has {kind[1]}. "
                "Bands are never dropped or made up; ingest them into separate stores"
            )
        if kind[3] != other[3]:
            raise SourceError(
                f"field {self._name!r} must have one size relative to its partners: {other_name} is {other[3]} times "
                f"the size, but {name} is {kind[3]} times"
            )

    def finish(self, path: str, notes: Counter[str]) -> tuple[Images, np.ndarray]:
        layout = np.concatenate(self._layouts)
        dtypes, counts, bands, scales = zip(*self._kinds, strict=True)
        channels, dtype = common_channels(counts, any(bands), self._forced), common_dtype(self._mask, dtypes)
        if channels is None or dtype is None:
            raise SourceError(f"field {self._name!r} has {counts[0]} bands, so channels={self._forced} cannot apply")
        parts = []
        for part, number in self._parts.items():
            rows = layout[layout[:, PART] == number]
            last, height, width = rows[:, [ROW, HEIGHT, WIDTH]].max(axis=0).tolist()
            parts.append(part.with_shape(last + 1, height, width))
            if part.channels != channels:
                notes[f"{NAMES[part.channels]} read as {NAMES[channels]}"] += len(rows)
        sizes = orientation.turned(layout[:, [HEIGHT, WIDTH]], layout[:, ORIENTATION]).astype(np.int64)
        images = Images(
            TableArray.design(path, layout),
            tuple(parts),
            any(bands),
            Fraction(scales[0]).as_integer_ratio(),
            tuple(sizes.min(axis=0).tolist()),
            tuple(sizes.max(axis=0).tolist()),
            sum(self._shards.values()),
            int(sizes.prod(axis=1).sum()) * channels * dtype.itemsize,
        )
        return images, layout


class Collector:
    """Builds one segment on top of `base`, which is empty unless this is an append."""

    def __init__(self, base: Manifest, options: Options, declared_classes: list[str] | None) -> None:
        self._base = base
        if base.segments and options.channels not in (None, base.channels):
            self._check_forced_channels(options.channels)
        self._channels = base.channels if base.segments else options.channels
        self._classes = Classes(base.classes, options.classes, declared_classes)
        self._images: dict[str, _ImageField] = {}
        self._values: dict[str, list[Any]] = {}
        self._first = "the store"
        self.count = 0
        self.skipped: list[list[str]] = []
        self.notes: Counter[str] = Counter()
        if base.segments:
            self._set_fields(list(base.segments[0].images), list(base.segments[0].columns))

    def _check_forced_channels(self, channels: int | None) -> None:
        pictures = [name for name in self._base.segments[0].images if not is_mask(name)]
        if any(field_channels(name, [self._base]) != channels for name in pictures):
            raise ValueError(f"channels={channels} is not what the store has, and an append cannot change that")

    def _set_fields(self, images: list[str], values: list[str]) -> None:
        self._images = {name: _ImageField(name, self._base, self._channels) for name in images}
        self._values = {name: [] for name in values}

    @property
    def image_fields(self) -> list[str]:
        return list(self._images)

    def admit(self, record: Record) -> None:
        """Check a record before its job starts."""
        if record.problem:
            return
        if not self._images:
            if not record.images:
                raise SourceError(f"{record.name} has no image; its fields are {list(record.values)}")
            self._set_fields(list(record.images), list(record.values))
            self._first = record.name
        if record.images.keys() != self._images.keys() or record.values.keys() != self._values.keys():
            raise SourceError(
                f"{record.name} has the fields {[*record.images, *record.values]}, "
                f"but {self._first} has {[*self._images, *self._values]}"
            )
        if "labels" in record.values:
            self._classes.observe(record.values["labels"], record.name)

    def add(self, job: Job, receipt: Receipt) -> None:
        reasons = dict(receipt.skipped)
        for place, reason in reasons.items():
            record = job.records[place]
            self.skipped.append([str(record.values.get("paths", record.name)), reason])
        kept = [record for place, record in enumerate(job.records) if place not in reasons]
        for name, written in receipt.fields.items():
            self._images[name].add(written)
        for name, values in self._values.items():
            values += [record.values[name] for record in kept]
        self.count += len(kept)
        self.notes.update(receipt.notes)

    def finish(self, store: Store, folder: str, generation: int, fingerprint: str, mode: str) -> Manifest:
        """Write the table and all Zarr metadata, and return the manifest that is to be committed."""
        if not self.count:
            reason = f" The first fault: {self.skipped[0][1]}" if self.skipped else ""
            raise SourceError(f"there is nothing to ingest: the source has no readable image.{reason}")
        arrays: list[tuple[TableArray, np.ndarray]] = []

        def column(path: str, kind: str, values: np.ndarray, offsets: np.ndarray | None) -> Column:
            named = [
                (f"{folder}/{path}", values),
                *([] if offsets is None else [(f"{folder}/{path}-offsets", offsets)]),
            ]
            own = [(TableArray.design(name, content), content) for name, content in named]
            arrays.extend(own)
            return Column(kind, *(array for array, _ in own))

        images = {}
        for number, (name, field) in enumerate(self._images.items()):
            images[name], layout = field.finish(f"{folder}/layout{number}", self.notes)
            arrays.append((images[name].layout, layout))
        columns = {name: column(f"column{n}", *self._encode(name)) for n, name in enumerate(self._values)}
        skipped = column("skipped", "json", *flatten("json", self.skipped))
        segment = Segment(self.count, fingerprint, mode, images, columns, skipped)

        def objects() -> Iterator[tuple[str, bytes]]:
            yield from segment.documents()
            for array, values in arrays:
                yield from array.encode(values)

        with ThreadPoolExecutor(_WRITES_AT_ONCE if store.remote else 1) as pool:
            list(pool.map(lambda item: store.write(*item), objects()))
        fields, classes = (*images, *columns), tuple(self._classes.names)
        return Manifest(generation, fields, classes, self._channels, (*self._base.segments, segment))

    def _encode(self, name: str) -> Encoded:
        if name != "labels":
            return encode_values(name, self._values[name])
        before = self._base.segments[0].columns[name].kind if self._base.segments else None
        if before is not None and not before.startswith("class"):
            return encode_values(name, self._values[name])
        encoded = self._classes.encode(self._values[name], several=before == "classes")
        if before not in (None, encoded[0]):
            raise SourceError(f"the store's labels are of the kind {before!r}, but the new ones are {encoded[0]!r}")
        return encoded
