"""Memory for batches that is used again once nothing refers to it.

The kernel zeroes fresh memory page by page, which for a batch of crops takes as long as filling it.
"""

import weakref
from collections import deque

import numpy as np

_SMALLEST = 1 << 20
_LARGEST = 64 << 20


class Recycler:
    def __init__(self) -> None:
        self._free: deque[bytearray] = deque(maxlen=2)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        if not _SMALLEST <= size <= _LARGEST:
            return np.empty(shape, dtype)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = bytearray()
        if len(memory) != size:
            memory = bytearray(size)
        # Every view of this array, and every tensor made from one, keeps this very array alive.
        array = np.ndarray(shape, dtype, memory)
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recycler, ()
