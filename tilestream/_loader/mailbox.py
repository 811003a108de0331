"""Handing objects between processes through shared memory, with only their sizes going through a pipe.

The receiver copies out of the shared file. What it gets is therefore its own and never changes, and holds no file
descriptor or shared segment however long it is kept.
"""

import io
import os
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


def _dump(pickler: Any, message: Any) -> list[memoryview]:
    stream, buffers = io.BytesIO(), []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _IN_BAND_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    pickler(stream, protocol=5, buffer_callback=set_aside).dump(message)
    return [stream.getbuffer(), *buffers]


@dataclass(eq=False)
class Mailbox:
    """One end of a channel whose two ends take turns."""

    pipe: Connection
    file: SharedFile

    def send(self, message: Any) -> None:
        try:
            buffers = _dump(_Pickler, message)
        except (pickle.PicklingError, AttributeError):
            buffers = _dump(_CloudPickler, message)  # a class from a notebook cell or from inside a function
        offset = 0
        for buffer in buffers:
            while buffer:
                written = os.pwrite(self.file.fd, buffer, offset)
                buffer, offset = buffer[written:], offset + written
        self.pipe.send([buffer.nbytes for buffer in buffers])

    def receive(self) -> Any:
        buffers = [np.empty(size, np.uint8).data for size in self.pipe.recv()]
        offset = 0
        for buffer in buffers:
            while buffer:
                count = os.preadv(self.file.fd, [buffer], offset)
                buffer, offset = buffer[count:], offset + count
        return pickle.loads(buffers[0], buffers=buffers[1:])
