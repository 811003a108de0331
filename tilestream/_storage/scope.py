"""Who a read is for: where it is counted, and how it is called off.

A loader enters one scope in each of its threads. Stores look the scope up in the thread that calls them.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Cancelled(BaseException):
    """The scope was called off while a read was under way. Not an `Exception`, so that no retry catches it."""


class Scope:
    """Counters and a stop signal, shared by the threads of one pass over a dataset.

    Stores count `requests` and `bytes` (those that reach the storage), `retries`, and `cache_hits` and
    `cache_misses` (one for each range or object asked of a cache).
    """

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._counts: dict[str, float] = defaultdict(int)
        self._lock = threading.Lock()

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def counts(self) -> dict[str, float]:
        with self._lock:
            return dict(self._counts)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled

    @contextmanager
    def entered(self) -> Iterator[None]:
        outer = getattr(_current, "scope", None)
        _current.scope = self
        try:
            yield
        finally:
            _current.scope = outer


_current = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_current).clear())  # the scope's lock may have been held


def current_scope() -> Scope:
    """The calling thread's scope, or one that nobody reads."""
    return getattr(_current, "scope", None) or Scope()


class timed:
    """Adds a block's time to the scope's `<stage>_seconds`, less the time of the timed blocks inside it."""

    def __init__(self, stage: str) -> None:
        self._name = f"{stage}_seconds"

    def __enter__(self) -> None:
        self._outer_nested, _current.nested = getattr(_current, "nested", 0.0), 0.0
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        seconds = time.perf_counter() - self._started
        current_scope().add(**{self._name: seconds - getattr(_current, "nested", 0.0)})
        _current.nested = self._outer_nested + seconds
