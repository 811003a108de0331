"""From plans to their tiles' bytes, in as few requests as makes sense."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilestream._arrays import runs
from tilestream._index.base import ByteRanges, TileBytes
from tilestream._read.field import TiledField
from tilestream._read.plan import ReadPlan, whole_images
from tilestream._storage import read_from
from tilestream._storage.scope import timed

_LONGEST_READ = 4 << 20
_PIXELS_FILLED_AT_ONCE = 1 << 28


class Ranges(NamedTuple):
    """Byte ranges that hold the tiles of some plans, in the order in which windows first need them."""

    ranges: list[tuple[int, str, int, int]]
    """A store's number, a key, the first byte and the length."""
    first_row: np.ndarray
    last_row: np.ndarray
    """The first and the last window, of any of the plans, that needs each range."""
    spans: list[np.ndarray]
    """For each plan, a row for each tile: its range, and its start and end in that."""


def merge(plans: Sequence[ReadPlan], gap: int = 0, rows_together: int | None = None) -> Ranges:
    """Join tiles into ranges, reading through up to `gap` unwanted bytes between different windows.

    With `rows_together`, no range serves two groups of that many rows.
    """
    if not any(len(plan.tiles) for plan in plans):
        return Ranges([], np.empty(0, int), np.empty(0, int), [np.empty((0, 3), np.int64) for _ in plans])
    numbers: dict[tuple[int, str], int] = {}
    columns = []
    for plan in plans:
        own, tiles = np.array([numbers.setdefault(file, len(numbers)) for file in plan.files], int), plan.tiles
        rows = np.arange(len(plan)).repeat(plan.windows["tile_count"])
        columns.append((own[tiles["file"]], rows, tiles["start"], tiles["end"], tiles["run_end"]))
    file, row, start, end, run_end = table = np.hstack(columns)
    group = file + (row // rows_together * len(numbers) if rows_together else 0)
    apart = group * (int(run_end.max()) + gap + 1)  # lays the groups end to end, too far apart to merge
    order = (apart + start).argsort()
    (file, row, start, end, run_end), apart = table[:, order], apart[order]

    opens = np.append(True, (apart + start)[1:] > np.maximum.accumulate(apart + run_end)[:-1] + gap)
    piece = (start - start[opens][opens.cumsum() - 1]) // _LONGEST_READ
    opens[1:] |= piece[1:] != piece[:-1]
    heads, number = np.flatnonzero(opens), opens.cumsum() - 1
    lengths, first_row = np.maximum.reduceat(end, heads) - start[heads], np.minimum.reduceat(row, heads)

    by_need, base = first_row.argsort(kind="stable"), start[heads][number]
    spans = np.empty((len(order), 3), np.int64)
    spans[order] = np.array([by_need.argsort()[number], start - base, end - base]).T
    files, found = list(numbers), np.array([file[heads], start[heads], lengths]).T[by_need].tolist()
    ends = np.cumsum([len(plan.tiles) for plan in plans]).tolist()
    return Ranges(
        [(*files[number], first, length) for number, first, length in found],
        first_row[by_need],
        np.maximum.reduceat(row, heads)[by_need],
        [spans[end - len(plan.tiles) : end] for plan, end in zip(plans, ends, strict=True)],
    )


def fetch(field: TiledField, plan: ReadPlan) -> TileBytes:
    """Read a plan's tiles now, all at once."""
    merged = merge([plan])
    with timed("fetch"):
        buffers = read_from(field.stores, merged.ranges)
    numbers, starts, ends = merged.spans[0].T
    return TileBytes([buffers[number] for number in numbers.tolist()], starts, ends)


def fetch_coded(field: TiledField, plan: ReadPlan) -> TileBytes:
    """The tiles as their codec made them, for copying. The plan's levels must have one index."""
    return field.levels[plan.windows["level"][0]].index.unwrap(ByteRanges(plan.files, plan.tiles), fetch(field, plan))


def fill_caches(field: TiledField, layout: np.ndarray, overviews: bool) -> None:
    """Bring whole images into the stores' caches, as far as those have room."""
    layout = np.unique(layout) if any(store.room() for store in field.stores) else layout[:0]
    for some in runs(layout["size"].prod(axis=1), _PIXELS_FILLED_AT_ONCE):
        ranges = merge([whole_images(field, layout[some], overviews)]).ranges
        for number, store in enumerate(field.stores):
            store.fill([wanted[1:] for wanted in ranges if wanted[0] == number])
