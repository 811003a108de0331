"""The driver's side of an ingest: check that its records make one dataset, and write their table."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tilestream._dataset.masks import check_renaming, common_names
from tilestream._format.manifest import Manifest, Role, StoredField
from tilestream._format.piece import CLASS_KINDS, Encoded
from tilestream._ingest.columns import Classes, encode_values
from tilestream._ingest.images import ImageCollector
from tilestream._ingest.jobs import Job, Target
from tilestream._ingest.options import Options
from tilestream._ingest.receipt import Receipt
from tilestream._ingest.records import Record, Source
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
        self._classes = Classes(self._known_classes, options.classes, source.classes)
        self._images: dict[str, ImageCollector] = {}
        self._columns: list[str] = []
        self._values: dict[str, list[Any]] = {}
        """The columns that come in records. A view's others are copied as they are."""
        self._first = "the store"
        self.count = self.companions = 0
        self.skipped: list[list[str]] = []
        self.notes: Counter[str] = Counter()
        if base.fields:
            self._set_fields(list(base.images), [name for name in base.fields if name not in base.images])

    def _set_fields(self, images: list[str], columns: list[str]) -> None:
        self._columns = columns
        for name in images:
            channels = self._channels
            if self._view is not None and not self._base.fields and not channels:
                own = [stored.images for stored in self._view.catalog.stored(name)]
                channels = (
                    self._view.catalog.images[name].channels if all(i and i.channels_chosen for i in own) else None
                )
            self._images[name] = ImageCollector(name, self._table, self._base.fields.get(name), channels)

    @property
    def targets(self) -> list[Target]:
        return [collector.target for collector in self._images.values()]

    def admit(self, record: Record) -> None:
        """Check a record before its job starts."""
        if record.problem:
            return
        fields = self._view.catalog.fields if self._view is not None else record.values
        columns = [name for name in fields if name not in record.images]
        if not self._images:
            if not record.images:
                raise SourceError(f"{record.name} has no image; its fields are {columns}")
            self._set_fields(list(record.images), columns)
            self._first = record.name
        if record.images.keys() != self._images.keys() or set(columns) != set(self._columns):
            own, wanted = [*record.images, *columns], [*self._images, *self._columns]
            raise SourceError(f"{record.name} has the fields {own}, but {self._first} has {wanted}{self._way_out(own)}")
        if "labels" in record.values:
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
        reasons = dict(receipt.skipped)
        for place, reason in reasons.items():
            record = job.records[place]
            self.skipped.append([str(record.values.get("paths", record.name)), reason])
        kept = [record for place, record in enumerate(job.records) if place not in reasons]
        for name, written in receipt.fields.items():
            self._images[name].add(written)
        for name in kept[0].values if kept else ():
            self._values.setdefault(name, []).extend(record.values[name] for record in kept)
        self.count += len(kept)
        self.notes.update(receipt.notes)
        self.companions += receipt.companions

    def finish(self) -> Manifest:
        """Write the table. The result has the new samples' fields, and the class names that none of them took."""
        if not self.count:
            reason = f" The first fault: {self.skipped[0][1]}" if self.skipped else ""
            raise SourceError(f"there is nothing to ingest: the source has no readable image.{reason}")
        fields = {name: collector.finish(self.notes) for name, collector in self._images.items()}
        if self._view is not None and self._view.whole and self._as_is:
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
        if self._view is not None and not labelled and not masks:
            names = names or self._view.catalog.members[0].manifest.classes
        return Manifest(fields=fields, classes=self._base.classes if labelled or masks else names)

    def _column(self, name: str) -> StoredField:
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
    return next((stored.classes for stored in labels or manifest.fields.values() if stored.classes), manifest.classes)
