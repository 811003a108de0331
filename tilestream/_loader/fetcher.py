"""Threads that read ranges in the order in which they were asked for, and grow in number while someone waits."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from tilestream._dataset.locate import read_ranges
from tilestream._storage import Store
from tilestream._storage.scope import Scope

Ranges = Sequence[tuple[int, str, int, int]]

_MOST_THREADS = 32


class Fetcher:
    """Its queue is bounded by the feeder's budget. Every future that it returns gets a result or an error."""

    def __init__(self, stores: Sequence[Store], scope: Scope) -> None:
        self._stores, self._scope = stores, scope
        self._queue: SimpleQueue[tuple[Ranges, Future[list[bytes]]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def submit(self, ranges: Ranges) -> "Future[list[bytes]]":
        future: Future[list[bytes]] = Future()
        self._queue.put((ranges, future))
        if not self._threads:
            self.widen()
        return future

    def widen(self) -> None:
        """Allow twice the requests in flight, if some are queued. The longer the latency, the more often that is."""
        with self._lock:
            count = min(max(len(self._threads), 1), _MOST_THREADS - len(self._threads), self._queue.qsize())
            for _ in range(0 if self._scope.cancelled.is_set() and self._threads else count):
                self._threads.append(threading.Thread(target=self._run, name="tilestream-fetch", daemon=True))
                self._threads[-1].start()

    def _run(self) -> None:
        with self._scope.entered():
            while task := self._queue.get():
                try:
                    self._scope.check()
                    task[1].set_result(read_ranges(self._stores, task[0]))
                except BaseException as error:
                    task[1].set_exception(error)
                del task  # or its bytes would stay until the next one comes

    def close(self) -> None:
        """Call it once the scope is cancelled and nothing more is submitted."""
        with self._lock:
            for _ in self._threads:
                self._queue.put(None)
        for thread in self._threads:
            thread.join()
