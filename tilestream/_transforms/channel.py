"""Objects between processes, over a socket. Large arrays go from the sender's memory straight into the receiver's.

Nothing is shared, so what arrives is the receiver's alone, and an idle channel holds no memory.
"""

import mmap
import pickle
import socket
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torchvision import tv_tensors

_IN_BAND_BYTES = 128 << 10
_SOCKET_BYTES = 4 << 20
_HUGE_PAGES_BYTES = 4 << 20  # from here on those are several times as quick to get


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


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return ends


def send(channel: socket.socket, message: Any) -> None:
    """Nothing is sent of a message that cannot be pickled."""
    try:
        pieces, arrays = _pickled(_Pickler, message)
    except (pickle.PicklingError, AttributeError):
        pieces, arrays = _pickled(_CloudPickler, message)  # a class from a notebook cell or from inside a function
    sizes = [sum(piece.nbytes for piece in pieces), *(array.nbytes for array in arrays)]
    channel.setblocking(True)  # whatever default timeout the program has set
    for data in (np.array([len(sizes), *sizes], np.int64).data, *pieces, *arrays):
        channel.sendall(data)


def _pickled(pickler: Any, message: Any) -> tuple[list[memoryview], list[memoryview]]:
    """The pickle in pieces, and the large arrays that it leaves out."""
    pieces: list[memoryview] = []
    arrays: list[memoryview] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        if not (small := buffer.raw().nbytes < _IN_BAND_BYTES):
            arrays.append(buffer.raw())
        return small

    file = SimpleNamespace(write=lambda data: pieces.append(pickle.PickleBuffer(data).raw()))
    pickler(file, protocol=5, buffer_callback=set_aside).dump(message)
    return pieces, arrays


def receive(channel: socket.socket) -> Any:
    """Raises `EOFError` if the other end has closed."""
    channel.setblocking(True)
    sizes = np.frombuffer(_read(channel, 8 * np.frombuffer(_read(channel, 8), np.int64).item()), np.int64)
    pickled, *arrays = [_read(channel, size) for size in sizes.tolist()]
    return pickle.loads(pickled, buffers=arrays)


def mapped(size: int) -> memoryview:
    """Memory that goes back to the system when dropped, if it is much. malloc would keep it for each thread."""
    if size < _IN_BAND_BYTES:
        return memoryview(bytearray(size))
    if size < _HUGE_PAGES_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)))
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a system without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _read(channel: socket.socket, size: int) -> memoryview:
    data, done = mapped(size), 0
    while done < size:
        if not (count := channel.recv_into(data[done:], size - done, socket.MSG_WAITALL)):
            raise EOFError
        done += count
    return data
