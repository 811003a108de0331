"""Asking less of a service that says it is overloaded."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from tilestream._storage import retry


class Throttle:
    """Admits a store's requests: all at first, half as many when one is throttled again, and one more for each success.

    It runs on the I/O loop. A request keeps its place while it pauses, so that the pause holds back the others.
    """

    def __init__(self) -> None:
        self._width, self._active = math.inf, 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._narrowed_at = self._refused_at = self._since = -math.inf
        self._warned = False
        self.refusals = 0
        """Since the last success."""

    async def __aenter__(self) -> None:
        while self._active >= self._width:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            try:
                await turn
            except asyncio.CancelledError:
                self._wake()  # its turn may have come already
                raise
        self._active += 1

    async def __aexit__(self, *_: object) -> None:
        self._active -= 1
        self._wake()

    def has_room(self, count: int) -> bool:
        return self._active + count <= self._width and not self._waiting

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Places for several requests, for which it has room."""
        self._active += count
        try:
            yield
        finally:
            self._active -= count
            self._wake()

    def _wake(self) -> None:
        free = self._width - self._active
        while free > 0 and self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                free -= 1

    def succeeded(self, count: int) -> None:
        self._width += count
        self.refusals = 0

    def refused(self, name: str, asked_at: float, again: bool) -> float:
        """Note a throttled request. Returns for how many seconds nothing else has come."""
        now = time.monotonic()
        if not self.refusals or now - self._refused_at > 2 * retry.LONGEST_RETRY_AFTER:
            self._since, self.refusals = now, 0
        self.refusals, self._refused_at = self.refusals + 1, now
        if again and asked_at > self._narrowed_at:  # those that were under way say nothing about the new width
            self._width, self._narrowed_at = max(min(self._width, self._active) // 2, 1), now
        if now - self._since > retry.SILENT_SECONDS and not self._warned:
            self._warned = True
            retry.warn_of_throttling(name)
        return now - self._since
