"""A piece: rows of values that were written together, and how each kind of value maps to arrays and back."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilestream._arrays import expand
from tilestream._format.table import ArraySet, TableArray, TableReader

DENSE_KINDS = ("numbers", "class")
RAGGED_KINDS = ("ragged", "classes", "text", "bytes", "json", "npy", "mixed")
CLASS_KINDS = ("class", "classes")

_TAGGED_KINDS = ("text", "bytes", "json", "npy", "number")
"""What the first byte of a mixed value stands for."""


class Encoded(NamedTuple):
    """A piece in memory."""

    kind: str
    values: np.ndarray
    offsets: np.ndarray | None = None


@dataclass(frozen=True)
class Piece:
    kind: str
    """One of DENSE_KINDS, with a row of `values` a sample, or of RAGGED_KINDS, with `offsets` into `values`."""
    values: TableArray
    offsets: TableArray | None = None
    first_part: int = 0
    """In a layout, the field's part that its own numbers count from."""

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1 if self.offsets else self.values.shape[0]

    @property
    def arrays(self) -> list[TableArray]:
        return [self.values, self.offsets] if self.offsets else [self.values]

    def bounds(self, table: TableReader, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Where these rows start and stop in `values`."""
        return PieceSet([self]).bounds(table, 0, starts, stops)

    def chunks(
        self, table: TableReader, starts: np.ndarray, stops: np.ndarray
    ) -> Iterator[tuple[TableArray, list[int]]]:
        """The chunks that hold the rows from each start to its stop."""
        if ((starts == 0) & (stops == len(self))).any():
            yield from ((array, list(range(array.chunk_count))) for array in self.arrays)
            return
        if self.offsets:
            yield self.offsets, _chunks_under(self.offsets, starts, stops + 1)
            starts, stops = self.bounds(table, starts, stops)
        yield self.values, _chunks_under(self.values, starts, stops)


class PieceSet:
    """Pieces of one kind, dtype and row shape, which are read together."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._kind, self._values = pieces[0].kind, ArraySet([piece.values for piece in pieces])
        self._offsets = ArraySet(own) if (own := [piece.offsets for piece in pieces if piece.offsets]) else None
        self._first_parts = np.array([piece.first_part for piece in pieces])

    def bounds(self, table: TableReader, which: np.ndarray | int, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows = np.array([starts, stops])
        if self._offsets is None:
            return rows
        return table.take(self._offsets, np.broadcast_to(which, rows.shape).ravel(), rows.ravel()).reshape(2, -1)

    def read(self, table: TableReader, which: np.ndarray, rows: np.ndarray) -> np.ndarray | list[Any]:
        """A row of each of the pieces numbered `which`."""
        if self._offsets is None:
            values = table.take(self._values, which, rows)
            if self._first_parts.any():
                values[:, 0] += self._first_parts[which].astype(values.dtype)
            return values
        spans = table.spans(self._values, which, *self.bounds(table, which, rows, rows + 1))
        if self._kind in ("ragged", "classes"):
            return [span.copy() for span in spans]
        return [_from_bytes(self._kind, span.tobytes()) for span in spans]


def _chunks_under(array: TableArray, starts: np.ndarray, stops: np.ndarray) -> list[int]:
    starts, stops = starts.clip(0, array.shape[0]), stops.clip(0, array.shape[0])
    first = starts // array.chunk_rows
    span, step, _ = expand(np.where(stops > starts, (stops - 1) // array.chunk_rows - first + 1, 0))
    return np.unique(first[span] + step).tolist()


def flatten(kind: str, values: list[Any]) -> Encoded:
    """Values of a ragged kind."""
    arrays = kind in ("ragged", "classes")
    values = values if arrays else [_to_bytes(kind, value) for value in values]
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    return Encoded(kind, np.concatenate(values) if arrays else np.frombuffer(b"".join(values), np.uint8), offsets)


def _to_bytes(kind: str, value: Any) -> bytes:
    if kind == "mixed":
        types = {str: "text", bytes: "bytes", np.ndarray: "npy", np.generic: "number"}
        own = next((name for base, name in types.items() if isinstance(value, base)), "json")
        return bytes([_TAGGED_KINDS.index(own)]) + _to_bytes(own, value)
    if kind == "text":
        return value.encode(errors="surrogatepass")  # file names need not be valid Unicode
    if kind == "json":
        return json.dumps(value).encode()
    if kind == "bytes":
        return value
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    return file.getvalue()


def _from_bytes(kind: str, data: bytes) -> Any:
    if kind == "mixed":
        return _from_bytes(_TAGGED_KINDS[data[0]], data[1:])
    if kind == "text":
        return data.decode(errors="surrogatepass")
    if kind == "json":
        return json.loads(data)
    if kind == "bytes":
        return data
    array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array[()] if kind == "number" else array
