"""Resizing with torch, whose vector code for 8-bit pictures is five times as fast as Pillow's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tilestream._read.resize import UNFILTERED, resample

_MODES = {"bilinear": "bilinear", "bicubic": "bicubic", UNFILTERED: "bilinear"}
_LEADS = np.arange(16)
_LARGEST_SHIFT = 0.1  # pixels


def resample_quickly(pixels: np.ndarray, box: Sequence[float], size: Sequence[int], method: str) -> np.ndarray:
    """As `resample`, up to rounding. torch takes only whole pixels."""
    if pixels.dtype != np.uint8 or method not in _MODES or list(box) != [0, 0, *pixels.shape[:2]]:
        return resample(pixels, box, size, method)
    return _interpolate(pixels, method, size=tuple(size))


def resample_nearly(pixels: np.ndarray, box: Sequence[float], size: Sequence[int], method: str) -> np.ndarray:
    """As `resample`, but shifted by up to a tenth of a pixel, which is far less than an overview's own error.

    torch's steps may have any length, but start at a whole pixel. So they start early, where a whole number of them
    leads to the box's corner, and the first results are dropped.
    """
    rows, columns = _steps(box[0], box[2], size[0]), _steps(box[1], box[3], size[1])
    whole = list(box) == [0, 0, *pixels.shape[:2]]
    if pixels.dtype != np.uint8 or method not in _MODES or whole or rows is None or columns is None:
        return resample_quickly(pixels, box, size, method)
    source = _extended(pixels, rows.first, columns.first)
    result = _interpolate(source, method, scale_factor=(1 / rows.length, 1 / columns.length))
    return result[rows.lead : rows.lead + size[0], columns.lead : columns.lead + size[1]]


class _Steps(NamedTuple):
    first: int
    """The pixel at which they start, which may lie before the array."""
    lead: int
    """How many of them come before the box."""
    length: float


def _steps(start: float, stop: float, count: int) -> _Steps | None:
    starts = start - _LEADS * ((stop - start) / count)
    shifts = np.abs(starts - starts.round())
    lead = int(shifts.round(2).argmin())
    first = round(starts[lead])
    length = (stop - first) / (lead + count)
    # torch skips an axis whose size would stay the same, which only a reduction rules out.
    return _Steps(first, lead, length) if shifts[lead] <= _LARGEST_SHIFT and length > 1 else None


def _extended(pixels: np.ndarray, top: int, left: int) -> np.ndarray:
    """From a corner on, with edges repeated up to it, and once at the far sides since torch rounds its size down."""
    inside, top, left = pixels[max(top, 0) :, max(left, 0) :], max(-top, 0), max(-left, 0)
    out = np.empty((top + inside.shape[0] + 1, left + inside.shape[1] + 1, inside.shape[2]), inside.dtype)
    out[top:-1, left:-1] = inside
    out[top:-1, :left], out[top:-1, -1] = inside[:, :1], inside[:, -1]
    out[:top], out[-1] = out[top], out[-2]
    return out


def _interpolate(pixels: np.ndarray, method: str, **extent: Any) -> np.ndarray:
    image = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, mode=_MODES[method], antialias=method != UNFILTERED, **extent)
    return resized[0].permute(1, 2, 0).numpy()
