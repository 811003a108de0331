"""The one read-ahead: a thread plans batches before they are needed and has their tiles read, within a budget of bytes.

It plans in *spans* of whole batches, within which neighbouring tiles are merged into one range.

- The first spans are one batch long, so the first batch waits for nothing but itself. They then grow.
- It gets further ahead only as batches are consumed, so an early `break` wastes little.
- What is planned or read but not yet consumed fits the budget, except that two batches are always allowed.
- A range is read by whoever gets to it first. From a fast disk that is left to the worker that needs it.
- None of this changes the order, which is the epoch's alone.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from tilestream._common import clamp
from tilestream._loader.batch_plan import BatchPlan, Planner
from tilestream._loader.epoch import Epoch
from tilestream._loader.failures import DAMAGE, blaming
from tilestream._read.fetch import Ranges, TileBytes, fill_caches, merge
from tilestream._storage import Store, read_from
from tilestream._storage.scope import Scope, timed

_RANGES_A_REQUEST, _READING_THREADS = 16, 16
_SPAN_SHARE = 0.55  # of the budget
_SMALL_SAMPLE = 32 << 10  # below this, merging reads matters more than anything else
_SMALL_GROWTH = 8  # a span costs something for each shard, which tells where samples cost little
_SAMPLES_READ_ALONE = 256  # at an epoch's start, before whole runs of neighbours are planned
_SECONDS_A_RANGE, _SECONDS_A_BYTE = 0.002, 1e-8
_SLOW_REQUESTS = 6  # more than fast ones, so that a pause of the whole process is not taken for a slow disk


class _Request:
    """Some of a span's ranges. Whoever calls `read` first reads them, and the others wait for that."""

    def __init__(self, stores: Sequence[Store], ranges: Ranges, some: slice, buffers: list[bytes]) -> None:
        self._stores, self._ranges, self._some, self._buffers = stores, ranges.ranges[some], some, buffers
        self._lock = threading.Lock()
        self.done = self.slow = False
        self.error: BaseException | None = None

    def read(self) -> None:
        with self._lock:
            if not self.done:
                started = time.perf_counter()
                try:
                    self._buffers[self._some] = found = read_from(self._stores, self._ranges)
                    on_a_fast_disk = len(found) * _SECONDS_A_RANGE + sum(map(len, found)) * _SECONDS_A_BYTE
                    self.slow = time.perf_counter() - started > on_a_fast_disk
                except BaseException as error:
                    self.error = error
                self.done = True


@dataclass
class Fetched:
    """A batch whose tiles are read or on their way."""

    plan: BatchPlan
    spans: list[np.ndarray]
    """For each of its reads, as in `Ranges`."""
    buffers: list[bytes]
    requests: list[_Request]
    request_of: np.ndarray
    """For each buffer."""
    own_requests: list[_Request]
    """Those that no earlier batch needs."""
    last_use: np.ndarray
    """The buffers that no later batch needs."""
    freed_bytes: float

    def tiles(self, rows: slice) -> list[TileBytes] | None:
        """Wait for some samples' tiles. None if a request met damage, which may be another sample's."""
        found = []
        for read, spans in zip(self.plan.reads, self.spans, strict=True):
            spans = spans[read.plan.tiles_of(rows)]
            for number in set(self.request_of[spans[:, 0]].tolist()):
                if not (request := self.requests[number]).done:
                    with timed("fetch"):
                        request.read()
                if isinstance(request.error, DAMAGE):
                    return None
                if request.error:
                    raise request.error
            found.append(TileBytes([self.buffers[n] for n in spans[:, 0].tolist()], spans[:, 1], spans[:, 2]))
        return found


