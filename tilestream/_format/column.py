"""Columns: the fields that are not images, and how each kind of value maps to arrays and back."""

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestream._format.table import TableArray, TableReader

DENSE_KINDS = ("numbers", "class")
RAGGED_KINDS = ("ragged", "classes", "text", "bytes", "json", "npy")


@dataclass(frozen=True)
class Column:
    kind: str
    """One of DENSE_KINDS, with a row of `values` a sample, or of RAGGED_KINDS, with `offsets` into `values`."""
    values: TableArray
    offsets: TableArray | None = None

    @property
    def arrays(self) -> list[TableArray]:
        return [self.values, self.offsets] if self.offsets else [self.values]

    def read(self, table: TableReader, rows: np.ndarray) -> np.ndarray | list[Any]:
        if self.offsets is None:
            return table.take(self.values, rows)
        starts, ends = table.take(self.offsets, np.concatenate([rows, rows + 1])).reshape(2, -1)
        spans = table.spans(self.values, starts, ends)
        if self.kind == "text":
            return [span.tobytes().decode(errors="surrogatepass") for span in spans]
        if self.kind == "bytes":
            return [span.tobytes() for span in spans]
        if self.kind == "json":
            return [json.loads(span.tobytes()) for span in spans]
        if self.kind == "npy":
            return [np.lib.format.read_array(io.BytesIO(span.tobytes()), allow_pickle=False) for span in spans]
        return [span.copy() for span in spans]


def flatten(kind: str, values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The `values` and `offsets` arrays for a ragged kind."""
    if kind == "text":
        values = [value.encode(errors="surrogatepass") for value in values]  # file names need not be valid Unicode
    elif kind == "json":
        values = [json.dumps(value).encode() for value in values]
    elif kind == "npy":
        values = [_npy(value) for value in values]
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    if kind in ("ragged", "classes"):
        return np.concatenate(values), offsets
    return np.frombuffer(b"".join(values), np.uint8), offsets


def _npy(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
