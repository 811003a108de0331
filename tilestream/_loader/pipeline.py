"""One pass over a stream: the feeder's orders go to workers, and batches come back in order.

- At most `ahead` batches are being made or waiting. With more workers than that, each batch is made in parts,
  unless batches are so small that more of them cost nothing.
- Threads hold no reference to the loader, and `close` joins them all.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tilestream._common import MB
from tilestream._loader import seeding
from tilestream._loader.feeder import Feeder, Order
from tilestream._loader.maker import Maker
from tilestream._loader.schedule import Stream
from tilestream._loader.workers import WorkerPool
from tilestream._storage.scope import Scope

_BATCHES_AHEAD = 4
_SMALLEST_PART = MB // 2


@dataclass
class Crew:
    """Who makes batches: `threads` threads, the processes of a `pool`, or the caller if there is neither."""

    threads: int = 0
    pool: WorkerPool | None = None

    @property
    def lanes(self) -> int:
        """Parts that can be under way at once."""
        return self.pool.lanes if self.pool else self.threads


class Pipeline:
    def __init__(
        self, maker: Maker, stream: Stream, crew: Crew, buffer_bytes: int, scope: Scope, finish: Callable[[Any], Any]
    ) -> None:
        """`finish` is the last thing that happens to a batch in the background."""
        self._maker, self._crew, self._scope, self._finish = maker, crew, scope, finish
        batch_size = stream.schedule.batch_size
        batch_bytes = max(batch_size * maker.recipe.sample_bytes()[1], 1)
        huge = not maker.recipe.lazy and batch_bytes * _BATCHES_AHEAD > max(buffer_bytes, 256 * MB)
        self._ahead = 2 if huge else _BATCHES_AHEAD
        self._parts = max(min(-(-crew.lanes // self._ahead), int(batch_bytes // _SMALLEST_PART), batch_size), 1)
        self._ahead = max(self._ahead, -(-crew.lanes // self._parts))
        if maker.collate_fn is not None and crew.pool:  # it needs its whole batch in one worker
            self._ahead, self._parts = max(self._ahead, crew.pool.size + 1), 1
        self._pending: deque[tuple[Order, Future[Any]]] = deque()
        self._workers = ThreadPoolExecutor(max(crew.lanes, 1), "tilestream-make")
        self._mergers = ThreadPoolExecutor(2, "tilestream-merge")
        self._failure: BaseException | None = None
        self._started = False
        self._process = os.getpid()
        self.feeder = Feeder(maker.recipe, stream, buffer_bytes, scope)

    @property
    def ready(self) -> bool:
        """Whether `take` would return at once."""
        return bool(self._pending) and self._pending[0][1].done() and not self._pending[0][1].exception()

    def take(self) -> Any:
        """The next batch."""
        if self._scope.cancelled.is_set():
            raise RuntimeError("the loader was closed during this pass")
        if not self._crew.lanes:
            order = self._next_order()
            with self._scope.entered(), seeding.preserved():
                batch = self._whole(order)
        else:
            if not self._pending:
                self._start(self._next_order())
            if self._started:  # the first batch gets the cores to itself
                self._top_up()
            order, future = self._pending[0]
            batch = future.result()
            self._pending.popleft()
        self._started = True
        self.feeder.delivered(order)
        if self._crew.lanes:
            self._top_up()
        return batch

    def _next_order(self) -> Order:
        started = time.perf_counter()
        order = self._failure or self.feeder.orders.get()
        self._scope.add(fetch_seconds=time.perf_counter() - started)
        if isinstance(order, BaseException):
            raise order
        return order

    def _top_up(self) -> None:
        while len(self._pending) < self._ahead and not self._failure and not self.feeder.orders.empty():
            order = self.feeder.orders.get()
            if isinstance(order, BaseException):
                self._failure = order  # raised after the batches before it
            else:
                self._start(order)

    def _start(self, order: Order) -> None:
        count = min(self._parts, order.stop - order.start)
        if count == 1:
            future = self._workers.submit(self._in_scope, self._whole, order)
        else:
            bounds = np.linspace(order.start, order.stop, count + 1).astype(int).tolist()
            pieces = (Order(order.span, *pair) for pair in pairwise(bounds))
            parts = [self._workers.submit(self._in_scope, self._part, piece, False) for piece in pieces]
            future = self._mergers.submit(self._merged, order, parts)
        self._pending.append((order, future))

    def _in_scope(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._scope.entered():
            self._scope.check()
            return function(*arguments)

    def _part(self, order: Order, whole: bool) -> Any:
        work = self.feeder.take(order.span, order.start, order.stop)
        return self._crew.pool.run(work, whole) if self._crew.pool else self._maker.part(work, whole)

    def _whole(self, order: Order) -> Any:
        return self._finish(self._part(order, True))

    def _merged(self, order: Order, parts: list[Future[Any]]) -> Any:
        made = [part.result() for part in parts]
        parts.clear()
        return self._finish(self._maker.merge(made, order.span.work.items[order.start : order.stop]))

    def close(self) -> None:
        # The garbage collector can end a forgotten pass anywhere: in a forked child, at exit when threads no longer
        # run, or in a thread to be joined.
        if os.getpid() != self._process or sys.is_finalizing():
            return
        self._scope.cancelled.set()
        if threading.current_thread().name.startswith("tilestream-"):
            threading.Thread(target=self._join, daemon=True).start()
        else:
            self._join()

    def _join(self) -> None:
        self.feeder.close()
        self._workers.shutdown()
        self._mergers.shutdown()
        self._pending.clear()
