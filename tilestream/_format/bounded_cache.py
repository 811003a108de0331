"""A small in-process cache for shard indexes and table chunks."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)  # another thread may have held it


class BoundedCache:
    """Arrays by key, the least recently used dropped beyond `limit` bytes. It pickles empty."""

    _ENTRY_OVERHEAD = 400

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._size = 0
        self._entries: OrderedDict[Hashable, np.ndarray] = OrderedDict()

    def get(self, key: Hashable) -> np.ndarray | None:
        return self.get_all([key])[0]

    def get_all(self, keys: Sequence[Hashable]) -> list[Any]:
        """An array or None for each."""
        with _lock:
            found = list(map(self._entries.get, keys))
            for key, value in zip(keys, found, strict=True):
                if value is not None:
                    self._entries.move_to_end(key)
            return found

    def put(self, key: Hashable, value: np.ndarray) -> None:
        with _lock:
            if key not in self._entries:
                self._entries[key] = value
                self._size += value.nbytes + self._ENTRY_OVERHEAD
            while self._size > self._limit and self._entries:
                self._size -= self._entries.popitem(last=False)[1].nbytes + self._ENTRY_OVERHEAD

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundedCache, (self._limit,)
