"""NumPy's indexing rules on an image that is not in memory."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

_BLOCK = 2048
_GAP = 128  # a longer step can pass over a whole tile
_WINDOWS_AT_ONCE = 16


class Slice(np.ndarray):
    """An array that also has Deep Lake's `numpy`. What is computed from it is a plain array."""

    def numpy(self) -> np.ndarray:
        return self.view(np.ndarray)

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray) if array is not self else self

    def __repr__(self) -> str:
        return repr(self.numpy())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.numpy().__reduce_ex__(protocol)


def as_slice(result: Any) -> Any:
    return result.view(Slice) if isinstance(result, np.ndarray) else result


def index_image(key: tuple[Any, ...], shape: tuple[int, ...], read: Callable[[np.ndarray], list[np.ndarray]]) -> Any:
    """`image[key]`, reading only the rows and columns that the key names.

    `read` takes rows of (y0, x0, y1, x1), and returns those windows with all the axes of `shape`.
    """
    items = [item if item is None or item is Ellipsis or isinstance(item, slice) else _array(item) for item in key]
    phantom = np.broadcast_to(np.empty((), []), shape)[tuple(items)]  # NumPy's own errors, with no memory behind them
    wanted: list[range | np.ndarray] = [range(shape[0]), range(shape[1])]
    axis = 0
    for place, item in enumerate(items):
        width = len(shape) - sum(map(_axes, items)) if item is Ellipsis else _axes(item)
        if axis < 2 and width == 1 and isinstance(item, slice | np.ndarray):
            wanted[axis], items[place] = _narrow(item, shape[axis])
        axis += width
    if np.size(phantom) == 0:
        return np.empty(phantom.shape, read(np.zeros((1, 4), np.int64))[0].dtype)
    result = _gather(wanted[0], wanted[1], read)[tuple(items)]
    return np.ascontiguousarray(result) if np.ndim(result) else result


def _array(item: Any) -> np.ndarray:
    array = np.asarray(item)
    return array.astype(np.intp) if isinstance(item, list | tuple) and not array.size else array


def _axes(item: Any) -> int:
    """How many axes an item of a key indexes."""
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _narrow(item: slice | np.ndarray, size: int) -> tuple[range | np.ndarray, Any]:
    """The coordinates that an item names, rising, and the item that picks the same from just those."""
    if isinstance(item, slice):
        chosen = range(*item.indices(size))
        return (chosen, slice(None)) if chosen.step > 0 else (chosen[::-1], slice(None, None, -1))
    coordinates = np.flatnonzero(item) if item.dtype == bool else item.astype(np.int64) % size
    distinct, inverse = np.unique(coordinates, return_inverse=True)
    return distinct, inverse.reshape(coordinates.shape)


def _gather(
    rows: range | np.ndarray, columns: range | np.ndarray, read: Callable[[np.ndarray], list[np.ndarray]]
) -> np.ndarray:
    """The pixels where some rows and columns cross. Scattered ones are read block by block, to bound memory."""
    if len(rows) == rows[-1] - rows[0] + 1 and len(columns) == columns[-1] - columns[0] + 1:
        return read(np.array([[rows[0], columns[0], rows[-1] + 1, columns[-1] + 1]]))[0]
    ys, xs = np.asarray(rows), np.asarray(columns)
    blocks = list(itertools.product(_stretches(ys), _stretches(xs)))
    result = None
    for start in range(0, len(blocks), _WINDOWS_AT_ONCE):
        some = blocks[start : start + _WINDOWS_AT_ONCE]
        windows = np.array([(ys[a][0], xs[b][0], ys[a][-1] + 1, xs[b][-1] + 1) for a, b in some])
        for (a, b), pixels in zip(some, read(windows), strict=True):
            if result is None:
                result = np.empty((len(ys), len(xs), *pixels.shape[2:]), pixels.dtype)
            result[a, b] = pixels[np.ix_(ys[a] - ys[a][0], xs[b] - xs[b][0])]
    assert result is not None
    return result


def _stretches(coordinates: np.ndarray) -> list[slice]:
    """Runs of coordinates that lie in one block and close together."""
    breaks = (np.diff(coordinates) > _GAP) | (np.diff(coordinates // _BLOCK) > 0)
    return list(itertools.starmap(slice, itertools.pairwise([0, *(np.flatnonzero(breaks) + 1), len(coordinates)])))
