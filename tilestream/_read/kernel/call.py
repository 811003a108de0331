"""Weighted means of 8-bit planes in machine code, which is compiled together with the JPEG kernel."""

import numpy as np

from tilestream._codecs.jpeg.kernel import call, loading


def is_compiled(width: int) -> bool:
    """Whether `compiled_means` is ready, and takes planes of this width."""
    if loading.kernel is None:
        loading.request()
    return loading.kernel is not None and width >= call.MEANS_RUN


def compiled_means(planes: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Of uint8 (channels, height, width). Taps are (2, taps, results): places, and weights that add up to 256."""
    assert loading.kernel
    arrays = [np.ascontiguousarray(planes)]
    for taps in (down, across):  # it makes results eight at a time
        arrays.append(np.zeros((*taps.shape[:2], taps.shape[2] + -taps.shape[2] % 8), np.int64))
        arrays[-1][..., : taps.shape[2]] = taps
    arrays.insert(1, out := np.empty((len(planes), arrays[1].shape[2], arrays[2].shape[2]), np.uint8))
    record = np.array([(array.ctypes.data, *array.shape) for array in arrays], np.int64)
    scratch = np.empty(32 * (planes.shape[2] + 32), np.uint8)
    loading.kernel.take_means(record.ctypes.data, scratch.ctypes.data)
    return out[:, : down.shape[2], : across.shape[2]]