class Prefetcher:
    """Yields an epoch's batches as `Fetched`. Call `release` whenever the oldest is consumed."""

    def __init__(self, planner: Planner, epoch: Epoch, max_bytes: float, scope: Scope) -> None:
        self.max_bytes = max_bytes
        self._planner, self._epoch, self._scope = planner, epoch, scope
        self._batch_size, self._small = epoch.schedule.batch_size, planner.sample_bytes.fetched < _SMALL_SAMPLE
        self._slow, self._slow_requests = planner.remote, 0
        self._queue: SimpleQueue[Fetched | BaseException] = SimpleQueue()
        self._changed = threading.Condition()
        self._unreleased: deque[Fetched] = deque()
        self._consumed, self._held = 0, 0.0
        self._readers = ThreadPoolExecutor(_READING_THREADS, "tilestream-fetch")
        self._thread = threading.Thread(target=self._run, name="tilestream-plan", daemon=True)
        self._thread.start()

    @property
    def fill(self) -> float:
        """The share of the budget that is read ahead."""
        return min(self._held / max(self.max_bytes, 1), 1) if self._slow else 0

    @property
    def ready(self) -> bool:
        return not self._queue.empty()

    def __next__(self) -> Fetched:
        # A wait here is for the table and for indexes, unless it is for the user's crop function.
        started, before = time.perf_counter(), self._scope.counts().get("crop_seconds", 0)
        found = self._queue.get()
        cropping = self._scope.counts().get("crop_seconds", 0) - before
        self._scope.add(fetch_seconds=max(time.perf_counter() - started - cropping, 0))
        if isinstance(found, BaseException):
            raise found
        return found

    def release(self) -> None:
        fetched = self._unreleased.popleft()
        for number in fetched.last_use.tolist():
            fetched.buffers[number] = b""
        # A mounted drive looks local, but has to be read ahead like a bucket.
        for request in fetched.own_requests:
            self._slow_requests = max(self._slow_requests + (1 if request.slow else -1), 0)
        self._slow |= self._slow_requests >= _SLOW_REQUESTS
        with self._changed:
            self._consumed += 1
            self._held -= fetched.freed_bytes
            self._changed.notify()

    def close(self) -> None:
        """Call it once the scope is cancelled."""
        with self._changed:
            self._changed.notify()
        self._thread.join()
        self._readers.shutdown()
        for fetched in self._unreleased:  # tracebacks of cancelled reads would keep them until garbage is collected
            fetched.buffers.clear()

    def _run(self) -> None:
        try:
            with self._scope.entered():
                start = 0
                while start < len(self._epoch):
                    start = self._prefetch_span(start)
        except BaseException as error:
            self._queue.put(error)

    def _prefetch_span(self, start: int) -> int:
        stop = self._span_stop(start)
        planned_bytes = (stop - start) * self._planner.sample_bytes.planned
        self._reserve(planned_bytes)
        items = self._epoch.items(start, stop)
        span = blaming(self._planner.view, items.indices, lambda rows: self._planner.plan(items[rows]))
        span, ranges = self._merged(span)
        for fetched, new_bytes in self._batches(span, ranges, planned_bytes):
            self._reserve(new_bytes)
            if self._slow:
                for request in fetched.own_requests:
                    self._readers.submit(self._read, request)
            self._unreleased.append(fetched)
            start += len(fetched.plan)
            if start == len(self._epoch):  # first, since the pass ends with this batch
                self._fill_caches(span)
            self._queue.put(fetched)
        if start < len(self._epoch):
            self._fill_caches(span)
        return start

    def _span_stop(self, start: int) -> int:
        """It grows with what came before, up to what the budget allows. Runs of neighbours are kept whole."""
        estimate, window, size = self._planner.sample_bytes, self._epoch.window, self._batch_size
        most = int(self.max_bytes * _SPAN_SHARE / (estimate.planned + estimate.fetched))
        grown = start * (_SMALL_GROWTH if self._small else 1)
        stop = start + (most if window > 1 and start >= max(_SAMPLES_READ_ALONE, 2 * size) else min(grown, most))
        past_window = (stop + self._epoch.start.consumed // self._epoch.ranks) % window
        stop -= past_window if stop - past_window >= start + size else 0
        return clamp(stop // size * size, min(start + size, len(self._epoch)), len(self._epoch))

    def _merged(self, span: BatchPlan) -> tuple[BatchPlan, Ranges]:
        """The span is cut short if its samples turn out larger than expected."""
        # Samples that are read at another time leave small holes. After a resume those are consumed, and stay unread.
        holes = self._small and len(span) > self._batch_size and not self._epoch.start.consumed
        gap = int((1.5 if self._planner.view.whole else 4) * self._planner.sample_bytes.fetched) if holes else 0
        shared = self._slow or self._small  # else a batch's tiles are best read, used and dropped at once
        while True:
            ranges = merge([read.plan for read in span.reads], gap, None if shared else self._batch_size)
            too_large = shared and sum(length for *_, length in ranges.ranges) > self.max_bytes * (1 + _SPAN_SHARE) / 2
            if not too_large or len(span) <= self._batch_size:
                return span, ranges
            span = span[0 : max(len(span) // self._batch_size // 2, 1) * self._batch_size]

    def _batches(self, span: BatchPlan, ranges: Ranges, planned_bytes: float) -> Iterator[tuple[Fetched, float]]:
        """Each batch, and the bytes that it is the first to need."""
        buffers, lengths = [b""] * len(ranges.ranges), np.array([length for *_, length in ranges.ranges])
        request_of, requests = np.empty(len(buffers), np.int64), list[_Request]()
        by_last_row = ranges.last_row.argsort()
        bounds = [*range(0, len(span), self._batch_size), len(span)]
        first_needed = ranges.first_row.searchsorted(bounds).tolist()
        last_needed = ranges.last_row[by_last_row].searchsorted(bounds).tolist()
        for n in range(len(bounds) - 1):
            rows, new, earlier = slice(*bounds[n : n + 2]), slice(*first_needed[n : n + 2]), len(requests)
            for first in range(new.start, new.stop, _RANGES_A_REQUEST):
                some = slice(first, min(first + _RANGES_A_REQUEST, new.stop))
                request_of[some] = len(requests)
                requests.append(_Request(self._planner.view.catalog.stores, ranges, some, buffers))
            spans = [own[read.plan.tiles_of(rows)] for read, own in zip(span.reads, ranges.spans, strict=True)]
            last_use = by_last_row[last_needed[n] : last_needed[n + 1]]
            freed = lengths[last_use].sum() + (planned_bytes if rows.stop == len(span) else 0)
            own = requests[earlier:]
            yield Fetched(span[rows], spans, buffers, requests, request_of, own, last_use, freed), lengths[new].sum()

    def _reserve(self, size: float) -> None:
        with self._changed:
            while len(self._unreleased) >= (2 + 3 * self._consumed if self._held + size <= self.max_bytes else 2):
                self._scope.check()
                self._changed.wait()
            self._held += size
        self._scope.check()

    def _read(self, request: _Request) -> None:
        if not self._scope.cancelled.is_set():
            with self._scope.entered():
                request.read()

    def _fill_caches(self, span: BatchPlan) -> None:
        """A cache gets whole images, since the next epoch will crop them elsewhere."""
        catalog, resizes = self._planner.view.catalog, any(chain._resizes() for chain in self._planner.crops)
        for name, layout in span.layouts.items():
            if catalog.images[name].cache is None or resizes:
                with suppress(*DAMAGE):  # a sample that needs those bytes will say so
                    fill_caches(catalog.images[name], layout, resizes)
