"""Arrays in memory, and arrays too large for it: memory maps, Zarr, and whatever else can be sliced."""

import mmap
import os
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestream._ingest.readers import limits
from tilestream._ingest.readers.faults import decoding
from tilestream._ingest.readers.rasters import normalised
from tilestream._ingest.records import Picture, Raster
from tilestream._schema.box import Box
from tilestream.errors import SourceError

_MAPPED_AT_ONCE = 32 << 20


def from_array(array: Any, name: str, bands_first: bool = False) -> Picture:
    shape = tuple(array.shape)
    if len(shape) not in (2, 3):
        raise SourceError(f"{name} has the shape {shape}; an image is (height, width) or (height, width, channels)")
    if np.dtype(array.dtype).kind not in "buifc":
        raise SourceError(f"{name} has the dtype {array.dtype}; an image holds numbers")
    if bands_first:
        shape = (*shape[1:], shape[0])
    channels = shape[2] if len(shape) == 3 else 1
    limits.check_shape(name, shape[0], shape[1], channels)
    array = detached(array)
    raster: Raster
    if isinstance(array, np.ndarray):
        raster = normalised(np.moveaxis(np.asarray(array), 0, 2) if bands_first else np.asarray(array))
    else:
        raster = _Windows(_BandsLast(array) if bands_first else array, name)
    notes = ["array read as (bands, height, width)"] if bands_first else []
    return Picture(name, lambda: raster, bands=channels not in (1, 3), notes=notes)


def detached(array: Any) -> Any:
    """A memory map as a reference to its file, since NumPy would pickle every byte of it. Anything else unchanged."""
    if not isinstance(array, np.ndarray) or array.base is None:
        return array
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not os.path.isfile(whole.filename or ""):
        return array
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return MappedFile(str(whole.filename), offset, array.shape, array.strides, array.dtype)


@dataclass(frozen=True)
class MappedFile:
    """An array in a file. Pages that were touched count as the process's memory, so no mapping outlives a read."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        with open(self.path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        view = np.ndarray(self.shape, self.dtype, mapping, self.offset, self.strides)[key]
        out = np.empty(view.shape, self.dtype)
        slowest = int(np.abs(view.strides).argmax())
        source, target = np.moveaxis(view, slowest, 0), np.moveaxis(out, slowest, 0)
        step = max(1, _MAPPED_AT_ONCE // max(1, abs(source.strides[0])))
        for start in range(0, len(source), step):
            target[start : start + step] = source[start : start + step]
            mapping.madvise(mmap.MADV_DONTNEED)
        return out


@dataclass(frozen=True)
class Row:
    """One image of an (N, height, width[, channels]) array, not yet read."""

    stack: Any
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stack.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.stack.dtype

    def __getitem__(self, window: tuple[slice, ...]) -> Any:
        return self.stack[self.index, *window]


@dataclass(frozen=True)
class TurnedTensor:
    """The pixels of a tensor, already (height, width, channels) whatever their shape suggests."""

    array: np.ndarray


class _BandsLast:
    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = (*array.shape[1:], array.shape[0])
        self.dtype = array.dtype

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        return np.moveaxis(np.asarray(self._array[:, *window]), 0, 2)


class _Windows:
    def __init__(self, array: Any, name: str) -> None:
        self._array = array
        self._name = name
        self._lock = nullcontext() if isinstance(array, MappedFile) else threading.Lock()  # it may not be thread-safe
        self.shape = (*map(int, array.shape), 1)[:3]
        self.dtype = np.dtype(array.dtype).newbyteorder("=")

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        top, left, bottom, right = Box.of(window, self.shape)
        with decoding(self._name), self._lock:
            pixels = normalised(np.asarray(self._array[top:bottom, left:right]))
            if pixels.shape != (bottom - top, right - left, self.shape[2]):
                raise ValueError(f"the slice [{top}:{bottom}, {left}:{right}] has the shape {pixels.shape}")
        return pixels.astype(self.dtype, copy=False)
