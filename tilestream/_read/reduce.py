"""Making pixels larger: each becomes the mean of the area that it covers or, of class ids, the one at its centre."""

import numpy as np
from PIL import Image

from tilestream._format import nodata
from tilestream._read.resize import cast

_VALUES_AT_ONCE = 1 << 20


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
    working = np.dtype(np.float32 if pixels.itemsize <= 2 else np.result_type(pixels.dtype, np.float64))
    (rows, down), across = _taps(ys, pixels.shape[0], working), _taps(xs, pixels.shape[1], working)
    out = np.empty((len(ys) - 1, len(xs) - 1, pixels.shape[2]), pixels.dtype)
    step = max(_VALUES_AT_ONCE // (pixels[0].size * len(rows)), 1)
    for start in range(0, len(out), step):
        some = slice(start, start + step)
        first, last = rows[0, start], rows[-1, some][-1]
        strip, own = pixels[first : last + 1], (rows[:, some] - first, down[:, some])
        if missing is None:
            out[some] = _rounded(_weighted(strip, own, across), pixels.dtype)
            continue
        gaps = nodata.missing(strip, missing)
        means, shares = _weighted(np.where(gaps, 0, strip), own, across), None
        if gaps.any():
            shares = _weighted(~gaps, own, across)
            np.divide(means, shares, out=means, where=(shares > 0) & (_weighted(gaps, own, across) > 0))
        out[some] = nodata.marked(_rounded(means, pixels.dtype), np.asarray(shares == 0), missing)
    return out


Taps = tuple[np.ndarray, np.ndarray]
"""With a column for each result: the pixels under it, and their weights."""


def _centres(edges: np.ndarray, length: int) -> np.ndarray:
    return ((edges[:-1] + edges[1:]) // 2).astype(np.intp).clip(0, length - 1)


def _taps(edges: np.ndarray, length: int, dtype: np.dtype) -> Taps:
    """An area that lies outside the pixels takes the nearest. Surplus taps repeat the last, with no weight."""
    low, high = edges[:-1].clip(0, length - 1e-3), edges[1:].clip(1e-3, length)
    first, last = np.floor(low).astype(np.intp), np.ceil(high).astype(np.intp) - 1
    places = first + np.arange((last - first).max() + 1)[:, None]
    weights = (np.minimum(places + 1, high) - np.maximum(places, low)).clip(0) / (high - low)
    return np.minimum(places, last), weights.astype(np.finfo(dtype).dtype)


def _weighted(pixels: np.ndarray, down: Taps, across: Taps) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # rasters hold infinities
        return _along_rows(_turned(_along_rows(pixels, *down)), *across).swapaxes(0, 1)


def _along_rows(pixels: np.ndarray, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total = pixels[places[0]] * weights[0, :, None, None]
    for own, weight in zip(places[1:], weights[1:], strict=True):
        total += pixels[own] * weight[:, None, None]
    return total


def _turned(pixels: np.ndarray) -> np.ndarray:
    """Columns as rows. NumPy moves whole pixels far faster than their channels."""
    whole = np.ascontiguousarray(pixels).view(f"V{pixels[0, 0].nbytes}")
    return np.ascontiguousarray(whole.swapaxes(0, 1)).view(pixels.dtype)


def _rounded(means: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Halves go up, as in Pillow."""
    return (
        (means + means.dtype.type(0.5)).astype(dtype)
        if dtype.kind == "u" and dtype.itemsize <= 2
        else cast(means, dtype)
    )
