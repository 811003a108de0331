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


class Votes:
    """As `Band`, for integers: each value is the one whose windows have the most weight there."""

    def __init__(self, channels: int, rows: int, width: int, dtype: np.dtype) -> None:
        self.top = 0
        self._values = [np.zeros((channels, rows, width), dtype)]
        self._weights = [np.zeros((channels, rows, width), np.float32)]
        """Each pixel's first candidate, its second, and so on. One with no weight is free."""

    def add(self, output: np.ndarray, top: int, left: int) -> None:
        _, height, width = output.shape
        window = np.s_[:, top - self.top : top - self.top + height, left : left + width]
        uncounted, bell, number = np.ones(output.shape, bool), np.outer(_bell(height), _bell(width)), 0
        while uncounted.any():
            if number == len(self._values):
                self._values.append(np.zeros_like(self._values[0]))
                self._weights.append(np.zeros_like(self._weights[0]))
            values, weights = self._values[number][window], self._weights[number][window]
            here = uncounted & ((values == output) | (weights == 0))
            np.copyto(values, output, where=here)
            weights += bell * here
            uncounted &= ~here
            number += 1

    def finish(self, bottom: int, as_ids: bool) -> Iterator[np.ndarray]:
        """The rows above `bottom`: (rows, width, channels), or (rows, width) of the only channel."""
        rows = self._values[0].shape[1]
        while (count := min(bottom - self.top, rows)) > 0:
            winners, most = self._values[0][:, :count].copy(), self._weights[0][:, :count]
            for values, weights in zip(self._values[1:], self._weights[1:], strict=True):
                np.copyto(winners, values[:, :count], where=weights[:, :count] > most)
                most = np.maximum(most, weights[:, :count])
            yield winners[0] if as_ids else winners.transpose(1, 2, 0).astype(np.float32)
            for planes in (*self._values, *self._weights):
                planes[:, : rows - count] = planes[:, count:]
                planes[:, rows - count :] = 0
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
