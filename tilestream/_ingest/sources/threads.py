"""Overlap many small requests."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def overlapped(function: Callable[[T], R], items: Iterable[T], remote: bool) -> Iterator[R]:
    """`map`, in threads if each call waits for a network. No thread is alive while the caller has control."""
    if not remote:
        yield from map(function, items)
        return
    items = iter(items)
    while batch := list(islice(items, 256)):
        with ThreadPoolExecutor(16, "tilestream-source") as pool:
            results = list(pool.map(function, batch))
        yield from results
