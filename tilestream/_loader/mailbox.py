"""Handing objects between processes through shared memory, with only their sizes going through a pipe.

The receiver copies out of the shared file. What it gets is therefore its own and never changes, and holds no file
descriptor or shared segment however long it is kept.
"""

import mmap
import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
from torchvision import tv_tensors

from tilestream._storage.shared_memory import SharedFile

_IN_BAND_BYTES = 16 << 10
_MAPPED_BYTES = 128 << 10


def _rebuild_tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size, cls: type[torch.Tensor]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).reshape(shape).as_subclass(cls)


def _reduce_tensor(thing: Any) -> Any:
    plain = type(thing) in (torch.Tensor, tv_tensors.Image, tv_tensors.Mask)
    if not plain or thing.layout != torch.strided or not thing.is_cpu or not thing.numel():
        return NotImplemented
    flat = thing.detach().as_subclass(torch.Tensor).resolve_conj().contiguous().as_strided((thing.numel(),), (1,))
    return _rebuild_tensor, (flat.view(torch.uint8).numpy(), thing.dtype, thing.shape, type(thing))


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return _reduce_tensor(thing)


class _CloudPickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        reduced = _reduce_tensor(thing)
        return super().reducer_override(thing) if reduced is NotImplemented else reduced


def _allocate(size: int) -> Any:
    """Large arrays bypass malloc, which would keep a high-water mark of memory for each of many receiving threads."""
    if size < _MAPPED_BYTES:
        return bytearray(size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))


@dataclass(eq=False)
class Mailbox:
    """One end of a channel whose two ends take turns. The file holds a pickle, and then its large arrays."""

    pipe: Connection
    file: SharedFile

    def send(self, message: Any) -> None:
        try:
            sizes = self._write(_Pickler, message)
        except (pickle.PicklingError, AttributeError):
            sizes = self._write(_CloudPickler, message)  # a class from a notebook cell or from inside a function
        self.pipe.send(sizes)

    def _write(self, pickler: Any, message: Any) -> list[int]:
        arrays = []

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _IN_BAND_BYTES:
                return True
            arrays.append(buffer.raw())
            return False

        with open(self.file.fd, "r+b", closefd=False) as file:
            file.seek(0)
            pickler(file, protocol=5, buffer_callback=set_aside).dump(message)
            return [file.tell(), *map(file.write, arrays)]

    def receive(self) -> Any:
        start, *sizes = self.pipe.recv()
        arrays = list(map(_allocate, sizes))
        with open(self.file.fd, "rb", closefd=False) as file:
            file.seek(start)
            for array in arrays:
                file.readinto(array)
            file.seek(0)
            return pickle.load(file, buffers=arrays)
