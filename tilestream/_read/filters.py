"""Resizing 8-bit pixels in fixed point: across, then down. Of a whole image, that gives torch's bits."""

import functools
import operator

import numpy as np

from tilestream._codecs.base import Out, stored_views
from tilestream._kernels.loading import kernels
from tilestream._kernels.views import views
from tilestream._read.kernel.records import CUBIC, LINEAR, MOST_BITS, RESIZE, UNSTRETCHED
from tilestream._schema import orientation

UNFILTERED = "bilinear without antialiasing"
FILTERS = {"bilinear": LINEAR, "bicubic": CUBIC, UNFILTERED: UNSTRETCHED}


def filter_into(
    out: Out, pixels: Out, rows: np.ndarray | None, boxes: np.ndarray, turns: np.ndarray, method: str
) -> None:
    """For each of some rows, or of all, resize a box of stored pixels to fill an upright output."""
    if kernel := kernels["resize"]:
        records = np.empty(len(boxes), RESIZE)
        records["source"], records["out"] = views(pixels, rows), stored_views(out, turns, rows)
        records["box"], records["filter"] = boxes, FILTERS[method]
        if not kernel["resize"](records.ctypes.data, len(boxes)):
            raise MemoryError("no memory is left for a resize")
        return
    chosen = range(len(boxes)) if rows is None else rows.tolist()
    for row, (y0, x0, y1, x1), turn in zip(chosen, boxes.tolist(), turns.tolist(), strict=True):
        target = orientation.stored(out[row], turn)
        across = _filtered(pixels[row].transpose(1, 2, 0), x0, x1, target.shape[1], FILTERS[method])
        target[...] = _filtered(across.transpose(2, 1, 0), y0, y1, target.shape[0], FILTERS[method]).swapaxes(1, 2)


def _filtered(pixels: np.ndarray, start: float, stop: float, count: int, kind: int) -> np.ndarray:
    """Along the first axis."""
    places, weights, bits = _taps(len(pixels), start, stop, count, kind)
    pixels = np.ascontiguousarray(pixels)
    terms = (pixels[own] * weight[:, None, None] for own, weight in zip(places, weights, strict=True))
    total = functools.reduce(operator.iadd, terms)
    total += 1 << bits - 1
    total >>= bits
    return total.clip(0, 255, out=total).astype(np.uint8)


def _taps(length: int, start: float, stop: float, count: int, kind: int) -> tuple[np.ndarray, np.ndarray, int]:
    """With a column for each result: its pixels, and their weights with as many bits as fit in 16."""
    step = (stop - start) / count
    stretch = 1.0 if kind == UNSTRETCHED else max(step, 1.0)
    centres, support = start + step * (np.arange(count) + 0.5), stretch * (2 if kind == CUBIC else 1)
    low = (centres - support + 0.5).astype(int).clip(0, length - 1)
    high = (centres + support + 0.5).astype(int).clip(low + 1, length)
    places = low + np.arange((high - low).max())[:, None]
    x = np.abs((places - centres + 0.5) * (1 / stretch))
    if kind == CUBIC:  # Keys's, with a = -0.5
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((-0.5 * x + 2.5) * x - 4) * x + 2) * (x < 2))
    else:
        weights = np.maximum(1 - x, 0)
    totals = (weights * (places < high)).cumsum(axis=0)[-1]
    weights = np.divide(weights, totals, out=np.ones_like(weights), where=totals != 0) * (places < high)
    largest = weights.max()
    bits = next((n for n in range(1, MOST_BITS) if int(0.5 + largest * (2 << n)) >= 1 << 15), MOST_BITS)
    return np.minimum(places, length - 1), (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32), bits
