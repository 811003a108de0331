"""NumPy's .npy files. Nothing in them is ever unpickled."""

import io
import math

import numpy as np
from numpy.lib import format as npy_format

from tilestream._ingest.readers import limits
from tilestream.errors import SourceError

MAGIC = npy_format.MAGIC_PREFIX


def from_bytes(data: bytes, name: str) -> np.ndarray:
    """Not `np.load`, which would allocate whatever the header claims."""
    shape, fortran, dtype = _header(stream := io.BytesIO(data), name)
    if stream.tell() + math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError("the file is truncated")
    return np.ndarray(shape, dtype, data, stream.tell(), order="F" if fortran else "C")


def check_header(start: bytes, name: str) -> None:
    """Which axis has the channels is not known yet, so they count as the shortest."""
    if len(shape := _header(io.BytesIO(start), name)[0]) in (2, 3):
        sides = list(shape)
        channels = sides.pop(shape.index(min(shape))) if len(shape) == 3 else 1
        limits.check_shape(name, sides[0], sides[1], channels)


def _header(stream: io.BytesIO, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = npy_format.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise SourceError(f"{name} holds pickled Python objects, which are never loaded; save an array of numbers")
    return shape, fortran, dtype
