"""Making pixels larger: each becomes the mean of the area that it covers or, of class ids, the one at its centre."""

import functools
import operator
from typing import NamedTuple

import numpy as np
from PIL import Image

from tilestream._format import nodata
from tilestream._format.jpeg.kernel import loading
from tilestream._format.jpeg.kernel.call import MEANS_RUN
from tilestream._read.resize import cast

_VALUES_AT_ONCE = 1 << 20
_ONE = 256


def reduce(pixels: np.ndarray, factor: int, mask: bool, missing: nodata.NoData = None) -> np.ndarray:
    """By a whole factor, as for an overview."""
    if factor == 1:
        return pixels
    height, width, channels = pixels.shape
    ys, xs = np.arange(0, height, factor), np.arange(0, width, factor)
    if mask or pixels.dtype == bool:
        return pixels[np.minimum(ys + factor // 2, height - 1)][:, np.minimum(xs + factor // 2, width - 1)]
    if pixels.dtype == np.uint8 and channels in (1, 3) and missing is None:
        return np.atleast_3d(np.asarray(Image.fromarray(pixels[..., 0] if channels == 1 else pixels).reduce(factor)))
    return between(pixels, np.append(ys, height), np.append(xs, width), False, missing)


def between(pixels: np.ndarray, ys: np.ndarray, xs: np.ndarray, mask: bool, missing: nodata.NoData) -> np.ndarray:
    """With these edges, which may lie inside pixels. A result depends on its own area alone, to the last bit.

    Missing values are left out of a mean, which is missing only if all are.
    """
    if mask or pixels.dtype == bool:
        return pixels[_centres(ys, pixels.shape[0])][:, _centres(xs, pixels.shape[1])]
    down, across = _taps(ys, pixels.shape[0]), _taps(xs, pixels.shape[1])
    planes = pixels.transpose(2, 0, 1)  # NumPy is slow along a short last axis
    if pixels.dtype == np.uint8 and missing is None and pixels.shape[1] >= MEANS_RUN and (kernel := loading.kernel()):
        taps = (np.array([own.places, own.weights(np.dtype(np.uint16))]) for own in (down, across))
        return kernel.means(planes, *taps).transpose(1, 2, 0)
    out = np.empty((len(planes), len(ys) - 1, len(xs) - 1), pixels.dtype)
    step = max(_VALUES_AT_ONCE // (pixels[0].size * len(down.places)), 1)
    for start in range(0, len(ys) - 1, step):
        places, ends = down.places[:, start : start + step], down.ends[:, start : start + step]
        strip = np.ascontiguousarray(planes[:, places[0, 0] : places[-1, -1] + 1])
        out[:, start : start + step] = _means(strip, _Taps(places - places[0, 0], ends), across, missing)
    return out.transpose(1, 2, 0)


class _Taps(NamedTuple):
    """With a column for each result. Surplus rows repeat the last pixel, and add nothing."""

    places: np.ndarray
    """The pixels under it."""
    ends: np.ndarray
    """The share of its area up to the end of each."""

    def weights(self, dtype: np.dtype) -> np.ndarray:
        """They add up to 1 or, as integers, to `_ONE`."""
        weights = np.rint(self.ends * _ONE) if dtype.kind == "u" else self.ends.copy()
        weights[1:] -= weights[:-1].copy()
        return weights.astype(dtype)


def _centres(edges: np.ndarray, length: int) -> np.ndarray:
    return ((edges[:-1] + edges[1:]) // 2).astype(np.intp).clip(0, length - 1)


def _taps(edges: np.ndarray, length: int) -> _Taps:
    """An area that lies outside the pixels takes the nearest."""
    low, high = np.minimum(np.maximum(edges[:-1], 0), length - 1e-3), np.minimum(np.maximum(edges[1:], 1e-3), length)
    first, last = np.floor(low).astype(np.intp), np.ceil(high).astype(np.intp) - 1
    places = first + np.arange((last - first).max() + 1)[:, None]
    return _Taps(np.minimum(places, last), (np.minimum(places + 1, high) - low) / (high - low))


def _means(planes: np.ndarray, down: _Taps, across: _Taps, missing: nodata.NoData) -> np.ndarray:
    if planes.dtype == np.uint8 and missing is None:  # in fixed point, as the kernel does it
        sums = _weighted(planes, down, across, np.dtype(np.uint16), np.dtype(np.uint32))
        sums += _ONE**2 // 2
        sums //= _ONE**2
        return sums.astype(np.uint8)
    working = np.dtype(np.float32 if planes.itemsize <= 2 else np.result_type(planes.dtype, np.float64))
    weighted = functools.partial(_weighted, down=down, across=across, first=working, second=working)
    if missing is None or not (gaps := nodata.missing(planes, missing)).any():
        means = cast(weighted(planes), planes.dtype)
        return means if missing is None else nodata.marked(means, np.asarray(False), missing)
    sums, shares = weighted(np.where(gaps, 0, planes)), weighted(~gaps)
    np.divide(sums, shares, out=sums, where=(shares > 0) & (weighted(gaps) > 0))
    return nodata.marked(cast(sums, planes.dtype), shares == 0, missing)


def _weighted(planes: np.ndarray, down: _Taps, across: _Taps, first: np.dtype, second: np.dtype) -> np.ndarray:
    """Down in the `first` dtype, and across in the `second`."""
    with np.errstate(invalid="ignore", over="ignore"):  # rasters hold infinities
        turned = np.ascontiguousarray(_along_rows(planes, down, first).swapaxes(1, 2))
        return _along_rows(turned, across, second).swapaxes(1, 2)


def _along_rows(planes: np.ndarray, taps: _Taps, dtype: np.dtype) -> np.ndarray:
    def term(places: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rows = planes.take(places, axis=1).astype(dtype, copy=False)
        rows *= weights[:, None]
        return rows

    terms = map(term, taps.places, taps.weights(dtype))
    return functools.reduce(operator.iadd, terms)
