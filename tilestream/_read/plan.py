"""From windows to a plan: the level that each is read from, and the tiles under it. It reads only shard indexes.

Everything is computed for many windows at once, so that a small image costs no Python of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilestream._arrays import expand, gather, sorted_groups
from tilestream._format import chunks, shard
from tilestream._format.part import FINEST_REDUCTION, Part
from tilestream._read.downsampling import choose_levels
from tilestream._read.field import Shard, TiledField
from tilestream._read.reduce import SHARP_REACH
from tilestream._schema import orientation
from tilestream._storage import read_from
from tilestream._storage.scope import current_scope
from tilestream.errors import CorruptError

_OVERSAMPLING = 1.1
"""A resized box is read with at least this many pixels for each that it yields."""
_MASK_OVERSAMPLING = 2  # masks are not filtered
_SMALLEST_DRAWN_IN = 24  # a box loses about one delivered pixel, which must not change the distribution of its size
_FILTER_REACH = 3  # delivered pixels, for Lanczos
_MOST_SHRINK = 8  # what libjpeg can do while it decodes
_INDEXES_AT_ONCE = 256

WINDOW = np.dtype([
    ("sample", np.int64),
    ("level", np.int64),
    ("row", np.int64),  # in the level
    ("orientation", np.int64),  # all boxes and sizes here are in the stored frame
    ("image_size", np.int64, 2),  # in the level
    ("box", np.int64, 4),  # the level's pixels that the window needs
    ("shrink", np.int64),  # they are decoded this many times smaller
    ("step", float),  # if not 0, they are then downsampled to means of this side
    ("origin", float, 2),  # where the level's first such mean would start
    ("sharp", np.int64),  # 1 if the means cut through an overview's pixels
    ("means", np.int64, 4),  # those that the window needs
    ("inner", float, 4),  # the window in the decoded pixels, or in their means
    ("out_size", np.int64, 2),  # what it is resized to, or zeros
    ("cached", np.int64),  # 1 if its pixels come from the pixel cache
    ("decoded", np.int64, 4),  # what the tiles are for: `box`, the whole image for the cache, or nothing
    ("tile_count", np.int64),
])  # fmt: skip
TILE = np.dtype([(name, np.int64) for name in ("shard", "start", "end", "reach")])
"""Its place in `ReadPlan.shards`, its bytes, and the end of the range in which its window would read it alone."""


class Windows(NamedTuple):
    """What a reader asks for."""

    samples: np.ndarray
    layout: np.ndarray
    boxes: np.ndarray
    """In the upright images as they are shown, which may be downsampled. Their corners may lie between pixels."""
    sizes: np.ndarray | None = None
    """What each box is resized to, if that is not its own size."""
    bounds: np.ndarray | None = None
    """Boxes within which a resize's filter may reach past its own box."""
    finest: bool = False
    """Whether resizes read the finest overview, as those without antialiasing must."""


@dataclass(frozen=True)
class ReadPlan:
    windows: np.ndarray
    """`WINDOW` records."""
    tiles: np.ndarray
    """`TILE` records: each window's in turn, row by row."""
    first_tile: np.ndarray
    """Where each window's tiles start, and at last where they all end."""
    shards: list[Shard]

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, rows: slice) -> "ReadPlan":
        first = self.first_tile[rows.start : rows.stop + 1]
        return ReadPlan(self.windows[rows], self.tiles[self.tiles_of(rows)], first - first[0], self.shards)

    def tiles_of(self, rows: slice) -> slice:
        return slice(self.first_tile[rows.start], self.first_tile[rows.stop])


