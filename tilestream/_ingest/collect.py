"""The driver's side of an ingest: check that its records make one dataset, and write their table."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from tilestream._dataset.masks import check_renaming, common_names
from tilestream._format.column import Spans
from tilestream._format.manifest import Manifest, Role, StoredField, is_mask
from tilestream._format.piece import CLASS_KINDS, Encoded
from tilestream._ingest import edits
from tilestream._ingest.annotations import Annotations
from tilestream._ingest.columns import Classes, encode_values
from tilestream._ingest.drawn import DrawnMask, mask_classes
from tilestream._ingest.images import ImageCollector
from tilestream._ingest.jobs import Job, Target
from tilestream._ingest.objects import ObjectCollector
from tilestream._ingest.options import Options
from tilestream._ingest.receipt import Receipt
from tilestream._ingest.records import Extent, Record, Source
from tilestream._ingest.table import TableWriter
from tilestream.errors import SourceError


class Collector:
    """Gathers samples to follow those of `base`, which is empty unless this is an append."""

    def __init__(self, base: Manifest, options: Options, source: Source, table: TableWriter) -> None:
        self._base, self._channels, self._view, self._table = base, options.channels, source.view, table
        pictures = [images for name, images in base.images.items() if base.fields[name].role is not Role.MASK]
        if options.channels and any(images.channels != options.channels for images in pictures):
            raise ValueError(f"channels={options.channels} is not what the store has, and an append cannot change that")
        self._as_is = options.keeps_tiles and not base.fields
        self._known_classes = known_classes(base)
        self._options, self._source = options, source
        self._classes = Classes((), None, None)
        self._objects: dict[str, ObjectCollector] = {}
        self._drawn = False
        self._rows: list[np.ndarray] = []
        """For each sample, its row among the images that are stored."""
        self._stored = 0
        self._shared: dict[Hashable, int | str] = {}
        """The row of images that records share, or why those were skipped."""
        self._images: dict[str, ImageCollector] = {}
        self._columns: list[str] = []
        self._values: dict[str, list[Any]] = {}
        """The columns that come in records. A view's others are copied as they are."""
        self._first = "the store"
        self.count = self.companions = 0
        self.skipped: list[list[str]] = []
        self.notes: Counter[str] = Counter()
        if base.fields:
            objects = [name for name, stored in base.fields.items() if stored.role is Role.OBJECTS]
            self._set_fields(list(base.images), [name for name in base.fields if name not in base.images], objects)

    def _set_fields(self, images: list[str], columns: list[str], objects: list[str]) -> None:
        self._columns, fixed = columns, self._options.classes
        self._classes = Classes(self._known_classes, None if objects else fixed, self._source.classes)
        for name in objects:
            existing = self._base.fields[name].categories if self._base.fields else {}
            self._objects[name] = ObjectCollector(name, existing, fixed, self._source.object_classes.get(name))
        for name in images:
            channels = self._channels
            if self._view is not None and not self._base.fields and not channels:
                own = [stored.images for stored in self._view.catalog.stored(name)]
                channels = (
                    self._view.catalog.images[name].channels if all(i and i.channels_chosen for i in own) else None
                )
            target = Target(name, channels, is_mask(name), colours=self._options.colours if is_mask(name) else None)
            self._images[name] = ImageCollector(target, self._table, self._base.fields.get(name))

    @property
    def targets(self) -> list[Target]:
        return [collector.target for collector in self._images.values()]

    def admit(self, record: Record) -> None:
        """Check a record before its job starts."""
        if record.problem:
            return
        fields = self._view.catalog.fields if self._view is not None else record.values
        columns = [name for name in fields if name not in record.images]
        objects = [name for name, value in record.values.items() if isinstance(value, Annotations)]
        if not self._images:
            if not record.images:
                raise SourceError(f"{record.name} has no image; its fields are {columns}")
            self._set_fields(list(record.images), columns, objects)
            self._first = record.name
        if record.images.keys() != self._images.keys() or set(columns) != set(self._columns):
            own, wanted = [*record.images, *columns], [*self._images, *self._columns]
            raise SourceError(f"{record.name} has the fields {own}, but {self._first} has {wanted}{self._way_out(own)}")
        if differing := set(objects) ^ self._objects.keys():
            name = differing.pop()
            has, lacks = (record.name, self._first) if name in objects else (self._first, record.name)
            raise SourceError(f"{name!r} is ts.Objects in {has}, but not in {lacks}; for none, pass ts.Objects([], [])")
        for name in objects:
            record.problem = record.problem or self._objects[name].problem(record.values[name], record.name)
        if isinstance(mask := record.images.get("masks"), DrawnMask):
            self._drawn, names = True, mask_classes(self._objects["objects"].classes)
            mask.ids = {name: number for number, name in enumerate(names)}
        if "labels" in record.values and "labels" not in objects:
            self._classes.observe(record.values["labels"], record.name)

    def _way_out(self, fields: list[str]) -> str:
        """For an append with these fields."""
        if lacking := [name for name in self._base.fields if name not in fields]:
            return f". Give it {lacking[0]!r} too, or drop that with ds.update({{{lacking[0]!r}: None}})"
        surplus = [name for name in fields if name not in self._base.fields]
        return (
            f". Add it to the store first, with ds.update({{{surplus[0]!r}: values}})"
            if self._base.fields and surplus
            else ""
        )

    def add(self, job: Job, receipt: Receipt) -> None:
        reasons, rows = dict(receipt.skipped), []
        for place, record in enumerate(job.records):
            if record.repeats:
                if isinstance(row := self._shared[record.shared], str):
                    reasons[place] = row
            else:
                row = reasons.get(place, self._stored)
                self._stored += place not in reasons
                if record.shared is not None:
                    self._shared[record.shared] = row
            rows += [row] * (place not in reasons)
        self._rows.append(np.array(rows, np.uint32))
        for place, reason in sorted(reasons.items()):
            record = job.records[place]
            self.skipped.append([str(record.values.get("paths", record.name)), reason])
        kept = [record for place, record in enumerate(job.records) if place not in reasons]
        for name, written in receipt.fields.items():
            self._images[name].add(written)
        for name in kept[0].values if kept else ():
            if name not in self._objects:
                self._values.setdefault(name, []).extend(record.values[name] for record in kept)
        for name, collector in self._objects.items() if kept else ():
            layout = receipt.fields[next(iter(self._images))].layout
            for record, (*_, height, width, turn) in zip(kept, layout, strict=True):
                size = (width, height) if turn > 4 else (height, width)
                collector.add(record.values[name], Extent(record.name, *size, turn))
        self.count += len(kept)
        self.notes.update(receipt.notes)
        self.companions += receipt.companions

    def finish(self) -> Manifest:
        """Write the table. The result has the new samples' fields, and the class names that none of them took."""
        if not self.count:
            reason = f" The first fault: {self.skipped[0][1]}" if self.skipped else ""
            raise SourceError(f"there is nothing to ingest: the source has no readable image.{reason}")
        fields = {name: collector.finish(self.notes) for name, collector in self._images.items()}
        if self._stored < self.count:
            fields = {name: self._repeated(name, stored) for name, stored in fields.items()}
        if self._view is not None and self._view.whole and self._view.as_stored and self._as_is:
            # The loader's order depends on this total, and a copy is to give the same batches.
            for name, stored in fields.items():
                total = self._view.catalog.stored_bytes(name)
                fields[name] = replace(stored, images=stored.images and replace(stored.images, stored_bytes=total))
        fields |= {name: self._column(name) for name in self._columns}
        labelled = any(stored.has_class_labels for stored in fields.values())
        names = () if labelled else tuple(self._classes.names)
        masks = [name for name, stored in fields.items() if stored.role is Role.MASK]
        for name in masks:
            fields[name] = self._mask(name, fields[name], () if names == self._known_classes else names)
        if self._drawn:
            drawn = mask_classes(fields["objects"].classes)
            check_renaming("masks", fields["masks"].classes, drawn)
            fields["masks"] = replace(fields["masks"], classes=drawn)
        if self._view is not None and not labelled and not masks:
            names = names or self._view.catalog.members[0].manifest.classes
        return Manifest(fields=fields, classes=self._base.classes if labelled or masks else names)

    @property
    def remarks(self) -> list[str]:
        """For the report, once it is finished."""
        return [collector.summary() for collector in self._objects.values()]

    def _repeated(self, name: str, stored: StoredField) -> StoredField:
        """With a row for each sample, in place of one for each image."""
        every = edits.selected(
            name, stored, Spans.of(np.concatenate(self._rows).astype(np.int64)), self._table.reader(), self._table
        )
        assert every.images and stored.images
        return replace(every, images=replace(every.images, stored_bytes=stored.images.stored_bytes))

    def _column(self, name: str) -> StoredField:
        if name in self._objects:
            return self._objects[name].finish(self._table)
        if name in self._values:
            column = self._table.write(name, "values", self._encode(name))
        else:
            column = self._copied(name, "values")
        kind, before = column.pieces[0].kind, self._class_kind(name)
        if self._base.fields and before != (kind if kind in CLASS_KINDS else None):
            raise SourceError(f"the store's labels are of the kind {before!r}, but the new ones are {kind!r}")
        return StoredField(Role.COLUMN, {"values": column}, tuple(self._classes.names) if kind in CLASS_KINDS else ())

    def _class_kind(self, name: str) -> str | None:
        stored = self._base.fields.get(name)
        return stored.columns["values"].pieces[0].kind if stored and stored.has_class_labels else None

    def _encode(self, name: str) -> Encoded:
        if name != "labels" or (self._base.fields and not self._class_kind(name)):
            return encode_values(name, self._values[name])
        return self._classes.encode(self._values[name], several=self._class_kind(name) == "classes")

    def _copied(self, name: str, key: str) -> Any:
        assert self._view is not None
        samples = self._view.samples(np.arange(len(self._view)))
        return self._table.copy(name, key, self._view.catalog.column(name, key), samples)

    def _mask(self, name: str, stored: StoredField, given: tuple[str, ...]) -> StoredField:
        """With its class names, and with the index of masks whose tiles were copied."""
        sources = [self._base.fields[name]] if self._base.fields else []
        sources += self._view.catalog.stored(name) if self._view is not None else []
        names = common_names(name, sources)
        if given and self._view is not None:
            check_renaming(name, names, given)
        lacking = [key for key in ("counts", "positions") if key not in stored.columns]
        columns = stored.columns | {key: self._copied(name, key) for key in lacking}
        return replace(stored, columns=columns, classes=given or names)


def known_classes(manifest: Manifest) -> tuple[str, ...]:
    """The names that `classes=` has to agree with: the labels', else the masks', else those that no field has."""
    labels = [stored for stored in manifest.fields.values() if stored.has_class_labels]
    masks = [stored for stored in manifest.fields.values() if stored.role is Role.MASK]
    return next((stored.classes for stored in labels or masks if stored.classes), manifest.classes)
