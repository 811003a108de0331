"""Clients shared by the stores of a process, because making one costs as much as a thousand reads.

Invariants: all of this runs on the I/O loop; a client is closed once it is retired and its last user has left.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from tilestream._storage import loop

_KEPT = 8


class Client:
    """Making one must be cheap and must not fail; it connects when it is first used."""

    users = 0
    retired = False

    async def close(self) -> None:
        pass


C = TypeVar("C", bound=Client)


class Clients:
    def __init__(self) -> None:
        self._current: dict[str, Any] = {}  # least recently used first

    @asynccontextmanager
    async def lease(self, identity: str, make: Callable[[], C]) -> AsyncIterator[C]:
        client = self._current.pop(identity, None)
        if client is None or client.retired:
            client = make()
        self._current[identity] = client
        if len(self._current) > _KEPT:
            oldest = self._current.pop(next(iter(self._current)))
            if not oldest.retired:
                oldest.retired = True
                _close_if_done(oldest)
        client.users += 1
        try:
            yield client
        finally:
            client.users -= 1
            _close_if_done(client)


def _close_if_done(client: Client) -> None:
    if client.retired and not client.users:
        loop.spawn(client.close())
