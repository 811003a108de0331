"""One pass over a stream: the feeder's orders go to workers, and batches come back in order.

- At most `ahead` batches are being made or waiting. Each is made whole or in parts, as `divide` says.
- Threads hold no reference to the loader, and `close` joins them all.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from tilestream._loader import seeding
from tilestream._loader.collate import tensor_bytes
from tilestream._loader.feeder import Feeder, Order
from tilestream._loader.maker import Maker
from tilestream._loader.recycling import Recycler
from tilestream._loader.schedule import Stream
from tilestream._loader.staffing import Crew, divide
from tilestream._storage.scope import Scope


class Pipeline:
    def __init__(
        self, maker: Maker, stream: Stream, crew: Crew, buffer_bytes: int, scope: Scope, finish: Callable[[Any], Any]
    ) -> None:
        """`finish` is the last thing that happens to a batch in the background."""
        self._maker, self._crew, self._scope, self._finish = maker, crew, scope, finish
        self._batch_size, self._buffer_bytes = stream.schedule.batch_size, buffer_bytes
        self._largest_batch = 0
        self._divide(self._batch_size * maker.recipe.sample_bytes()[1])
        self._pending: deque[tuple[Order, Future[Any]]] = deque()
        self._workers = ThreadPoolExecutor(max(crew.lanes, 1), "tilestream-make")
        self._mergers = ThreadPoolExecutor(2, "tilestream-merge")
        # Beside a full buffer and a transform, memory counts for more than the time that recycling saves.
        self._recycler = Recycler(0) if maker.by_sample and maker.recipe.remote else Recycler()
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
        if os.getpid() != self._process:
            raise RuntimeError("this pass began before the process forked; iterate over the loader anew")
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
            if self._maker.by_sample and (size := tensor_bytes(batch)) > self._largest_batch:
                self._largest_batch = size  # only a batch shows what a transform makes of its images
                self._divide(size)
        self._started = True
        self.feeder.delivered(order)
        if self._crew.lanes:
            self._top_up()
        return batch

    def _divide(self, batch_bytes: float) -> None:
        self._parts, self._ahead = divide(self._maker, self._crew, batch_bytes, self._buffer_bytes)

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
        return (self._crew.pool.run if self._crew.pool else self._maker.part)(work, whole, self._recycler.empty)

    def _whole(self, order: Order) -> Any:
        return self._finish(self._part(order, True))

    def _merged(self, order: Order, parts: list[Future[Any]]) -> Any:
        made = [part.result() for part in parts]
        parts.clear()
        items = order.span.work.items[order.start : order.stop]
        return self._finish(self._maker.merge(made, items, self._recycler.empty))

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
