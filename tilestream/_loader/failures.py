"""Errors that say which sample they are about."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from tilestream._dataset.view import View
from tilestream.errors import CorruptError, MissingError, WorkerError

DAMAGE = (MissingError, CorruptError)


def blame(error: Exception, view: View, indices: np.ndarray, attempt: Callable[[slice], object]) -> NoReturn:
    """Raise the damage that `attempt` met in all rows. They are halved until the sample is found, which is named."""
    start, stop = 0, len(indices)
    while stop - start > 1:
        for rows in (slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)):
            try:
                attempt(rows)
            except DAMAGE as again:
                start, stop, error = rows.start, rows.stop, again
                break
        else:
            raise error
    with named(view, indices[start]):
        raise error from error.__cause__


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
