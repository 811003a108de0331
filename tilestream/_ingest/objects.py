"""The driver's side of a field of objects: check classes and boxes, and write the columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilestream._common import counted, warn
from tilestream._format.manifest import Categories, Role, StoredField
from tilestream._format.objects import ATTRIBUTE, VALUES, default_of
from tilestream._format.piece import flatten
from tilestream._ingest.annotations import Annotations, starts_with_background
from tilestream._ingest.records import Extent
from tilestream._ingest.table import ColumnWriter, TableWriter
from tilestream.errors import SourceError

_MOST_UNNAMED_CLASSES = 100_000
_ROUNDING = 1  # pixels by which a box may reach past its image unremarked


class ObjectCollector:
    """It holds all boxes until the end, since new class names get their ids in sorted order.

    Ids that exist never change. `fixed` are the user's classes, and `declared` the source's own.
    """

    def __init__(
        self, name: str, existing: Categories, fixed: Sequence[str] | None, declared: Categories | None = None
    ) -> None:
        if fixed and list(fixed[: len(existing)]) != list(existing)[: len(fixed)]:
            raise ValueError(f"classes={list(fixed)} would change the ids that {name!r} has: {list(existing)}")
        self._name, self._fixed = name, bool(fixed)
        self.classes = list(dict.fromkeys([*existing, *(fixed or declared or ())]))
        self._known, self._new = set(self.classes), set[str]()
        self._numbered = self.classes == list(map(str, range(len(self.classes)))) and not fixed
        """Whether classes have no names but their ids, so that any id is one."""
        self._held: list[Annotations] = []
        self._doubts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._greatest = 0.0

    def problem(self, objects: Annotations, image: str) -> str | None:
        """Why their classes cannot be stored."""
        if objects.names is None:
            limit = _MOST_UNNAMED_CLASSES if self._numbered else len(self.classes)
            if (wrong := (objects.labels < 0) | (objects.labels >= limit)).any():
                number = int(wrong.argmax())
                known = f"ids go from 0 to {limit - 1:,}" + (", unless they are named" if self._numbered else "")
                return f"{objects.where(number, image)} has the class id {objects.labels[number]}, but {known}"
        elif self._fixed:
            for label, number in zip(*np.unique(objects.labels, return_index=True), strict=True):
                if (name := objects.names[label]) not in self._known:
                    return f"{objects.where(number, image)} has the class {name!r}, which is not in classes; add it"
        return None

    def add(self, objects: Annotations, image: Extent) -> None:
        if problem := self.problem(objects, image.name):
            raise SourceError(problem)
        boxes = objects.placed(*image[:4])
        if objects.names is not None:
            self._new.update(objects.names[label] for label in np.unique(objects.labels).tolist())
        elif self._numbered:
            self.classes += map(str, range(len(self.classes), objects.labels.max(initial=-1) + 1))
        past = (boxes[:, :2] < -_ROUNDING) | (boxes[:, 2:] > np.add([image.width, image.height], _ROUNDING))
        self._doubt("reach past the image, to which batches clip them", past, objects, image)
        self._doubt("have no area, so batches leave them out", boxes[:, 2:] == boxes[:, :2], objects, image)
        if objects.names is None and starts_with_background(self.classes):
            doubt = f"have the id 0, which is {self.classes[0]!r}: classes= names ids, and does not shift them"
            self._doubt(doubt, objects.labels[:, None] == 0, objects, image)
        self._greatest = max(self._greatest, boxes.max(initial=0))
        self._held.append(Annotations(boxes.astype(np.float32), objects.names, objects.labels, objects.attributes))

    def _doubt(self, doubt: str, found: np.ndarray, objects: Annotations, image: Extent) -> None:
        if found.any():
            self._doubts[doubt] += int(found.any(axis=1).sum())
            self._examples.setdefault(doubt, objects.where(int(found.any(axis=1).argmax()), image.name))

    def summary(self) -> str:
        boxes = sum(len(objects.boxes) for objects in self._held)
        empty = sum(not len(objects.boxes) for objects in self._held)
        return f"{self._name}: {counted(boxes, 'box', 'boxes')} of {counted(len(self.classes), 'class', 'classes')}" + (
            f"; {counted(empty, 'image')} with none" if empty else ""
        )

    def finish(self, table: TableWriter) -> StoredField:
        for doubt, count in self._doubts.items():
            warn(f"{count:,} of the boxes in {self._name!r} {doubt}. The first is on {self._examples[doubt]}")
        if 0 < self._greatest <= 1:
            warn(
                f"every box in {self._name!r} lies within the first pixel; coordinates are pixels, not shares of a side"
            )
        shares = (own.attributes["visibility"] for own in self._held if "visibility" in own.attributes)
        if any(((own < 0) | (own > 1)).any() for own in shares):
            warn(f"the 'visibility' in {self._name!r} is not a share from 0 to 1, so it is stored as 'visibility_'")
            self._held = [
                replace(own, attributes={key + "_" * (key == "visibility"): v for key, v in own.attributes.items()})
                for own in self._held
            ]
        self.classes += sorted(self._new.difference(self.classes))
        ids, dtypes = {name: number for number, name in enumerate(self.classes)}, dict[str, np.dtype]()
        for objects in self._held:
            for key, values in objects.attributes.items():
                own = np.dtype(
                    np.float32 if default_of(key) else np.int64 if values.dtype.kind in "biu" else np.float64
                )
                dtypes[key] = (
                    np.result_type(own, dtypes[key]) if key in dtypes and len(values) else dtypes.get(key, own)
                )
        keys = [VALUES, *(ATTRIBUTE + key for key in dtypes)]
        writers = {key: ColumnWriter(table, self._name, key, partial(flatten, "ragged")) for key in keys}
        for objects in self._held:
            labels = objects.labels
            if objects.names is not None:
                used, labels = np.unique(labels, return_inverse=True)
                labels = np.array([ids[objects.names[label]] for label in used.tolist()], np.int64)[labels]
            writers[VALUES].add(np.column_stack([objects.boxes, labels.astype(np.float32)]))
            for key, dtype in dtypes.items():
                writers[ATTRIBUTE + key].add(np.asarray(objects.attributes.get(key, ()), dtype))
        return StoredField(Role.OBJECTS, {key: own.finish() for key, own in writers.items()}, tuple(self.classes))
