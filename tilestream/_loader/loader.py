"""The loader that `Dataset.pytorch` returns."""

import multiprocessing
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilestream._common import clamp, megabytes, whole_number
from tilestream._host import cores
from tilestream._loader import trainers
from tilestream._loader.device import check_device, mover_for, transform_batch
from tilestream._loader.epoch import Cursor, Epoch, Schedule
from tilestream._loader.pipeline import Pipeline
from tilestream._loader.samples import SampleBuilder
from tilestream._loader.stats import Stats
from tilestream._storage.per_process import PerProcess
from tilestream._storage.scope import Scope
from tilestream._transforms.left_behind import plain_warning
from tilestream._transforms.transform import Transform
from tilestream._transforms.watch import Watcher
from tilestream._transforms.workers import WorkerPool

_LARGE_SAMPLE = 3 << 20  # decoded bytes from which an uncropped image is worth a remark
_MOST_WORKERS = 16
_TINY_SAMPLE = 4096  # such a sample is mostly Python's work, so more than two threads would queue for the GIL


@dataclass
class _Resources:
    """What belongs to one process. A forked or unpickled loader starts with none."""

    pool: WorkerPool | None = None
    pipelines: weakref.WeakSet[Pipeline] = field(default_factory=weakref.WeakSet)
    stats: Stats | None = None


