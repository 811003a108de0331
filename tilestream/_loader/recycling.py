"""Memory for batches that is used again once nothing refers to it.

The kernel zeroes fresh memory page by page, which for a batch of crops takes as long as filling it.
"""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]
"""Like `np.empty`."""

_MAPPED = 128 << 10  # from here on malloc would keep a high-water mark of memory for each of many threads
_HEAP_BLOCK = 6 << 20
_SMALLEST_KEPT, _LARGEST_KEPT = 512 << 10, 64 << 20


def keep_heap() -> None:
    """Stop glibc from handing a batch's tiles back to the kernel, only to fault them in again for the next batch.

    It keeps twice the size of the largest block that it has seen freed (mallopt(3), M_MMAP_THRESHOLD).
    """
    np.empty(_HEAP_BLOCK, np.uint8)


class Recycler:
    """It takes no lock, since memory comes back wherever the garbage collector runs."""

    def __init__(self, kept: int = 4) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=kept)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _MAPPED:
            return np.empty(shape, dtype)
        memory = self._used(size) or mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))
        array = np.ndarray(shape, dtype, memory)
        if _SMALLEST_KEPT <= size <= _LARGEST_KEPT:
            # Every view of this array, and every tensor made from one, keeps this very array alive.
            weakref.finalize(array, self._free.append, memory).atexit = False
        return array

    def _used(self, size: int) -> mmap.mmap | None:
        with suppress(IndexError):  # another thread took the last
            for _ in range(len(self._free)):
                memory = self._free.popleft()
                if len(memory) == size:
                    return memory
                self._free.append(memory)
        return None
