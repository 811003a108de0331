"""Errors that say which sample they are about."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tilestream._dataset.view import View
from tilestream.errors import CorruptError, MissingError, WorkerError

T = TypeVar("T")

DAMAGE = (MissingError, CorruptError)


def blaming(view: View, indices: np.ndarray, attempt: Callable[[slice], T], rows: slice | None = None) -> T:
    """`attempt` for all rows. If it meets damage, halve the rows until the sample is found, and name that."""
    rows = rows or slice(0, len(indices))
    try:
        return attempt(rows)
    except DAMAGE as error:
        if rows.stop - rows.start == 1:
            with named(view, indices[rows.start]):
                raise
        failure = error
    middle = (rows.start + rows.stop) // 2
    blaming(view, indices, attempt, slice(rows.start, middle))
    blaming(view, indices, attempt, slice(middle, rows.stop))
    raise failure


class named:
    """Raises an error again with the sample's name, and as the same type where that can be built from a message.

    Not a generator, which would let a StopIteration from users' code pass for the end of a loop.
    """

    def __init__(self, view: View, index: int, advice: Callable[[Exception], str] | None = None) -> None:
        self._view, self._index, self._advice = view, index, advice

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        sample = self._view.describe(int(self._index))
        if str(error).startswith(f"{sample}: "):  # by a lazy image's read
            return
        message = f"{sample}: {error}{self._advice(error) if self._advice else ''}"
        try:
            again = type(error)(message)
            usable = f"sample {self._index}" in str(again) and not isinstance(again, StopIteration)
        except Exception:
            usable = False
        raise (again if usable else WorkerError(f"{type(error).__name__} at {message}")) from error
