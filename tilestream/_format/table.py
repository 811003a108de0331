"""The table's arrays: ordinary Zarr arrays, chunked along their first axis and read chunk by chunk."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestream._arrays import gather, sorted_groups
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
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * np.dtype(self.dtype).itemsize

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


class ArraySet:
    """Arrays of one dtype and row shape, whose chunks are numbered through all of them."""

    def __init__(self, arrays: Sequence[TableArray]) -> None:
        self.arrays = arrays
        self.dtype, self.row_shape = arrays[0].dtype, arrays[0].shape[1:]
        self.lengths, self._chunk_rows = np.array([(array.shape[0], array.chunk_rows) for array in arrays]).T
        self._first_chunk = np.append(0, (self.lengths // self._chunk_rows + 1).cumsum())

    def locate(self, which: np.ndarray | int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a row of each of the arrays numbered `which`: its chunk, and its row in that."""
        numbers, inside = np.divmod(rows, self._chunk_rows[which])
        return self._first_chunk[which] + numbers, inside

    def chunks(self, numbers: Sequence[int]) -> list[tuple[TableArray, int]]:
        """Each one's array, and its number in that."""
        which = self._first_chunk.searchsorted(numbers, "right") - 1
        own = zip(which.tolist(), (numbers - self._first_chunk[which]).tolist(), strict=True)
        return [(self.arrays[array], number) for array, number in own]


class TableReader:
    """Rows of a store's table arrays. A call makes one request for each chunk that it touches and has not cached.

    It takes many arrays at once, since each append adds its own.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache = BoundedCache(_CACHE_BYTES)

    def take(self, arrays: ArraySet, which: np.ndarray | int, rows: np.ndarray) -> np.ndarray:
        numbers, inside = arrays.locate(which, rows)
        order, distinct, bounds = sorted_groups(numbers)
        values = np.empty((len(rows), *arrays.row_shape), arrays.dtype)
        gather(values, self._each(arrays.chunks(distinct)), inside, order, bounds)
        return values

    def spans(self, arrays: ArraySet, which: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        """The rows from each start to its end. They may be views of the cache."""
        if (wrong := (starts < 0) | (ends < starts) | (ends > arrays.lengths[which])).any():
            where = self._store.describe(arrays.arrays[which[wrong.argmax()]].path)
            raise CorruptError(f"{where} is corrupt: its offsets point outside it")
        (firsts, heads), (lasts, tails) = (arrays.locate(which, own) for own in (starts, np.maximum(ends - 1, starts)))
        numbers = set(firsts[ends > starts].tolist())
        for i in np.flatnonzero(lasts > firsts):
            numbers.update(range(firsts[i], lasts[i] + 1))
        held = dict(zip(numbers, self._each(arrays.chunks(list(numbers))), strict=True))
        empty = np.empty((0, *arrays.row_shape), arrays.dtype)
        found = []
        for first, last, start, end in np.stack([firsts, lasts, heads, tails + (ends > starts)], axis=1).tolist():
            if first < last:
                found.append(
                    np.concatenate([held[first][start:], *(held[n] for n in range(first + 1, last)), held[last][:end]])
                )
            else:
                found.append(held.get(first, empty)[start:end])
        return found

    def chunks(self, array: TableArray, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        return self._each([(array, number) for number in numbers])

    def _each(self, wanted: list[tuple[TableArray, int]]) -> Iterator[np.ndarray]:
        for start in range(0, len(wanted), _CHUNKS_AT_ONCE):
            yield from self._read(wanted[start : start + _CHUNKS_AT_ONCE])

    def _read(self, wanted: list[tuple[TableArray, int]]) -> list[np.ndarray]:
        keys = [array.chunk_key(number) for array, number in wanted]
        held: list[Any] = list(map(self._cache.get, keys))
        if missing := [at for at, chunk in enumerate(held) if chunk is None]:
            with advising_to_reopen():
                found = self._store.read_objects([keys[at] for at in missing])
            arrays, keys = [wanted[at][0] for at in missing], [keys[at] for at in missing]
            for at, key, chunk in zip(missing, keys, self._decode(arrays, keys, found), strict=True):
                held[at] = chunk
                self._cache.put(key, chunk)
        return held

    def _decode(self, arrays: list[TableArray], keys: list[str], found: list[bytes]) -> list[np.ndarray]:
        coded = [chunks.unseal(self._store, key, own) for key, own in zip(keys, found, strict=True)]
        try:
            plain = chunks.decompress_each(coded, [own.chunk_bytes for own in arrays])
        except (ValueError, RuntimeError, IndexError) as error:
            for at in range(len(keys)) if len(keys) > 1 else ():  # so that the damaged one raises
                self._decode(arrays[at : at + 1], keys[at : at + 1], found[at : at + 1])
            raise CorruptError(f"{self._store.describe(keys[0])} is corrupt: {error}") from error
        return [np.ndarray(array.chunk_shape, array.dtype, data) for array, data in zip(arrays, plain, strict=True)]
