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

blank: Callable[[int], bytes] = partial(_new_bytes, None)
"""New bytes of some length. Nobody else may see them until they are filled."""


def addresses(buffers: Sequence[bytes]) -> np.ndarray:
    if not set(map(type, buffers)) <= {bytes}:
        raise AssertionError("a kernel was given something other than bytes, which is a bug in tilestream")
    return np.fromiter(map(id, buffers), np.int64, len(buffers)) + BYTES_START
