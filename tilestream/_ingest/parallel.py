"""Working on the blocks of one large image with all cores."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tilestream._host import cores
from tilestream._storage.per_process import PerProcess
from tilestream._storage.scope import current_scope

T = TypeVar("T")
R = TypeVar("R")

_turns = PerProcess(lambda: threading.Semaphore(cores()))
"""Shared by all images, so that many at once take no more working memory than one."""


def ordered_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map` in threads, a few items ahead. `function` must not call it in turn."""
    if len(items) < 2:
        yield from map(function, items)
        return
    scope = current_scope()

    def run(item: T) -> R:
        with _turns.get(), scope.entered():
            scope.check()
            return function(item)

    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(cores(), "tilestream-blocks")
    try:
        for item in items:
            pending.append(pool.submit(run, item))
            if len(pending) > 2 * cores():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
