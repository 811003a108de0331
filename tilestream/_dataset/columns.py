"""Reading a column whose rows lie in many pieces, of one or more stores."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilestream._arrays import fits, groups
from tilestream._format.column import UNKNOWN, Column
from tilestream._format.piece import DENSE_KINDS, Piece, PieceSet
from tilestream._format.table import TableReader

_ROWS_AT_ONCE = 1 << 18


class Form(NamedTuple):
    """What all values of a column have in common."""

    kind: str
    """That of its pieces, or "mixed" if no one array could hold them all."""
    dtype: np.dtype = np.dtype(np.uint8)
    shape: tuple[int, ...] = ()
    """Of a value, or of each row of a ragged one."""

    @classmethod
    def of(cls, piece: Piece) -> "Form":
        return cls(piece.kind, np.dtype(piece.values.dtype), piece.values.shape[1:])


class ColumnReader:
    """Columns end to end, each with the reader of its own store."""

    def __init__(self, columns: Sequence[tuple[TableReader, Column]]) -> None:
        self._columns = columns
        self.column = sum((column for _, column in columns[1:]), columns[0][1])

    @cached_property
    def form(self) -> Form:
        forms = set(map(Form.of, self.column.pieces))
        if len(forms) < 2:
            return forms.pop() if forms else Form("mixed")
        kinds, dtypes, shapes = map(set, zip(*forms, strict=True))
        if kinds == {"numbers"} and len(shapes) == 1 and self._all_fit(dtype := np.result_type(*dtypes)):
            return Form("numbers", dtype, shapes.pop())
        return Form("npy" if kinds == {"ragged"} else "mixed")

    def _all_fit(self, dtype: np.dtype) -> bool:
        return dtype.kind not in "fc" or all(
            fits(chunk, dtype)
            for table, column in self._columns
            for array, numbers in column.chunks(table)
            if array.dtype in ("int64", "uint64")
            for chunk in table.chunks(array, numbers)
        )

    @cached_property
    def _sets(self) -> tuple[list[tuple[TableReader, PieceSet]], np.ndarray]:
        """The pieces that are read together, and for each piece its set and its place in that. Last is `UNKNOWN`."""
        numbers: dict[tuple[TableReader, Form], int] = {}
        members: dict[int, list[Piece]] = {}
        places = []
        for table, column in self._columns:
            for piece in column.pieces:
                number = numbers.setdefault((table, Form.of(piece)), len(numbers))
                places.append((number, len(own := members.setdefault(number, []))))
                own.append(piece)
        sets = [(table, PieceSet(members[number])) for (table, _), number in numbers.items()]
        return sets, np.array([*places, (UNKNOWN, 0)])

    def blocks(self) -> Iterator[Any]:
        """All its rows, a bounded number at a time."""
        for start in range(0, len(self.column), _ROWS_AT_ONCE):
            yield self.read(np.arange(start, min(start + _ROWS_AT_ONCE, len(self.column))))

    def read(self, rows: np.ndarray) -> Any:
        """An array for a dense kind, else a list. Where nothing is stored, those have 0 and None."""
        form, (pieces, inside) = self.form, self.column.locate(rows)
        dense = form.kind in DENSE_KINDS
        result: Any = np.zeros((len(rows), *form.shape), form.dtype) if dense else [None] * len(rows)
        sets, places = self._sets
        numbers, which = places[pieces].T
        for number, at in zip(*groups(numbers), strict=True):
            if number == UNKNOWN:
                continue
            table, own = sets[number]
            values = own.read(table, which[at], inside[at])
            if dense:
                result[at] = values
            else:
                for position, value in zip(np.arange(len(rows))[at].tolist(), values, strict=True):
                    result[position] = value
        return result
