"""One pass over an epoch: an ordered map from the prefetcher's batches to finished ones.

Threads make each batch, whole or in parts. For users' code they hand the parts on to processes, and with no workers the
caller does it all. Threads hold no reference to the loader, and `close` joins them.
"""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from tilestream._loader.batch import BatchTask
from tilestream._loader.budget import Budget, most_processes
from tilestream._loader.epoch import Epoch
from tilestream._loader.prefetch import Fetched, Prefetcher
from tilestream._loader.samples import SampleBuilder
from tilestream._loader.stats import midway_wait
from tilestream._storage.scope import Scope
from tilestream._transforms.collate import tensor_bytes
from tilestream._transforms.workers import SampleTask, WorkerPool

_SPARE_THREADS = 2  # beside one for each process, to have the next parts' tiles at hand

Task = BatchTask | SampleTask
"""The making of one batch. Its `part`s may run at once, and `finish` makes the batch from what they return."""


class Pipeline:
    def __init__(
        self,
        builder: SampleBuilder,
        epoch: Epoch,
        workers: int,
        pool: WorkerPool | None,
        buffer: int,
        scope: Scope,
        grows: bool,
    ) -> None:
        """`workers` keep the cores busy. If it `grows`, it adds processes while those wait for their own reads."""
        self._builder, self._pool, self._buffer, self._scope = builder, pool, buffer, scope
        self._busy_workers, self.workers = workers, len(pool) if pool else workers
        self._batch_bytes = epoch.schedule.batch_size * builder.planner.sample_bytes.delivered
        self._most_workers = (
            max(most_processes(buffer), self.workers) if grows and pool and builder.planner.lazy else self.workers
        )
        self._budget = self._divide()
        self.prefetcher = Prefetcher(builder.planner, epoch, self._budget.prefetched_bytes, scope)
        self.prepare: Callable[[Any], Any] = lambda batch: batch
        """The last thing that happens to a batch in the background."""
        self._threads = ThreadPoolExecutor(max(self._most_workers, 1) + _SPARE_THREADS * bool(pool), "tilestream-work")
        self._pending: deque[Future[Any]] = deque()
        self._failure: Exception | None = None
        self._process, self._started = os.getpid(), False
        atexit.register(self.close)  # while threads still run

    def _divide(self) -> Budget:
        builder = self._builder
        kind = {"processes": builder.needed, "remote": builder.planner.remote, "splittable": builder.collate_fn is None}
        return Budget.divide(self._buffer, self._batch_bytes, self.workers, **kind)

    @property
    def ready(self) -> bool:
        """Whether `take` would return at once."""
        return bool(self._pending) and self._pending[0].done() and not self._pending[0].exception()

    def take(self) -> Any:
        """The next batch."""
        if os.getpid() != self._process:
            raise RuntimeError("this pass began before the process forked; iterate over the loader anew")
        if self._scope.cancelled.is_set():
            raise RuntimeError("the loader was closed during this pass")
        if self.workers:
            if not self._pending:  # the caller is waiting, so all workers share this one
                self._submit(1 if self._builder.collate_fn else self.workers)
            self._top_up()
            batch = self._pending[0].result()
            self._pending.popleft()
        else:
            fetched = next(self.prefetcher)
            batch = self._finish(self._task(fetched), slice(0, len(fetched.plan)), [])
        self.prefetcher.release()
        if self._builder.needed:
            if not self._started:  # only a batch shows what a transform makes of its images
                self._batch_bytes = tensor_bytes(batch)
            if self._pool and self.workers < self._most_workers:
                self._grow(self._pool)
            self._budget = self._divide()
            self.prefetcher.max_bytes = self._budget.prefetched_bytes
        self._started = True
        self._top_up()
        return batch

    def _grow(self, pool: WorkerPool) -> None:
        """A call is never interleaved with another, so only more processes can hide the wait for its reads."""
        wanted = self._busy_workers * (1 + midway_wait(self._scope.counts()))
        whole_batches = self._batch_bytes if self._builder.collate_fn else 0
        pool.grow(min(round(wanted), self._most_workers, most_processes(self._buffer, whole_batches)))
        self.workers = len(pool)

    def _top_up(self) -> None:
        """The first batch gets the cores to itself."""
        ahead = self._budget.ahead if self.workers and self._started else 0
        while len(self._pending) < ahead and self.prefetcher.ready and not self._failure:
            try:
                self._submit(self._budget.parts)
            except Exception as error:
                self._failure = error  # raised after the batches before it

    def _task(self, fetched: Fetched) -> Task:
        builder = self._builder
        return SampleTask(builder, self._pool, fetched) if builder.needed else BatchTask(builder.planner, fetched)

    def _submit(self, parts: int) -> None:
        """The last part finishes the batch. It can wait for the others, since the pool has started those before it."""
        if self._failure:
            raise self._failure
        task = self._task(fetched := next(self.prefetcher))
        count, parts = len(fetched.plan), min(parts, len(fetched.plan))
        *first, last = (slice(*pair) for pair in pairwise(count * n // parts for n in range(parts + 1)))
        others = [self._threads.submit(self._part, task, rows) for rows in first]
        self._pending.append(self._threads.submit(self._finish, task, last, others))

    def _part(self, task: Task, rows: slice) -> Any:
        with self._scope.entered():
            self._scope.check()
            return task.part(rows)

    def _finish(self, task: Task, rows: slice, others: list[Future[Any]]) -> Any:
        last = self._part(task, rows)
        return self.prepare(task.finish([*(other.result() for other in others), last]))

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
        self.prefetcher.close()
        self._pending.clear()