def plan(field: TiledField, wanted: Windows) -> ReadPlan:
    layout, turn, shown = wanted.layout, wanted.layout["orientation"], wanted.layout["shown"]
    boxes = orientation.to_stored(wanted.boxes, shown, turn)
    windows = np.zeros(len(boxes), WINDOW)
    windows["sample"], windows["row"], windows["orientation"] = wanted.samples, layout["row"], turn
    extents = boxes[:, 2:] - boxes[:, :2]
    sizes = extents if wanted.sizes is None else orientation.turned(wanted.sizes, turn)
    scale = _coarsest_scale(extents, sizes, _MASK_OVERSAMPLING if field.mask else _OVERSAMPLING)
    unit = _choose_levels(field, layout, np.minimum(scale, FINEST_REDUCTION) if wanted.finest else scale, windows)

    scaled, visible = boxes / unit, sizes.all(axis=1, keepdims=True)
    resized = ((sizes != extents).any(axis=1) | (boxes % 1 != 0).any(axis=1))[:, None]
    reached = scaled
    if wanted.bounds is not None and not field.mask:
        reach = _FILTER_REACH * np.maximum(extents / np.maximum(sizes, 1), 1) * resized
        bounds = orientation.to_stored(wanted.bounds, shown, turn)
        reached = (boxes + np.hstack([-reach, reach])).clip(np.tile(bounds[:, :2], 2), np.tile(bounds[:, 2:], 2))
        reached = reached / unit
    low, high = np.floor(reached[:, :2]), np.ceil(reached[:, 2:])
    windows["inner"], windows["out_size"] = scaled - np.hstack([low, low]), sizes * (resized & visible)
    windows["box"] = windows["decoded"] = _level_boxes(windows, low, high) * visible
    if field.cache is not None:
        # Overviews and shrunken decodes give other pixels than a resize of the cached image would.
        full_size = field.facts["reduction"][windows["level"]] * windows["shrink"] == 1
        _use_cache(windows, full_size & sizes.all(axis=1), field.cache.held[wanted.samples])
    return locate(field, windows)


