"""Blending windows into an image, of which only the rows that windows may still reach are held."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

_SIGMA = 1 / 8  # of a window's side, as in nnU-Net and MONAI
_VALUES_AT_ONCE = 1 << 22


@lru_cache(8)
def _bell(length: int) -> np.ndarray:
    return np.exp(-0.5 * (((np.arange(length) + 0.5) / length - 0.5) / _SIGMA) ** 2).astype(np.float32)


class Band:
    """Some rows of an image, from `top` on. Pixels that no window covers are zero."""

    def __init__(self, channels: int, rows: int, width: int) -> None:
        self.top = 0
        self._planes = np.zeros((channels + 1, rows, width), np.float32)
        """The weighted mean so far, and at last the sum of the weights."""

    def add(self, output: np.ndarray, top: int, left: int) -> None:
        """A running mean, so that windows which agree give exactly their value."""
        _, height, width = output.shape
        planes = self._planes[:, top - self.top : top - self.top + height, left : left + width]
        weights = np.outer(_bell(height), _bell(width))
        planes[-1] += weights
        step = output - planes[:-1]
        step *= weights / planes[-1]
        planes[:-1] += step

    def finish(self, bottom: int, argmax: bool) -> Iterator[np.ndarray]:
        """The rows above `bottom`, in strips: (rows, width, channels), or (rows, width) ids."""
        channels, rows, width = self._planes[:-1].shape
        step = max(_VALUES_AT_ONCE // (channels * width), 1)
        while (count := min(bottom - self.top, rows)) > 0:
            for start in range(0, count, step):
                strip = self._planes[:-1, start : min(start + step, count)]
                yield _argmax(strip) if argmax else strip.transpose(1, 2, 0).copy()
            for plane in self._planes:
                plane[: rows - count] = plane[count:]
                plane[rows - count :] = 0
            self.top += count


def id_dtype(channels: int) -> np.dtype:
    return np.min_scalar_type(channels - 1)


def _argmax(planes: np.ndarray) -> np.ndarray:
    """Plane by plane, since NumPy's own is slow along a short first axis."""
    ids, best = np.zeros(planes.shape[1:], id_dtype(len(planes))), planes[0].copy()
    for number, plane in enumerate(planes[1:], 1):
        np.maximum(ids, (plane > best) * ids.dtype.type(number), out=ids)
        np.maximum(best, plane, out=best)
    if np.isnan(best).any():
        raise ValueError("the outputs hold NaN, so they have no greatest class")
    return ids
