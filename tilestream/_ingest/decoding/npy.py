"""NumPy's .npy files. Nothing in them is ever unpickled."""

import io
import math

import numpy as np
from numpy.lib import format as npy_format

from tilestream.errors import SourceError

MAGIC = npy_format.MAGIC_PREFIX


def from_bytes(data: bytes, name: str) -> np.ndarray:
    """Not `np.load`, which would allocate whatever the header claims."""
    stream = io.BytesIO(data)
    old = npy_format.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise SourceError(f"{name} holds pickled Python objects, which are never loaded; save an array of numbers")
    if stream.tell() + math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError("the file is truncated")
    return np.ndarray(shape, dtype, data, stream.tell(), order="F" if fortran else "C")


def from_path(path: str) -> np.ndarray:
    return np.load(path, mmap_mode="r", allow_pickle=False)
