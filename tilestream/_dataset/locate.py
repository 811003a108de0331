"""From windows to the tiles that they touch, and from tiles to as few byte ranges as makes sense.

Everything is computed for many windows at once, so that a small image costs no Python of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilestream._arrays import expand, groups
from tilestream._format import chunks, shard
from tilestream._format.bounded_cache import BoundedCache
from tilestream._format.part import Part
from tilestream._storage import Store
from tilestream.errors import CorruptError

_INDEX_CACHE_BYTES = 64 << 20
_INDEXES_AT_ONCE = 256
_LONGEST_READ = 4 << 20


@dataclass(frozen=True)
class Tiles:
    """Where the tiles of some windows lie. Window `w` has tiles `first[w]` to `first[w + 1]`, row by row."""

    objects: list[tuple[int, str]]
    """The shards: a store's number and a key."""
    first: np.ndarray
    places: np.ndarray
    """A row for each tile: object, offset, length, and the end of the range that its window reads it in."""

    def windows(self, start: int, stop: int) -> "Tiles":
        places = self.places[self.first[start] : self.first[stop]].copy()
        numbers: dict[int, int] = {}
        places[:, 0] = [numbers.setdefault(old, len(numbers)) for old in places[:, 0].tolist()]
        return Tiles([self.objects[old] for old in numbers], self.first[start : stop + 1] - self.first[start], places)


@dataclass(frozen=True)
class Reads:
    """Byte ranges that hold some `Tiles`, in the order in which the tiles first need them."""

    ranges: list[tuple[int, str, int, int]]
    """A store's number, a key, the first byte and the length."""
    cuts: np.ndarray
    """A row for each tile: its range, and its start and end in that."""

    @property
    def nbytes(self) -> int:
        return sum(length for *_, length in self.ranges)


def merge(located: Tiles, gap: int = 0) -> Reads:
    """Join tiles into ranges, reading through up to `gap` unwanted bytes between different windows."""
    if not len(located.places):
        return Reads([], np.empty((0, 3), np.int64))
    order = np.lexsort((located.places[:, 1], located.places[:, 0]))
    objects, offsets, lengths, reach = located.places[order].T
    apart = objects * (int(reach.max()) + gap + 1)  # lays the objects end to end, too far apart to merge
    opens = np.ones(len(order), bool)
    opens[1:] = (offsets + apart)[1:] > np.maximum.accumulate(reach + apart)[:-1] + gap
    piece = (offsets - offsets[opens][opens.cumsum() - 1]) // _LONGEST_READ
    opens[1:] |= piece[1:] != piece[:-1]
    heads, number = opens.nonzero()[0], opens.cumsum() - 1
    starts, ends = offsets[heads], np.maximum.reduceat(offsets + lengths, heads)

    by_need = np.minimum.reduceat(order, heads).argsort()
    cuts = np.empty((len(order), 3), np.int64)
    inside = offsets - starts[number]
    cuts[order] = np.array([by_need.argsort()[number], inside, inside + lengths]).T
    rows = np.array([objects[heads], starts, ends - starts]).T[by_need].tolist()
    return Reads([(*located.objects[o], start, length) for o, start, length in rows], cuts)


def read_ranges(stores: Sequence[Store], ranges: Sequence[tuple[int, str, int, int]]) -> list[bytes]:
    data = [b""] * len(ranges)
    for number in {wanted[0] for wanted in ranges}:
        at = [i for i, wanted in enumerate(ranges) if wanted[0] == number]
        for i, content in zip(at, stores[number].read_ranges([ranges[i][1:] for i in at]), strict=True):
            data[i] = content
    return data


class Locator:
    """Finds the tiles of one field's arrays, which are numbered by their place in `arrays`."""

    def __init__(self, stores: Sequence[Store], arrays: Sequence[tuple[int, Part]]) -> None:
        self._stores = stores
        self._arrays = arrays
        self._facts = np.array([(p.tile, p.shard_rows, p.shard_tiles, p.band, p.margin) for _, p in arrays])
        self._indexes = BoundedCache(_INDEX_CACHE_BYTES)

    def locate(self, arrays: np.ndarray, rows: np.ndarray, windows: np.ndarray, sizes: np.ndarray) -> Tiles:
        """The tiles under windows (y0, x0, y1, x1) of images of these sizes. An empty window has none.

        Makes one request for each shard whose index is not cached.
        """
        facts = self._facts[arrays]
        tile, margin = facts[:, :1], facts[:, 4:]
        corner = np.maximum(windows[:, :2] - margin, 0) // tile
        counts = (np.minimum(windows[:, 2:] + margin, sizes) - 1) // tile - corner + 1
        count = counts[:, 0] * counts[:, 1] * (windows[:, 2:] > windows[:, :2]).all(axis=1)
        owner, number, first = expand(count)
        if first[-1] == 0:
            return Tiles([], first, np.empty((0, 4), np.int64))

        y, x = np.divmod(number, counts[owner, 1])
        _, shard_rows, side, band, _ = facts[owner].T
        row_shard, row = np.divmod(rows[owner], shard_rows)
        y_shard, y = np.divmod(y + corner[owner, 0], side)
        x_shard, x = np.divmod(x + corner[owner, 1], side)
        found = self._look_up(np.stack([arrays[owner], row_shard, y_shard, x_shard]), (row * side + y) * side + x)

        # A window reads each band of a shard as one range, other tiles in between included.
        run = np.stack([owner, found.places[:, 0], y // band])
        opens = np.append(True, (run[:, 1:] != run[:, :-1]).any(axis=0))
        ends = found.places[:, 1] + found.places[:, 2]
        found.places[:, 3] = np.maximum.reduceat(ends, np.flatnonzero(opens))[opens.cumsum() - 1]
        return replace(found, first=first)

    def _look_up(self, shards: np.ndarray, entries: np.ndarray) -> Tiles:
        extent = tuple(shards.max(axis=1) + 1)
        distinct, positions = groups(np.ravel_multi_index(tuple(shards), extent))
        wanted = []
        for array, *at in np.stack(np.unravel_index(distinct, extent), axis=1).tolist():
            store, part = self._arrays[array]
            wanted.append((store, part.shard_key(*at), 0, part.index_size))
        places = np.empty((len(entries), 4), np.int64)
        for number, (index, at) in enumerate(zip(self._read_indexes(wanted), positions, strict=True)):
            places[at, 0] = number
            places[at, 1:3] = index[entries[at]]
        lost = shard.absent(places[:, 1:3])
        if lost.any():
            store, key, *_ = wanted[places[lost.argmax(), 0]]
            where = self._stores[store].describe(key)
            raise CorruptError(f"{where} is corrupt: a tile is absent. ds.verify() names the samples; {chunks.REPAIR}")
        return Tiles([(store, key) for store, key, *_ in wanted], np.empty(0), places)

    def _read_indexes(self, wanted: list[tuple[int, str, int, int]]) -> Iterator[np.ndarray]:
        for start in range(0, len(wanted), _INDEXES_AT_ONCE):
            some = wanted[start : start + _INDEXES_AT_ONCE]
            held = {r: index for r in some if (index := self._indexes.get(f"{r[0]}:{r[1]}")) is not None}
            missing = [r for r in some if r not in held]
            for r, data in zip(missing, read_ranges(self._stores, missing), strict=True):
                chunk = data if chunks.intact(data) else chunks.read_again(self._stores[r[0]], r[1], r[2:])
                held[r] = shard.parse_index(chunk)
                self._indexes.put(f"{r[0]}:{r[1]}", held[r])
            yield from map(held.__getitem__, some)
