"""The table's arrays: ordinary Zarr arrays, chunked along their first axis and read chunk by chunk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestream._arrays import groups
from tilestream._format import chunks, zarr_metadata
from tilestream._format.bounded_cache import BoundedCache
from tilestream._storage import Store
from tilestream._storage.base import advising_to_reopen
from tilestream.errors import CorruptError

_CHUNK_BYTES = 64 << 10
_CHUNKS_AT_ONCE = 128
_CACHE_BYTES = 64 << 20


def rows_in_chunk(row_bytes: float) -> int:
    return int(_CHUNK_BYTES // max(row_bytes, 1))


@dataclass(frozen=True)
class TableArray:
    path: str
    dtype: str
    shape: tuple[int, ...]
    chunk_rows: int

    @classmethod
    def design(cls, path: str, values: np.ndarray) -> "TableArray":
        rows = rows_in_chunk(values.dtype.itemsize * math.prod(values.shape[1:]))
        return cls(path, values.dtype.name, values.shape, max(min(rows, len(values)), 1))

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (self.chunk_rows, *self.shape[1:])

    @property
    def chunk_count(self) -> int:
        return -(-self.shape[0] // self.chunk_rows)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def chunk_key(self, number: int) -> str:
        return f"{self.path}/c.{number}" + ".0" * (len(self.shape) - 1)

    def document(self, attributes: dict[str, Any]) -> tuple[str, bytes]:
        codecs = zarr_metadata.CODECS["zstd"]
        content = zarr_metadata.array(self.shape, self.chunk_shape, self.dtype, codecs, attributes)
        return f"{self.path}/{zarr_metadata.NAME}", content

    def encode(self, values: np.ndarray) -> Iterator[tuple[str, bytes]]:
        """The key and content of every chunk, even one of zeros, so that an absent chunk is a lost one."""
        for number in range(self.chunk_count):
            piece = values[number * self.chunk_rows : (number + 1) * self.chunk_rows]
            chunk = np.zeros(self.chunk_shape, values.dtype)
            chunk[: len(piece)] = piece
            yield self.chunk_key(number), chunks.seal(chunks.compress(chunk))


class TableReader:
    """Rows of a store's table arrays. A call makes one request for each chunk that it touches and has not cached."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache = BoundedCache(_CACHE_BYTES)

    def take(self, array: TableArray, rows: np.ndarray) -> np.ndarray:
        numbers, inside = np.divmod(rows, array.chunk_rows)
        distinct, places = groups(numbers)
        values = np.empty((len(rows), *array.shape[1:]), array.dtype)
        for chunk, at in zip(self.chunks(array, distinct), places, strict=True):
            values[at] = chunk[inside[at]]
        return values

    def spans(self, array: TableArray, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        """The rows from each start to its end. They may be views of the cache."""
        if ((starts < 0) | (ends < starts) | (ends > array.shape[0])).any():
            raise CorruptError(f"{self._store.describe(array.path)} is corrupt: its offsets point outside it")
        size = array.chunk_rows
        firsts, lasts = starts // size, np.maximum(ends - 1, starts) // size
        numbers = set(firsts[ends > starts].tolist())
        for i in np.flatnonzero(lasts > firsts):
            numbers.update(range(firsts[i], lasts[i] + 1))
        held = dict(zip(numbers, self.chunks(array, list(numbers)), strict=True))
        empty = np.empty((0, *array.shape[1:]), array.dtype)
        found = []
        for first, last, start, end in np.stack([firsts, lasts, starts % size, ends - lasts * size], axis=1).tolist():
            if first < last:
                found.append(
                    np.concatenate([held[first][start:], *(held[n] for n in range(first + 1, last)), held[last][:end]])
                )
            else:
                found.append(held.get(first, empty)[start:end])
        return found

    def chunks(self, array: TableArray, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        for start in range(0, len(numbers), _CHUNKS_AT_ONCE):
            keys = [array.chunk_key(number) for number in numbers[start : start + _CHUNKS_AT_ONCE]]
            held = {key: chunk for key in keys if (chunk := self._cache.get(key)) is not None}
            if missing := [key for key in keys if key not in held]:
                with advising_to_reopen():
                    found = self._store.read_objects(missing)
                for key, data in zip(missing, found, strict=True):
                    held[key] = self._decode(array, key, data)
                    self._cache.put(key, held[key])
            yield from map(held.__getitem__, keys)

    def _decode(self, array: TableArray, key: str, data: bytes) -> np.ndarray:
        if not chunks.intact(data):
            data = chunks.read_again(self._store, key)
        try:
            return chunks.decompress([data[: -chunks.CHECKSUM_SIZE]], array.chunk_shape, np.dtype(array.dtype))[0]
        except (ValueError, RuntimeError, IndexError) as error:
            raise CorruptError(f"{self._store.describe(key)} is corrupt: {error}") from error
