"""Handing objects between processes through shared memory, with only their places going through a pipe.

What the receiver gets never changes. It is a copy, or else it is *lent*: it lies in the shared file, and the mailbox is
out of use until nothing refers to it any more. A forked child could refer to it unseen, so a loan that spans a fork
never ends.
"""

import math
import os
import pickle
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torchvision import tv_tensors

from tilestream._loader.recycling import Allocator
from tilestream._storage.shared_memory import SharedFile

_IN_BAND_BYTES = 16 << 10
_ALIGNMENT = 64

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


def _rebuild_tensor(data: np.ndarray, cls: type[torch.Tensor]) -> torch.Tensor:
    return torch.from_numpy(data) if cls is torch.Tensor else torch.from_numpy(data).as_subclass(cls)


def _reduce_tensor(thing: Any) -> Any:
    """As an array, which pickles without a copy. What NumPy cannot hold, such as bfloat16, is left to torch."""
    if type(thing) in (torch.Tensor, tv_tensors.Image, tv_tensors.Mask) and thing.is_cpu:
        with suppress(TypeError, RuntimeError):
            return _rebuild_tensor, (np.asarray(thing.numpy(force=True), order="C"), type(thing))
    return NotImplemented


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return _reduce_tensor(thing)


class _CloudPickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        reduced = _reduce_tensor(thing)
        return super().reducer_override(thing) if reduced is NotImplemented else reduced


class Mailbox:
    """One end of a channel whose two ends take turns. The file holds a message's large arrays, and its pickle."""

    def __init__(self, pipe: Connection, file: SharedFile) -> None:
        self.pipe, self._file = pipe, file
        self.lent = False
        self._memory = np.empty(0, np.uint8)
        self._used = 0
        self._starts: dict[int, tuple[int, np.ndarray]] = {}
        """By address, where each array of the next message starts in the file; and the array, to keep it there."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array that the next `send` need not copy. Its content is lost after that."""
        start, size = self._used + -self._used % _ALIGNMENT, math.prod(shape) * dtype.itemsize
        self._used = start + size
        array = self._bytes(start, size)
        self._starts[array.ctypes.data] = start, array
        return array.view(dtype).reshape(shape)

    def send(self, message: Any) -> None:
        try:
            extents = self._write(_Pickler, message)
        except (pickle.PicklingError, AttributeError):
            extents = self._write(_CloudPickler, message)  # a class from a notebook cell or from inside a function
        self._starts, self._used = {}, 0
        self.pipe.send(extents)

    def receive(self, empty: Allocator | None = np.empty) -> Any:
        """A message whose large arrays are copied to memory from `empty`, or without that are lent."""
        extents = self.pipe.recv()
        pickled, *arrays = (self._bytes(*extent) for extent in extents)
        if empty is None:
            # Views of an array that is made from a buffer keep that very array alive.
            loan = np.frombuffer(self._memory.data, np.uint8)
            self.lent = True
            weakref.finalize(loan, self._end_loan, _forks).atexit = False
            arrays = [loan[start : start + size] for start, size in extents[1:]]
        else:
            for number, shared in enumerate(arrays):
                arrays[number] = empty(shared.shape, shared.dtype)
                arrays[number][:] = shared
        return pickle.loads(pickled.data, buffers=arrays)

    def _end_loan(self, forks_before: int) -> None:
        self.lent = _forks != forks_before

    def _write(self, pickler: Any, message: Any) -> list[tuple[int, int]]:
        """The start and size of the pickle, and of each large array that it leaves out."""
        start, arrays = self._used, []

        def append(data: bytes) -> None:  # piece by piece, or each of many threads would keep room for a whole pickle
            piece = np.frombuffer(data, np.uint8)
            self._bytes(self._used, len(piece))[:] = piece
            self._used += len(piece)

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _IN_BAND_BYTES:
                return True
            arrays.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        pickler(SimpleNamespace(write=append), protocol=5, buffer_callback=set_aside).dump(message)
        return [(start, self._used - start), *map(self._put, arrays)]

    def _put(self, data: np.ndarray) -> tuple[int, int]:
        """The start and size of bytes in the file, copied there unless they were made there."""
        if data.ctypes.data not in self._starts:
            original, data = data, self.empty(data.shape, data.dtype)
            data[:] = original
        return self._starts[data.ctypes.data][0], len(data)

    def _bytes(self, start: int, size: int) -> np.ndarray:
        if len(self._memory) < start + size:
            self._memory = np.frombuffer(self._file.map(2 * (start + size)), np.uint8)
        return self._memory[start : start + size]
