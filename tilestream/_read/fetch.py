"""From plans to their tiles' bytes, in as few requests as makes sense."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilestream._arrays import runs
from tilestream._format import chunks
from tilestream._read.field import Shard, TiledField
from tilestream._read.plan import ReadPlan, whole_images
from tilestream._storage import read_from
from tilestream._storage.scope import timed

_LONGEST_READ = 4 << 20
_PIXELS_FILLED_AT_ONCE = 1 << 28


@dataclass(frozen=True)
class TileBytes:
    """A plan's tiles, where they lie in what was read."""

    buffers: list[bytes]
    """One for each tile. Neighbours have the same."""
    starts: np.ndarray
    ends: np.ndarray

    def __getitem__(self, tiles: slice | np.ndarray) -> "TileBytes":
        buffers = self.buffers[tiles] if isinstance(tiles, slice) else [self.buffers[i] for i in tiles.tolist()]
        return TileBytes(buffers, self.starts[tiles], self.ends[tiles])

    def each(self, trailer: int = 0) -> Iterator[bytes]:
        """A copy of each tile, less so many bytes at its end."""
        spans = zip(self.buffers, self.starts.tolist(), (self.ends - trailer).tolist(), strict=True)
        return (buffer[start:end] for buffer, start, end in spans)

    def __reduce__(self) -> tuple[Any, ...]:
        """Buffers that mostly hold other samples' tiles stay behind."""
        lengths = self.ends - self.starts
        if 2 * lengths.sum() > sum({id(buffer): len(buffer) for buffer in self.buffers}.values()):
            return TileBytes, (self.buffers, self.starts, self.ends)
        return TileBytes, (list(self.each()), np.zeros_like(lengths), lengths)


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
    numbers: dict[Shard, int] = {}
    columns = []
    for plan in plans:
        own, tiles = np.array([numbers.setdefault(shard, len(numbers)) for shard in plan.shards], int), plan.tiles
        rows = np.arange(len(plan)).repeat(plan.windows["tile_count"])
        columns.append((own[tiles["shard"]], rows, tiles["start"], tiles["end"], tiles["reach"]))
    shard, row, start, end, reach = table = np.hstack(columns)
    group = shard + (row // rows_together * len(numbers) if rows_together else 0)
    apart = group * (int(reach.max()) + gap + 1)  # lays the groups end to end, too far apart to merge
    order = (apart + start).argsort()
    (shard, row, start, end, reach), apart = table[:, order], apart[order]

    opens = np.append(True, (apart + start)[1:] > np.maximum.accumulate(apart + reach)[:-1] + gap)
    piece = (start - start[opens][opens.cumsum() - 1]) // _LONGEST_READ
    opens[1:] |= piece[1:] != piece[:-1]
    heads, number = np.flatnonzero(opens), opens.cumsum() - 1
    lengths, first_row = np.maximum.reduceat(end, heads) - start[heads], np.minimum.reduceat(row, heads)

    by_need, base = first_row.argsort(kind="stable"), start[heads][number]
    spans = np.empty((len(order), 3), np.int64)
    spans[order] = np.array([by_need.argsort()[number], start - base, end - base]).T
    shards, found = list(numbers), np.array([shard[heads], start[heads], lengths]).T[by_need].tolist()
    ends = np.cumsum([len(plan.tiles) for plan in plans]).tolist()
    return Ranges(
        [(*shards[number], first, length) for number, first, length in found],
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


def checked(field: TiledField, plan: ReadPlan, tiles: TileBytes) -> TileBytes:
    """The tiles, once their checksums hold. One that fails is read again, in case a cache or the network damaged it."""
    if chunks.all_intact(tiles.each()):
        return tiles
    mended = list(tiles.each())
    for i, (number, start, end) in enumerate(plan.tiles[["shard", "start", "end"]].tolist()):
        if not chunks.intact(mended[i]):
            store, key = plan.shards[number]
            mended[i] = chunks.read_again(field.stores[store], key, (start, end - start))
    return TileBytes(mended, np.zeros_like(tiles.starts), tiles.ends - tiles.starts)


def fill_caches(field: TiledField, layout: np.ndarray, overviews: bool) -> None:
    """Bring whole images into the stores' caches, as far as those have room."""
    layout = np.unique(layout) if any(store.room() for store in field.stores) else layout[:0]
    for some in runs(layout["size"].prod(axis=1), _PIXELS_FILLED_AT_ONCE):
        ranges = merge([whole_images(field, layout[some], overviews)]).ranges
        for number, store in enumerate(field.stores):
            store.fill([wanted[1:] for wanted in ranges if wanted[0] == number])
