"""How `shuffle_buffer_mb` and a few batches' memory are divided among the stages."""

from dataclasses import dataclass
from typing import Any

from tilestream._common import MB, ceil_div, clamp
from tilestream._host import open_files
from tilestream._loader.stats import midway_wait
from tilestream._read.read import WORKING_BYTES
from tilestream._storage.scope import Scope
from tilestream._transforms.collate import tensor_bytes
from tilestream._transforms.workers import WorkerPool

_FREE_BATCHES = 4
_HUGE_BATCH = 64 * MB
_COPIES_IN_A_PROCESS = 6  # of its slice: as tiles, decoded, transformed, and what its allocator keeps
_COPIES_TO_REDUCE = 3  # of its slice, in a thread
_USABLE_SHARE = 0.85  # of the buffer; the allocator takes the rest
_FORK_SHARE = 0.2  # for the pages that are copied once this process and its forks write to them
_PROCESS_BYTES, _MOST_PROCESSES = 12 * MB, 64
_FILES_A_PROCESS = 16  # it takes three, which leaves most for connections, other loaders and the program
_SPARE_THREADS = 2  # beside one for each process, to have the next slices' tiles at hand


def most_processes(buffer_bytes: int, batch_bytes: float = 0) -> int:
    """That a loader starts by itself to hide latency. `batch_bytes` is what each must make at once, if anything."""
    affordable = int(buffer_bytes / (_PROCESS_BYTES + 2 * batch_bytes))
    return min(affordable, open_files() // _FILES_A_PROCESS, _MOST_PROCESSES)


@dataclass
class Budget:
    """Whole batches are the cheapest to make, so workers get those as far as the buffer can spare the room."""

    buffer_bytes: int
    batch_bytes: float
    workers: int
    processes: bool
    remote: bool
    splittable: bool
    most_workers: int = 0
    """If above `workers`, processes are added up to this while they wait for their own reads."""
    reduces: bool = False
    """Whether pixels are decoded at a larger size than they are delivered at."""

    def __post_init__(self) -> None:
        self.threads = max(self.workers, self.most_workers, 1) + _SPARE_THREADS * self.processes
        self.divide()

    def divide(self) -> None:
        buffer, batch, workers = self.buffer_bytes, self.batch_bytes, self.workers
        free = 2 if batch > max(buffer / _FREE_BATCHES, _HUGE_BATCH) else _FREE_BATCHES
        copies, spare = _COPIES_IN_A_PROCESS * self.processes, buffer * (0.45 if self.remote else 0.7)
        affordable = int((spare + free * batch) / max((1 + copies) * batch, 1))
        self.ahead = clamp(workers + 2, free, affordable if self.splittable else workers + 2)
        """Batches that are being made, or waiting."""
        self.slices = ceil_div(max(workers, 1), self.ahead)
        """In which each is made, so that every worker has one."""
        taken = (self.ahead - free + copies * workers / self.slices) * batch
        if self.reduces and not self.processes:
            taken += workers * min(_COPIES_TO_REDUCE * batch / self.slices, WORKING_BYTES)
        self.prefetched_bytes = max(buffer * (_USABLE_SHARE - _FORK_SHARE * self.processes) - taken, buffer / 5)


class Autotune:
    """A hook that fits a budget to users' code, of which only its batches tell. `busy_workers` keep the cores busy."""

    def __init__(self, budget: Budget, pool: WorkerPool | None, busy_workers: int, scope: Scope) -> None:
        self._budget, self._pool, self._busy_workers, self._scope = budget, pool, busy_workers, scope
        self._measured = False

    def __call__(self, batch: Any) -> None:
        budget = self._budget
        if not self._measured:
            budget.batch_bytes, self._measured = tensor_bytes(batch), True
        if self._pool and budget.workers < budget.most_workers:
            # A call is never interleaved with another, so only more processes can hide the wait for its reads.
            wanted = round(self._busy_workers * (1 + midway_wait(self._scope.counts())))
            affordable = most_processes(budget.buffer_bytes, 0 if budget.splittable else budget.batch_bytes)
            self._pool.grow(min(wanted, budget.most_workers, affordable))
            self._scope.add(workers=len(self._pool) - budget.workers)
            budget.workers = len(self._pool)
        budget.divide()
