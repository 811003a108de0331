"""Errors that say which sample they are about."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._dataset.view import View
from ..errors import WorkerError


@contextmanager
def named(view: View, index: int, advice: Callable[[Exception], str] | None = None) -> Iterator[None]:
    """Raise an error again with the sample's name, and as the same type where that can be built from a message."""
    try:
        yield
    except Exception as error:
        message = f"{view.describe(int(index))}: {error}{advice(error) if advice else ''}"
        try:
            again = type(error)(message)
            usable = f"sample {index}" in str(again) and not isinstance(again, StopIteration)
        except Exception:
            usable = False
        raise (again if usable else WorkerError(f"{type(error).__name__} at {message}")) from error
