"""Room for pixels that are made in one order and needed in another. Large ones wait in a temporary file."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import IO

import numpy as np

from tilestream._common import MB
from tilestream._format import chunks
from tilestream._schema.box import Box
from tilestream._storage.per_process import PerProcess
from tilestream.errors import StorageError, TilestreamError

_IN_MEMORY = 32 * MB
_BLOCK_SIDE = 256
_CELL = 1024  # blocks are looked up by the squares of this side that they touch


def scratch(shape: tuple[int, ...], dtype: np.dtype | str) -> "np.ndarray | Spool":
    return np.empty(shape, dtype) if math.prod(shape) * np.dtype(dtype).itemsize <= _IN_MEMORY else Spool(shape, dtype)


@contextmanager
def _temporary_folder() -> Iterator[None]:
    """For writes to it, whose failure is no fault of the file that is being ingested."""
    try:
        yield
    except TilestreamError:
        raise
    except OSError as error:
        folder = tempfile.gettempdir()
        raise StorageError(f"writing to {folder} failed ({error}); set TMPDIR to a folder with room") from error


def _temporary_file(owner: object, suffix: str = "") -> str:
    """The path of an empty file, which is deleted with its owner."""
    with _temporary_folder():
        descriptor, path = tempfile.mkstemp(suffix, "tilestream-")
    os.close(descriptor)
    weakref.finalize(owner, _remove, path, os.getpid())
    return path


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader's worker that was forked meanwhile
        os.unlink(path)


class LocalFile:
    """For libraries that open only paths. A file that has no `path` on this machine is copied, for this one's life."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], path: str | None, suffix: str) -> None:
        self.path = os.path.abspath(path) if path else _temporary_file(self, suffix)
        if not path:
            with open_stream() as stream, _temporary_folder(), open(self.path, "wb") as copy:
                shutil.copyfileobj(stream, copy)


class Spool:
    """A raster in compressed blocks. Each pixel is assigned once, from any thread, before any is read."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype | str) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._path, self._lock = _temporary_file(self), PerProcess(threading.Lock)
        self._blocks: defaultdict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
        """Top, bottom, left, right, first byte and length."""

    def __setitem__(self, window: tuple[slice, slice], pixels: np.ndarray) -> None:
        top, left, bottom, right = Box.of(window, self.shape)
        width = max(_BLOCK_SIDE, min(_BLOCK_SIDE**2 // (bottom - top), _CELL))
        boxes = [
            (y, min(y + _BLOCK_SIDE, bottom), x, min(x + width, right))
            for y, x in product(range(top, bottom, _BLOCK_SIDE), range(left, right, width))
        ]
        pieces = [chunks.compress(pixels[y0 - top : y1 - top, x0 - left : x1 - left]) for y0, y1, x0, x1 in boxes]
        with self._lock.get(), _temporary_folder(), open(self._path, "ab") as file:
            for box, data in zip(boxes, pieces, strict=True):
                block = (*box, file.tell(), file.write(data))
                for cell in _cells(*box):
                    self._blocks[cell].append(block)

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        top, left, bottom, right = Box.of(window, self.shape)
        out = np.empty((bottom - top, right - left, self.shape[2]), self.dtype)
        near = {block for cell in _cells(top, bottom, left, right) for block in self._blocks.get(cell, ())}
        with open(self._path, "rb") as file:
            for y0, y1, x0, x1, start, length in near:
                if y0 < bottom and y1 > top and x0 < right and x1 > left:
                    data, shape = os.pread(file.fileno(), length, start), (y1 - y0, x1 - x0, self.shape[2])
                    (block,) = chunks.decompress([data], shape, self.dtype)
                    inside = block[max(top - y0, 0) : bottom - y0, max(left - x0, 0) : right - x0]
                    out[max(y0 - top, 0) : y1 - top, max(x0 - left, 0) : x1 - left] = inside
        return out


def _cells(top: int, bottom: int, left: int, right: int) -> Iterator[tuple[int, int]]:
    return product(range(top // _CELL, (bottom - 1) // _CELL + 1), range(left // _CELL, (right - 1) // _CELL + 1))
