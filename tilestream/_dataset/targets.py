"""What `on=` aims at, and where that lies. For masks it is the pixels of some classes, found through their index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestream._arrays import expand, groups, runs
from tilestream._dataset import masks
from tilestream._dataset.catalog import Catalog
from tilestream._dataset.comparing import class_ids
from tilestream._dataset.pixels import map_blocks
from tilestream._dataset.view import View
from tilestream._format import orientation
from tilestream._format.class_index import ClassIndex, cell_side, index_classes
from tilestream._format.manifest import HEIGHT, ORIENTATION, WIDTH
from tilestream._read.plan import Windows
from tilestream._read.read import read_now

ID, Y, X, PIXELS = range(4)
"""The entries of a *spot*: one pixel of a class, and how many it stands for."""

_SAMPLES_AT_ONCE = 64  # of up to 65,536 spots each
_SPOTS_AT_ONCE = 1 << 19
_IDS_SHOWN = 20


def targets_on(catalog: Catalog, on: Any, classes: Sequence[int | str] | None) -> "MaskTargets":
    names = [name for name, field in catalog.images.items() if field.mask]
    if on not in names:
        raise ValueError(f"on={on!r} must name a mask field, and the dataset has {names or 'none'}")
    return MaskTargets(catalog, on, classes)


class MaskTargets:
    """Regions and results are upright and in the first image field's pixels. Inside, they are the stored mask's."""

    def __init__(self, catalog: Catalog, field: str, classes: Sequence[int | str] | None) -> None:
        self._catalog, self._field = catalog, field
        self._up, self._down = catalog.scale(field).as_integer_ratio()
        names = masks.common_names(field, catalog.stored(field))
        self._ids = None if classes is None else np.array([self._id(names, own) for own in classes])
        self._greatest = len(names) - 1 if names else np.iinfo(np.int64).max
        held = masks.listed_ids(catalog, field)
        if classes is None and names and held and not self._wants(np.array(held)).any() and max(held) > 0:
            raise ValueError(
                f"none of the ids in {field!r}, {list(held)}, is a named class other than 0; pass classes="
            )

    def _id(self, names: Sequence[str], own: int | str) -> int:
        if isinstance(own, str):
            return class_ids(names or masks.class_names(self._catalog, self._field), self._field, [own])[0]
        if not 0 <= own < len(names) and own not in (held := masks.stored_ids(self._catalog, self._field)):
            known = sorted({*range(len(names)), *held})
            shown = ", ".join(map(str, known[:_IDS_SHOWN])) + (", ..." if known[_IDS_SHOWN:] else "")
            raise ValueError(f"field {self._field!r} has no class {own}; its ids are {shown}")
        return own

    def _wants(self, ids: np.ndarray) -> np.ndarray:
        return (ids > 0) & (ids <= self._greatest) if self._ids is None else np.isin(ids, self._ids)

    def _to_stored(self, regions: np.ndarray, layout: np.ndarray) -> np.ndarray:
        boxes = np.hstack([-(-regions[:, :2] * self._up // self._down), regions[:, 2:] * self._up // self._down])
        return orientation.to_stored(boxes, layout[:, [HEIGHT, WIDTH]], layout[:, ORIENTATION])

    def choose(self, samples: np.ndarray, regions: np.ndarray, random: np.ndarray) -> np.ndarray:
        """In each region (y0, x0, y1, x1), a pixel (y, x) of a class that it has, or -1. `random` has two each."""
        layout = self._catalog.layout(self._field, samples)
        boxes, points = self._to_stored(regions, layout), np.full((len(samples), 2), -1)
        places, first, place = np.unique(np.column_stack([samples, boxes]), True, True, axis=0)
        for start in range(0, len(places), _SAMPLES_AT_ONCE):
            some = first[start : start + _SAMPLES_AT_ONCE]
            spots = self._spots_inside(samples[some], layout[some], boxes[some])
            for run in runs(np.array([len(own) for own in spots]), _SPOTS_AT_ONCE):
                rows = np.flatnonzero((place >= start + run.start) & (place < start + run.stop))
                points[rows] = _pick(spots[run], place[rows] - start - run.start, random[rows])
        pixels = orientation.to_upright(
            np.hstack([points, points + 1]), layout[:, [HEIGHT, WIDTH]], layout[:, ORIENTATION]
        )
        return np.where(points < 0, -1, pixels[:, :2] * self._down // self._up)

    def _spots_inside(self, samples: np.ndarray, layout: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
        found = []
        for sample, row, box, listed in zip(
            samples.tolist(), layout, boxes.tolist(), self._listed(samples), strict=True
        ):
            whole = [0, 0, *row[[HEIGHT, WIDTH]].tolist()]
            spots, complete = listed or self._wanted(self._index_now(sample, row, whole))
            if box != whole:
                inside = ((spots[:, [Y, X]] >= box[:2]) & (spots[:, [Y, X]] < box[2:])).all(axis=1)
                if inside.any() or (complete and not _cells_under(spots, whole[2:], np.array([box]))[0][0]):
                    spots = spots[inside]
                else:  # it shares a cell with the class, but not that cell's spot
                    spots = self._wanted(self._index_now(sample, row, box))[0]
            found.append(spots)
        return found

    def _listed(self, samples: np.ndarray) -> list[tuple[np.ndarray, bool] | None]:
        """For each mask that has an index, what `_wanted` makes of it. Positions are read only if some are wanted."""
        distinct, place = np.unique(samples, return_inverse=True)
        counts = self._catalog.column(self._field, "counts").read(distinct)
        found: list[Any] = [
            None if own is None or not len(own) else (np.empty((0, 4), np.int64), True) for own in counts
        ]
        needed = [i for i, own in enumerate(counts) if found[i] and self._wants(own[:, 0]).any()]
        for i, positions in zip(
            needed, self._catalog.column(self._field, "positions").read(distinct[needed]), strict=True
        ):
            found[i] = self._wanted(ClassIndex(counts[i], positions))
        return [found[i] for i in place.tolist()]

    def _wanted(self, index: ClassIndex) -> tuple[np.ndarray, bool]:
        """The spots of the wanted classes, and whether every cell that has one of those is among them."""
        ids, pixels, sizes = index.counts.T
        wanted = self._wants(ids)
        spots = np.column_stack([ids[wanted].repeat(sizes[wanted]), index.positions[wanted.repeat(sizes)]])
        return spots, bool(spots[:, PIXELS].sum() == pixels[wanted].sum())

    def _index_now(self, sample: int, layout: np.ndarray, box: list[int]) -> ClassIndex:
        """From the pixels of a box, which are read once for as long as the result stays cached."""
        cache, key = self._catalog.class_indexes, f"{self._field}/{sample}/{box}"
        if (counts := cache.get(key)) is None or (positions := cache.get(f"{key}/positions")) is None:
            as_stored, size = np.append(layout[:ORIENTATION], 1)[None], (box[2] - box[0], box[3] - box[1])

            def read(*corners: int) -> np.ndarray:
                wanted = Windows(np.array([sample]), as_stored, np.add([corners], box[:2] * 2))
                return read_now(self._catalog.images[self._field], wanted)[0]

            if min(size) <= 0:
                return ClassIndex(np.empty((0, 3), np.int64), np.empty((0, 3), np.uint32))
            counts, positions = index_classes(read, *size)
            if not len(counts):  # so many ids are instances, and count as one class
                counts, positions = index_classes(lambda *corners: self._wants(read(*corners)).view(np.uint8), *size)
                positions = positions[(counts[:, 0] == 1).repeat(counts[:, 2])]
                counts = counts[counts[:, 0] == 1]
                counts[:, 0] = 1 if self._ids is None else self._ids[0]
                return ClassIndex(counts, positions + np.array([*box[:2], 0], np.uint32))
            positions = positions + np.array([*box[:2], 0], np.uint32)
            cache.put(key, counts)
            cache.put(f"{key}/positions", positions)
        return ClassIndex(counts, positions)

    def held_by(self, view: View) -> np.ndarray:
        """Whether each window holds some. Pixels are read only where the index leaves that open."""
        held, open_ = np.zeros(len(view), bool), np.ones(len(view), bool)
        positions = np.arange(len(view))
        samples, places = groups(view.samples(positions))
        places = iter(places)
        for start in range(0, len(samples), _SAMPLES_AT_ONCE):
            some = np.array(samples[start : start + _SAMPLES_AT_ONCE])
            for row, listed, at in zip(
                self._catalog.layout(self._field, some), self._listed(some), places, strict=False
            ):
                if listed:
                    frames = view.frames(self._catalog.first_field, positions[at])
                    regions = np.hstack([frames[:, :2], frames[:, :2] + frames[:, 2:]])
                    boxes = self._to_stored(regions, np.broadcast_to(row, (len(regions), len(row))))
                    touched, held[at] = _cells_under(listed[0], row[[HEIGHT, WIDTH]].tolist(), boxes)
                    open_[at] = ~held[at] & (touched | (not listed[1]))
        rest = np.flatnonzero(open_)
        for blocks, found in map_blocks(view.select(rest), self._field, self._any_wanted, "", progress=False):
            held[rest[blocks[found]]] = True
        return held

    def _any_wanted(self, blocks: list[np.ndarray]) -> np.ndarray:
        return np.array([self._wants(block).any() for block in blocks])


def _pick(spots: list[np.ndarray], places: np.ndarray, random: np.ndarray) -> np.ndarray:
    """For each place, one of its classes with equal chances, and then a spot of that in proportion to its pixels."""
    owner, table = expand(np.array([len(own) for own in spots]))[0], np.concatenate(spots)
    if not len(table):
        return np.full((len(places), 2), -1)
    heads = np.flatnonzero(np.append(True, (owner[1:] != owner[:-1]) | (table[1:, ID] != table[:-1, ID])))
    before = np.append(0, table[:, PIXELS].cumsum())
    bounds = before[np.append(heads, len(table))]
    first, stop = owner[heads].searchsorted([places, places + 1])
    chosen = np.minimum(first + (random[:, 0] * (stop - first)).astype(np.int64), len(heads) - 1)
    rank = bounds[chosen] + (random[:, 1] * (bounds[chosen + 1] - bounds[chosen])).astype(np.int64)
    return np.where((stop > first)[:, None], table[before.searchsorted(rank, "right") - 1][:, [Y, X]], -1)


def _cells_under(spots: np.ndarray, size: list[int], boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each box touches a cell that has a spot, and whether it covers one."""
    side = cell_side(*size)
    sums = np.zeros(-(-np.array(size) // side) + 1, np.int64)
    sums[spots[:, Y] // side + 1, spots[:, X] // side + 1] = 1
    sums = sums.cumsum(axis=0).cumsum(axis=1)

    def any_between(near: np.ndarray, far: np.ndarray) -> np.ndarray:
        (y0, x0), (y1, x1) = near.T, np.maximum(far, near).T
        return sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0] > 0

    near, far = boxes[:, :2], boxes[:, 2:]
    inner_far = np.where(far == size, -(-far // side), far // side)
    return any_between(near // side, -(-far // side)), any_between(-(-near // side), inner_far)
