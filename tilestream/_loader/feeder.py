"""The thread that plans ahead of the consumer and has the compressed bytes fetched.

It works in *spans* of whole batches, within which neighbouring tiles are merged into one request.

- The first spans are one batch long, so the first batch waits for nothing but itself. They then grow.
- The spans that are not yet consumed fit the buffer, except that two single batches are always allowed.
- While spans are growing, only one is ahead of the one in use, so an early `break` wastes little.
- None of this changes the order, which is the stream's alone.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import SimpleQueue

from tilestream._common import MB
from tilestream._dataset.locate import Reads, merge
from tilestream._loader.failures import named
from tilestream._loader.fetcher import Fetcher
from tilestream._loader.recipe import Recipe, Work
from tilestream._loader.schedule import Items, Stream
from tilestream._storage.scope import Scope
from tilestream.errors import CorruptError, MissingError

_USABLE_SHARE = 0.6  # of the buffer; the allocator and the copies on their way to workers take the rest
_SLOW_RANGES_A_CALL = 16  # so that many calls are in flight
_FAST_RANGES_A_CALL = 1024  # so that a file is opened once
_LOCAL_BUFFER = 48 * MB  # a fast disk gains nothing from more
_LOCAL_SPAN = 1024
_SLOW_READ_SECONDS = 0.002
_PATIENCE_SECONDS = 0.004


@dataclass
class Span:
    work: Work
    reads: dict[str, Reads] | None
    """None if whoever decodes is to read for themselves."""
    fetches: dict[str, list[Future[list[bytes]]]]
    nbytes: int
    ranges_a_fetch: int


@dataclass
class Order:
    """One batch of a span."""

    span: Span
    start: int
    stop: int


class Feeder:
    def __init__(self, recipe: Recipe, stream: Stream, buffer_bytes: int, scope: Scope) -> None:
        self._recipe, self._stream, self._scope = recipe, stream, scope
        self._buffer = buffer_bytes * _USABLE_SHARE
        self._batch_size = stream.schedule.batch_size
        self._sample_bytes = recipe.sample_bytes()[0]
        self._small = recipe.small
        self._slow = recipe.remote
        self._fetcher = Fetcher(recipe.view.catalog.stores, scope)
        self.orders: SimpleQueue[Order | BaseException] = SimpleQueue()
        self._changed = threading.Condition()
        self._spans = 0
        self.held_bytes = 0
        self._delivered = 0
        self._thread = threading.Thread(target=self._run, name="tilestream-feed", daemon=True)
        self._thread.start()

    def delivered(self, order: Order) -> None:
        with self._changed:
            self._delivered += order.stop - order.start
            if order.stop == len(order.span.work):
                self._spans -= 1
                self.held_bytes -= order.span.nbytes
            elif order.start:
                return
            self._changed.notify()

    def take(self, span: Span, start: int, stop: int) -> Work:
        """Some samples of a span, once their bytes have come."""
        work = span.work.samples(start, stop)
        if span.reads is None:
            return work
        blobs = {}
        for name, reads in span.reads.items():
            cut = span.work.cuts[name]
            first = cut.plan.tiles.first[[start * len(cut.methods), stop * len(cut.methods)]]
            numbers, starts, ends = reads.cuts[first[0] : first[1]].T
            fetches, numbers = (column.tolist() for column in divmod(numbers, span.ranges_a_fetch))
            try:
                data = {fetch: self._await(span.fetches[name][fetch]) for fetch in set(fetches)}
            except (MissingError, CorruptError):
                return work  # the fault may be another sample's; reading again finds out whose
            cuts = zip(fetches, numbers, starts.tolist(), ends.tolist(), strict=True)
            blobs[name] = [data[fetch][number][a:b] for fetch, number, a, b in cuts]
        return replace(work, blobs=blobs)

    def _await(self, fetch: Future[list[bytes]]) -> list[bytes]:
        if not fetch.done():
            started = time.perf_counter()
            patience = _PATIENCE_SECONDS
            while not wait([fetch], patience).done:
                self._fetcher.widen()
                patience *= 2
            self._scope.add(fetch_seconds=time.perf_counter() - started)
        return fetch.result()

    def close(self) -> None:
        """Call it once the scope is cancelled."""
        with self._changed:
            self._changed.notify()
        self._thread.join()
        self._fetcher.close()

    def _run(self) -> None:
        try:
            with self._scope.entered():
                for order in self._plan_spans():
                    self.orders.put(order)
        except BaseException as error:
            self.orders.put(error)

    def _plan_spans(self) -> Iterator[Order]:
        start, previous, batches, total = 0, 0, 1, len(self._stream)
        while start < total:
            self._notice_slow_disk()
            buffer = self._buffer if self._slow else min(self._buffer, _LOCAL_BUFFER)
            most = buffer / 3 / self._sample_bytes if self._slow or self._small else _LOCAL_SPAN
            longest = max(int(most) // self._batch_size, 1)
            batches = min(batches, longest)
            expected = batches * self._batch_size * self._sample_bytes
            self._wait_for_room(previous if batches < longest or not self._delivered else 0, buffer - expected)
            span = self._span(start, min(start + batches * self._batch_size, total), buffer / 2)
            previous, start = start, start + len(span.work)
            if start == total:
                self._fill_caches(span.work)  # first, since the pass ends with this span's last batch
            for first in range(0, len(span.work), self._batch_size):
                yield Order(span, first, min(first + self._batch_size, len(span.work)))
            if start < total:
                self._fill_caches(span.work)
            batches *= 1 if previous == 0 else 8 if self._small else 2
            del span

    def _wait_for_room(self, consumed: int, room: float) -> None:
        """Wait until `consumed` samples have been delivered, and the spans in hand take no more than `room`."""
        with self._changed:
            while self._spans > 1 and (self._delivered < consumed or self.held_bytes > room):
                self._scope.check()
                self._changed.wait()
        self._scope.check()

    def _notice_slow_disk(self) -> None:
        """A mounted drive looks local, but has to be read ahead like a bucket."""
        counts = self._scope.counts()
        self._slow |= counts.get("fetch_seconds", 0) > _SLOW_READ_SECONDS * max(counts.get("requests", 0), 32)

    def _span(self, start: int, stop: int, limit: float) -> Span:
        """Plan samples and start their reads. The span is cut short if they turn out larger than expected."""
        work = self._plan(self._stream.items(start, stop))
        proven_fast = self._delivered and not self._slow
        span = Span(work, None, {}, 0, _FAST_RANGES_A_CALL if proven_fast else _SLOW_RANGES_A_CALL)
        if self._slow or self._small:
            # A subset leaves small holes among its neighbours. After a resume the holes are consumed samples.
            holes = self._small and not self._recipe.view.whole and not self._stream.start.consumed
            gap = int(4 * self._sample_bytes) if holes and len(work) > self._batch_size else 0
            while True:
                span.reads = {name: merge(cut.plan.tiles, gap) for name, cut in span.work.cuts.items()}
                span.nbytes = (
                    sum(reads.nbytes for reads in span.reads.values()) + len(span.work) * self._recipe.held_bytes
                )
                batches = -(-len(span.work) // self._batch_size)
                if span.nbytes <= limit or batches == 1:
                    break
                span.work = span.work.samples(0, batches // 2 * self._batch_size)
            self._start_reads(span, span.reads)
        with self._changed:
            self._spans += 1
            self.held_bytes += span.nbytes
        return span

    def _start_reads(self, span: Span, reads: dict[str, Reads]) -> None:
        """The fields take turns, so that all of an early sample is fetched before any of a late one."""
        step = span.ranges_a_fetch
        calls = [(n / len(r.ranges), name, n) for name, r in reads.items() for n in range(0, len(r.ranges), step)]
        for _, name, n in sorted(calls):
            span.fetches.setdefault(name, []).append(self._fetcher.submit(reads[name].ranges[n : n + step]))

    def _plan(self, items: Items) -> Work:
        try:
            return self._recipe.plan(items)
        except (MissingError, CorruptError) as error:
            if len(items) == 1:
                with named(self._recipe.view, items.indices[0]):
                    raise
            failure = error
        self._plan(items[: len(items) // 2])  # halve until the sample is found
        self._plan(items[len(items) // 2 :])
        raise failure

    def _fill_caches(self, work: Work) -> None:
        """A cache gets whole images, since the next epoch will crop them elsewhere."""
        catalog = self._recipe.view.catalog
        if any(store.room() for store in catalog.stores):
            for name, layout in work.layouts.items():
                if catalog.readers[name].cache is None or self._recipe.resizes:
                    with suppress(MissingError, CorruptError):  # a sample that needs those bytes will say so
                        catalog.readers[name].fill_caches(layout, self._recipe.resizes)
