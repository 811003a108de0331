"""Where the classes of a mask are: how many pixels each has, and one of them in each cell of a coarse grid."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilestream._arrays import heads
from tilestream._common import ceil_div

_BLOCK = 1024  # pixels a side at a time
_MOST_POSITIONS = 1 << 16
_MOST_GATHERED = 1 << 22


class ClassIndex(NamedTuple):
    counts: np.ndarray
    """int64 rows of (id, pixels, positions), by rising id."""
    positions: np.ndarray
    """uint32 rows of (y, x, the id's pixels in that cell), in the order of `counts`, and in the stored orientation."""


UNLISTED = ClassIndex(np.empty((0, 3), np.int64), np.empty((0, 3), np.uint32))
"""For a mask with too many ids, or too few pixels to need an index."""


@lru_cache(1024)
def cell_side(height: int, width: int) -> int:
    """Smaller than usual crops, for all but gigapixel masks, so that those can show every pixel of a class."""
    side = 32
    while ceil_div(height, side) * ceil_div(width, side) > (256 if side < 128 else 16_384):
        side *= 2
    return side


def index_classes(read: Callable[[int, int, int, int], np.ndarray], height: int, width: int) -> ClassIndex:
    """`read` takes (y0, x0, y1, x1), and is asked for each pixel once, in rows of blocks."""
    side = cell_side(height, width)
    step = max(_BLOCK, side)
    found, gathered = [], 0
    for y in range(0, height, step):
        for x in range(0, width, step):
            found.append(_index_block(read(y, x, min(y + step, height), min(x + step, width))[..., 0], y, x, side))
            if (gathered := gathered + len(found[-1])) > _MOST_GATHERED:
                return UNLISTED
    cells = np.concatenate(found)
    cells = cells[cells[:, 0].argsort(kind="stable")]
    firsts = heads(cells[:, 0])
    if len(firsts) > _MOST_POSITIONS:
        return UNLISTED
    ids, pixels, sizes = cells[firsts, 0], np.add.reduceat(cells[:, 3], firsts), np.diff(firsts, append=len(cells))
    if len(cells) > _MOST_POSITIONS:  # each id keeps an even spread of its cells
        stride = -(-sizes // (_MOST_POSITIONS // len(firsts)))
        cells = cells[(np.arange(len(cells)) - firsts.repeat(sizes)) % stride.repeat(sizes) == 0]
        sizes = -(-sizes // stride)
    return ClassIndex(np.column_stack([ids, pixels, sizes]), cells[:, 1:].astype(np.uint32))


def _index_block(ids: np.ndarray, top: int, left: int, side: int) -> np.ndarray:
    """Rows of (id, y, x, pixels) for each id in each cell. It works on runs of equal ids, of which a mask has few."""
    width = ids.shape[1]
    opens = np.empty(ids.shape, bool)
    np.not_equal(ids[:, 1:], ids[:, :-1], out=opens[:, 1:])
    opens[:, ::side] = True
    starts = np.flatnonzero(opens)
    y, x = np.divmod(starts, width)
    lengths, own = np.diff(starts, append=ids.size), ids[y, x]
    cell = (y // side * ceil_div(width, side) + x // side).astype(np.uint16)
    order = np.lexsort((own, cell))
    firsts, ends = heads(own[order], cell[order]), lengths[order].cumsum()
    pixels = np.add.reduceat(lengths[order], firsts)
    # The share of a cell's pixels that come before the chosen one is scattered, as multiples of irrationals are.
    first = order[firsts]
    share = ((y[first] + top + 1) * 0.7548776662466927 + (x[first] + left + 1) * 0.5698402909980532) % 1
    rank = ends[firsts] - lengths[first] + (share * pixels).astype(np.int64)
    place = ends.searchsorted(rank, "right")
    run = order[place]
    chosen_x = x[run] + lengths[run] - (ends[place] - rank)
    return np.column_stack([own[run].astype(np.int64), y[run] + top, chosen_x + left, pixels])
