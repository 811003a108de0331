"""Bytes that kernels read, or fill after they are made, as Python's C API allows."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

BYTES_START = bytes.__basicsize__ - 1
"""From the `id` of bytes to their content."""

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_new_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200

blank: Callable[[int], bytes] = partial(_new_bytes, None)
"""New bytes of some length. Nobody else may see them until they are filled."""


def writable(unfilled: bytes) -> memoryview:
    """A view of `blank` bytes, which does not keep them alive."""
    return _new_view(id(unfilled) + BYTES_START, len(unfilled), _PYBUF_WRITE)


def addresses(buffers: Sequence[bytes]) -> np.ndarray:
    if not set(map(type, buffers)) <= {bytes}:
        raise AssertionError("a kernel was given something other than bytes, which is a bug in tilestream")
    return np.fromiter(map(id, buffers), np.int64, len(buffers)) + BYTES_START
