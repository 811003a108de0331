"""The records that these kernels take, and the calls."""

import numpy as np

from tilestream._kernels.linking import Kernel
from tilestream._kernels.views import VIEW

LINEAR, CUBIC, UNSTRETCHED = range(3)
"""Filters. The last is linear too, but does not widen for a reduction."""
MOST_BITS = 22
"""Of a weight, so that a sum fits in 32."""
RESIZE = np.dtype([("source", VIEW), ("out", VIEW), ("box", float, 4), ("filter", np.int64)])

MEANS = np.dtype([(name, np.int64, 4) for name in ("planes", "out", "down", "across")])
"""The address and the shape of each array."""
MEANS_RUN = 32
"""The pixels that it sums at once, and so the least width that it takes."""


def compiled_means(kernel: Kernel, planes: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Of uint8 (channels, height, width). Taps are (2, taps, results): places, and weights that add up to 256."""
    arrays = [np.ascontiguousarray(planes)]
    for taps in (down, across):  # it makes results eight at a time
        arrays.append(np.zeros((*taps.shape[:2], taps.shape[2] + -taps.shape[2] % 8), np.int64))
        arrays[-1][..., : taps.shape[2]] = taps
    arrays.insert(1, out := np.empty((len(planes), arrays[1].shape[2], arrays[2].shape[2]), np.uint8))
    record = np.array([(array.ctypes.data, *array.shape) for array in arrays], np.int64)
    scratch = np.empty(32 * (planes.shape[2] + 32), np.uint8)
    kernel["take_means"](record.ctypes.data, scratch.ctypes.data)
    return out[:, : down.shape[2], : across.shape[2]]
