"""State that a forked or unpickled copy must not inherit, such as locks."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_this_process = object()  # unlike a process id, it is never used again


def _forked() -> None:
    global _this_process
    _this_process = object()


os.register_at_fork(after_in_child=_forked)


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use. Racing threads may each make one; all get the same."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[object, T] = {}

    def get(self) -> T:
        try:
            return self._values[_this_process]
        except KeyError:
            return self._values.setdefault(_this_process, self._make())

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)