class Loader:
    """An iterable of batches. Each pass is a new epoch, unless `set_epoch` or `load_state_dict` says which.

    It is neither a `DataLoader` nor an `IterableDataset`, which trainers would replace or shard a second time.
    """

    batch_sampler = None

    def __init__(
        self,
        builder: SampleBuilder,
        schedule: Schedule,
        shuffle_buffer_mb: float,
        tuple_keys: list[str] | None,
        batch_transform: Any,
        num_workers: int | None,
        device: Any,
    ) -> None:
        self._builder, self._schedule, self._tuple_keys = builder, schedule, tuple_keys
        self._buffer_bytes = megabytes("shuffle_buffer_mb", shuffle_buffer_mb)
        self._num_workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        self._device = check_device(device)
        self._batch_transform = None
        if batch_transform is not None:
            # A transform of whole samples may bring keys of its own, which only its batches will show.
            keys = list(batch_transform) if builder.needed and isinstance(batch_transform, Mapping) else builder.keys
            self._batch_transform = Transform(
                "batch_transform", batch_transform, keys, builder.masks, builder.planner.several, builder.boxed
            )
            self._batch_transform.check_pipelines()
            self._watcher = Watcher(self._batch_transform, self._builder.moves)
        self._cursor = Cursor()
        self._current_pass: object | None = None
        """The pass that moves the cursor. None while the next pass is to start from it."""
        self._resources = PerProcess(_Resources)

    @property
    def batch_size(self) -> int:
        return self._schedule.batch_size

    @property
    def sampler(self) -> Any:
        """Trainers look for its `set_epoch`."""
        schedule = self._schedule
        in_order = not schedule.shuffle and schedule.sampler is None
        return trainers.sampler_stand_in(self.set_epoch, len(schedule.view), in_order)

    @property
    def stats(self) -> Stats:
        """Who waited for whom in the current or last pass. Print it, or log `stats.as_dict()`."""
        return self._new_stats(Scope(), 0) if (stats := self._resources.get().stats) is None else stats

    def __len__(self) -> int:
        """Batches in a whole epoch on this rank, also after a resume."""
        schedule = self._schedule
        return -(-schedule.per_rank(schedule.total(), schedule.place()[1]) // schedule.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a loaded state is in that epoch, the pass still resumes it."""
        trainers.restore_saved_states()
        if whole_number("epoch", epoch, 0) != self._cursor.epoch or self._current_pass:
            self._cursor, self._current_pass = Cursor(int(epoch)), None

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far: small, JSON-safe, and the same on every rank."""
        return self._schedule.save(self._cursor)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the seed that it had."""
        self._cursor, self._current_pass = self._schedule.restore(state), None

    def close(self) -> None:
        """End all threads and worker processes. A later pass starts new ones."""
        own = self._resources.get()
        for pipeline in list(own.pipelines):
            pipeline.close()
        if own.pool:
            own.pool.close()
            own.pool = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tilestream loader: {len(self):,} batches of {self.batch_size}, epoch {self._cursor.epoch}>"

    def __iter__(self) -> Iterator[Any]:
        # A generator: nothing happens before the first `next`, and dropping it ends the pass.
        if self._current_pass:  # the last pass was left unfinished
            self._cursor = Cursor(self._cursor.epoch + 1)
        if not self._cursor.consumed and trainers.is_overfitting():
            self._cursor = Cursor()
        self._current_pass = this_pass = object()
        own, scope, workers = self._resources.get(), Scope(), self._count_workers()
        own.stats = self._new_stats(scope, workers)
        epoch = self._schedule.epoch(self._cursor)
        if not len(epoch):
            self._cursor, self._current_pass = epoch.after(0), None
            return
        if workers and self._builder.needed and (own.pool is None or own.pool.broken):
            self.close()
            own.pool = WorkerPool(self._builder, workers)
            weakref.finalize(self, own.pool.close)  # the traceback of a cancelled batch may still refer to the pool
        yield from self._batches(epoch, workers, scope, own.stats, this_pass)

    def _count_workers(self) -> int:
        """Workers are threads, unless users' code runs on samples. Then they are processes."""
        if self._num_workers is not None:
            return self._num_workers
        count = clamp(cores() // trainers.ranks_on_this_host(), 1, _MOST_WORKERS)
        if self._builder.needed:
            return 0 if multiprocessing.current_process().daemon else count  # such a process may have no children
        return min(count, 2) if self._builder.planner.sample_bytes.delivered <= _TINY_SAMPLE else count

    def _batches(self, epoch: Epoch, workers: int, scope: Scope, stats: Stats, this_pass: object) -> Iterator[Any]:
        own, mover = self._resources.get(), mover_for(self._device)
        pipeline = Pipeline(
            self._builder, epoch, workers, own.pool, self._buffer_bytes, scope, self._num_workers is None
        )
        pipeline.prepare = mover.prepare
        own.pipelines.add(pipeline)
        moving: list[Any] = []
        passes, reading = (
            self._builder.planner.view.passes,
            self._builder.reading(epoch.in_order, self._batch_transform),
        )
        passes.started = reading
        try:
            for start in range(0, len(epoch), self.batch_size):
                asked, stop = time.perf_counter(), min(start + self.batch_size, len(epoch))
                fill = pipeline.prefetcher.fill
                batch = mover.finish(moving.pop() if moving else mover.start(pipeline.take()))
                if mover.works_ahead and pipeline.ready:
                    moving.append(mover.start(pipeline.take()))
                if self._batch_transform:
                    began = time.perf_counter()
                    check = self._watcher.batch(batch)
                    batch = transform_batch(self._batch_transform, batch, epoch.batch_seed(start), mover.device)
                    for key in check(batch):
                        self._builder.cautions.messages.setdefault(key, plain_warning("batch_transform", key))
                    scope.add(transform_seconds=time.perf_counter() - began)
                if stop == len(epoch):
                    pipeline.close()  # now, since a trainer that knows the length never asks again
                    passes.finish(reading)
                if self._current_pass is this_pass:
                    self._cursor = epoch.after(stop)
                    self._current_pass = this_pass if stop < len(epoch) else None
                stats._record(asked, stop - start, fill, pipeline.workers)
                self._builder.cautions.warn()
                yield self._as_tuple(batch)
                del batch
        except KeyboardInterrupt:
            self.close()  # a worker may be stuck, and a notebook's traceback keeps this loader alive
            raise
        finally:
            pipeline.close()

    def _as_tuple(self, batch: Any) -> Any:
        if self._tuple_keys is None or not isinstance(batch, Mapping):
            return batch
        if "padding" in self._tuple_keys and "padding" not in batch and "index" in batch:
            batch = {**batch, "padding": batch["index"] < 0}  # one rank never pads
        if missing := [key for key in self._tuple_keys if key not in batch]:
            raise KeyError(f"as_tuple needs {missing[0]!r}, but the transform's batches have {list(batch)}")
        return tuple(batch[key] for key in self._tuple_keys)

    def _new_stats(self, scope: Scope, workers: int) -> Stats:
        planner = self._builder.planner
        cropped = planner.lazy or any(chain.steps for chain in planner.crops) or planner.view.windows is not None
        whole_images = not cropped and planner.sample_bytes.delivered > _LARGE_SAMPLE
        return Stats(scope, planner.remote, whole_images, workers)
