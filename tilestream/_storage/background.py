"""Reading ahead from a network without a thread for each read, since waking one costs as much as several requests."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from weakref import WeakValueDictionary

from tilestream._storage.base import Store, advising_to_reopen, read_from
from tilestream._storage.loop import Running
from tilestream._storage.network import NetworkStore

Ranges = Sequence[tuple[int, str, int, int]]


class BackgroundReads:
    """They start in order, `width` at a time, so that a retry or another read never queues behind all of them."""

    def __init__(self, width: int) -> None:
        self._turns = asyncio.Semaphore(width)
        self._started: WeakValueDictionary[int, Running[list[bytes]]] = WeakValueDictionary()
        self._numbers = count()

    def start(self, stores: Sequence[Store], ranges: Ranges) -> Callable[[], list[bytes]] | None:
        """Start `read_from`, and return the function that waits for its end, once. None if it takes a thread."""
        numbers = {number for number, _, _, _ in ranges}
        if len(numbers) != 1 or not isinstance(store := stores[numbers.pop()], NetworkStore):
            return None
        running = store.start_reading([wanted[1:] for wanted in ranges], self._turns)
        self._started[next(self._numbers)] = running
        return partial(_finish, running, stores, ranges)

    def cancel(self) -> None:
        """The latest first, or they would take the turns of the others."""
        for running in reversed(list(self._started.values())):
            running.cancel()


def _finish(running: Running[list[bytes]], stores: Sequence[Store], ranges: Ranges) -> list[bytes]:
    with advising_to_reopen():
        found = running.result()
    complete = sum(map(len, found)) == sum([length for _, _, _, length in ranges])
    return found if complete else read_from(stores, ranges)  # which says what is truncated