def _choose_levels(field: TiledField, layout: np.ndarray, scale: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Fill in how windows that can be reduced by `scale` are read. Returns the shown pixels to one that is read."""
    first = field.first_level[layout["part"]]
    level = first + (field.reductions[layout["part"]] <= scale).sum(axis=1) - 1
    reduction = field.facts["reduction"][level, None]
    shrink = np.minimum(scale // reduction, np.where(field.facts["shrinks"][level, None], _MOST_SHRINK, 1))
    unit = reduction * shrink
    if len(rows := np.flatnonzero(layout["factor"] != 1)):
        chosen = choose_levels(field, layout[rows], scale[rows])
        level[rows], shrink[rows], unit[rows] = first[rows] + chosen.rung, 1, chosen.unit
        windows["step"][rows], windows["origin"][rows] = chosen.step[:, 0], chosen.origin
        cutting = ((chosen.step % 1 != 0) | (chosen.origin % 1 != 0)).any(axis=1)
        windows["sharp"][rows] = cutting & (chosen.rung > 0) & (not field.mask)
    windows["level"], windows["shrink"] = level, shrink[:, 0]
    windows["image_size"] = -(-layout["size"] // field.facts["reduction"][level, None])
    return unit


def _level_boxes(windows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The level's pixels under boxes of those that are read."""
    size, shrink, step = windows["image_size"], windows["shrink"][:, None], windows["step"][:, None]
    boxes = np.hstack([low * shrink, np.minimum(high * shrink, size)])
    if not step.any():
        return boxes
    windows["means"], origin = np.hstack([low, high]), windows["origin"]
    windows["step"][((step == 1) & (origin == 0) & (high <= size)).all(axis=1)] = 0  # the level is the image
    reach = SHARP_REACH * windows["sharp"][:, None]
    near = (np.floor(origin + low * step) - reach).clip(0, size - 1)
    far = (np.ceil(origin + high * step) + reach).clip(1, size)
    return np.where(step > 0, np.hstack([near, far]), boxes)


def _use_cache(windows: np.ndarray, cached: np.ndarray, held: np.ndarray) -> None:
    """The first window of an image that the cache lacks brings the whole of it. The others need no tiles."""
    lacking = np.flatnonzero(cached & ~held)
    first = lacking[np.unique(windows["sample"][lacking], return_index=True)[1]]
    windows["cached"], windows["decoded"][cached] = cached, 0
    windows["decoded"][first, 2:] = windows["image_size"][first]
    current_scope().add(cache_hits=int(cached.sum()) - len(first))


def whole_images(field: TiledField, layout: np.ndarray, overviews: bool) -> ReadPlan:
    """Every tile of some images."""
    image, rung, _ = expand(field.level_counts[layout["part"]] if overviews else np.ones(len(layout), np.int64))
    windows = np.zeros(len(image), WINDOW)
    windows["level"], windows["row"] = field.first_level[layout["part"][image]] + rung, layout["row"][image]
    sizes = -(-layout["size"][image] // field.facts["reduction"][windows["level"], None])
    windows["image_size"] = windows["decoded"][:, 2:] = sizes
    return locate(field, windows)


def _coarsest_scale(extents: np.ndarray, sizes: np.ndarray, oversampling: float) -> np.ndarray:
    """A column of the greatest power of two by which each box can be reduced before it is resized."""
    spare = (extents / np.maximum(sizes, 1)).min(axis=1, keepdims=True) / oversampling
    return 1 << np.log2(np.maximum(spare, 1)).astype(np.int64)


def on_reduced_pixels(boxes: np.ndarray, sizes: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Upright boxes, drawn in to whole pixels of the resolution that they will be read at to be resized to `sizes`."""
    step = _coarsest_scale(boxes[:, 2:] - boxes[:, :2], sizes, _OVERSAMPLING)
    step = np.where(sizes.min(axis=1, keepdims=True) < _SMALLEST_DRAWN_IN, 1, step)
    origin = orientation.stored_origin(layout["shown"], layout["orientation"])
    low, high = boxes[:, :2] + (origin - boxes[:, :2]) % step, boxes[:, 2:] - (boxes[:, 2:] - origin) % step
    return np.where((high > low).all(axis=1, keepdims=True), np.hstack([low, high]), boxes)


def locate(field: TiledField, windows: np.ndarray, margins: bool = True) -> ReadPlan:
    """Find the tiles under each window's `decoded` box. It makes one request for each index that is not cached."""
    facts, near, far = field.facts[windows["level"]], windows["decoded"][:, :2], windows["decoded"][:, 2:]
    tile, margin = facts["tile"][:, None], facts["margin"][:, None] * margins
    corner = np.maximum(near - margin, 0) // tile
    grid = ((np.minimum(far + margin, windows["image_size"]) - 1) // tile - corner + 1) * (far > near)
    windows["tile_count"] = grid[:, 0] * grid[:, 1]
    owner, number, first_tile = expand(windows["tile_count"])
    found = ReadPlan(windows, np.empty(len(owner), TILE), first_tile, [])
    if not len(owner):
        return found

    side = facts["shard_tiles"][owner]
    y, x = np.divmod(number, grid[owner, 1])
    row_shard, row = np.divmod(windows["row"][owner], facts["shard_rows"][owner])
    y_shard, y = np.divmod(y + corner[owner, 0], side)
    x_shard, x = np.divmod(x + corner[owner, 1], side)
    cells = np.array([windows["level"][owner], row_shard, y_shard, x_shard])
    shards = _look_up(field, cells, (row * side + y) * side + x, found.tiles)

    # A window reads each band of a shard as one range, other tiles in between included.
    run = np.array([owner, found.tiles["shard"], y // facts["band"][owner]])
    opens = np.append(True, (run[:, 1:] != run[:, :-1]).any(axis=0))
    found.tiles["reach"] = np.maximum.reduceat(found.tiles["end"], np.flatnonzero(opens))[opens.cumsum() - 1]
    return replace(found, shards=shards)


def _look_up(field: TiledField, cells: np.ndarray, entries: np.ndarray, tiles: np.ndarray) -> list[Shard]:
    """Fill in `tiles` from the indexes of their shards. `cells` has a column for each: level, and the shard's place."""
    extent = tuple(cells.max(axis=1) + 1)
    order, distinct, bounds = sorted_groups(np.ravel_multi_index(tuple(cells), extent))
    places = np.array(np.unravel_index(distinct, extent)).T.tolist()
    levels = [field.levels[place[0]] for place in places]
    shards = [Shard(store, part.shard_key(*place[1:])) for (store, part), place in zip(levels, places, strict=True)]
    indexes = _indexes(field, shards, [part for _, part in levels])
    spans, numbers = np.empty((len(tiles), 2), np.int64), tiles["shard"]
    gather(spans, indexes, entries, order, bounds)
    numbers[order] = np.arange(len(shards)).repeat(np.diff(bounds))
    if (lost := shard.absent(spans)).any():
        where = field.describe(shards[numbers[lost.argmax()]])
        raise CorruptError(f"{where} is corrupt: a tile is absent. ds.verify() names the samples; {chunks.REPAIR}")
    tiles["start"], tiles["end"] = spans[:, 0], spans[:, 0] + spans[:, 1]
    return shards


def _indexes(field: TiledField, shards: list[Shard], parts: list[Part]) -> Iterator[np.ndarray]:
    for start in range(0, len(shards), _INDEXES_AT_ONCE):
        held = field.indexes.get_all(some := shards[start : start + _INDEXES_AT_ONCE])
        missing = [at for at, index in enumerate(held) if index is None]
        ranges = [(*some[at], 0, parts[start + at].index_size) for at in missing]
        for at, (store, key, *_), data in zip(missing, ranges, read_from(field.stores, ranges), strict=True):
            chunk = data if chunks.intact(data) else chunks.read_again(field.stores[store], key, (0, len(data)))
            held[at] = shard.parse_index(chunk)
            field.indexes.put(some[at], held[at])
        yield from held
