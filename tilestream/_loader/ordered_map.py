"""The stage that turns prefetched batches into finished ones: several at once in threads, and handed on in order."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any, Protocol

from tilestream._loader.budget import Budget
from tilestream._loader.stage import Stage
from tilestream._storage.scope import Scope


class BatchMaker(Protocol):
    """Makes one batch. `run` may be called for several slices at once, and `finish` gets what those calls return."""

    def run(self, rows: slice) -> Any: ...

    def finish(self, results: list[Any]) -> Any: ...


class OrderedMap(Stage[Any]):
    """With no workers in the budget, the caller does the work. Threads hold no reference to the loader.

    `prepare` is the last thing that happens to a batch in its thread. `hooks` see it before more work is started.
    """

    def __init__(
        self,
        source: Stage[Any],
        maker: Callable[[Any], BatchMaker],
        budget: Budget,
        scope: Scope,
        prepare: Callable[[Any], Any] | None,
        hooks: Sequence[Callable[[Any], None]],
    ) -> None:
        self.source, self._maker, self._budget, self._scope = source, maker, budget, scope
        self._prepare, self._hooks = prepare, hooks
        self._threads = ThreadPoolExecutor(budget.threads, "tilestream-work")
        self._pending: deque[Future[Any]] = deque()
        self._failure: Exception | None = None
        """Of the source, to be raised after the batches before it."""
        self._process, self._ahead = os.getpid(), 0  # the first batch gets the cores to itself
        atexit.register(self.close)  # while threads still run

    @property
    def ready(self) -> bool:
        return bool(self._pending) and self._pending[0].done() and not self._pending[0].exception()

    def __next__(self) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError("this pass began before the process forked; iterate over the loader anew")
        if self._scope.cancelled.is_set():
            raise RuntimeError("the loader was closed during this pass")
        if self._budget.workers:
            if not self._pending:  # the caller is waiting, so all workers share this one
                self._submit(self._budget.workers if self._budget.splittable else 1)
            self._work_ahead()
            batch = self._pending[0].result()
            self._pending.popleft()
        else:
            item = next(self.source)
            batch = self._finish(self._maker(item), slice(0, len(item)), [])
        for hook in self._hooks:
            hook(batch)
        self._ahead = self._budget.ahead if self._budget.workers else 0
        self._work_ahead()
        return batch

    def _work_ahead(self) -> None:
        while len(self._pending) < self._ahead and self.source.ready and not self._failure:
            try:
                self._submit(self._budget.slices)
            except Exception as error:
                self._failure = error

    def _submit(self, slices: int) -> None:
        """The last slice finishes the batch. It can wait for the others, since the pool has started those before it."""
        if self._failure:
            raise self._failure
        maker = self._maker(item := next(self.source))
        slices = min(slices, len(item))
        *first, last = (slice(*pair) for pair in pairwise(len(item) * n // slices for n in range(slices + 1)))
        others = [self._threads.submit(self._run, maker, rows) for rows in first]
        self._pending.append(self._threads.submit(self._finish, maker, last, others))

    def _run(self, maker: BatchMaker, rows: slice) -> Any:
        with self._scope.entered():
            self._scope.check()
            return maker.run(rows)

    def _finish(self, maker: BatchMaker, rows: slice, others: list[Future[Any]]) -> Any:
        last = self._run(maker, rows)
        batch = maker.finish([*(other.result() for other in others), last])
        return self._prepare(batch) if self._prepare else batch

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The garbage collector can end a forgotten pass anywhere: in a forked child, in a thread to be joined, or at
        # exit, when threads no longer run and this module's globals may be None.
        if is_finalizing() or os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        self._scope.cancelled.set()
        if threading.current_thread().name.startswith("tilestream-"):
            threading.Thread(target=self._join, daemon=True).start()
        else:
            self._join()

    def _join(self) -> None:
        self._threads.shutdown()
        self.source.close()
        self._pending.clear()
        self._failure = None  # its traceback leads to the loader
