"""How `shuffle_buffer_mb` and a few batches' memory are divided among the stages."""

from typing import NamedTuple

from tilestream._common import MB, ceil_div, clamp
from tilestream._host import open_files

_FREE_BATCHES = 4
_HUGE_BATCH = 64 * MB
_COPIES_IN_A_PROCESS = 6  # of its part: as tiles, decoded, transformed, and what its allocator keeps
_USABLE_SHARE = 0.85  # of the buffer; the allocator takes the rest
_FORK_SHARE = 0.2  # for the pages that are copied once this process and its forks write to them
_PROCESS_BYTES, _MOST_PROCESSES = 12 * MB, 64
_FILES_A_PROCESS = 16  # it takes three, which leaves most for connections, other loaders and the program


def most_processes(buffer_bytes: int, batch_bytes: float = 0) -> int:
    """That a loader starts by itself to hide latency. `batch_bytes` is what each must make at once, if anything."""
    affordable = int(buffer_bytes / (_PROCESS_BYTES + 2 * batch_bytes))
    return min(affordable, open_files() // _FILES_A_PROCESS, _MOST_PROCESSES)


class Budget(NamedTuple):
    ahead: int
    """Batches that are being made, or waiting."""
    parts: int
    """In which each is made, so that every worker has one."""
    prefetched_bytes: float

    @classmethod
    def divide(
        cls, buffer_bytes: int, batch_bytes: float, workers: int, *, processes: bool, remote: bool, splittable: bool
    ) -> "Budget":
        """Whole batches are the cheapest to make, so workers get those as far as the buffer can spare the room."""
        free = 2 if batch_bytes > max(buffer_bytes / _FREE_BATCHES, _HUGE_BATCH) else _FREE_BATCHES
        copies, spare = _COPIES_IN_A_PROCESS * processes, buffer_bytes * (0.45 if remote else 0.7)
        affordable = int((spare + free * batch_bytes) / max((1 + copies) * batch_bytes, 1))
        ahead = clamp(workers + 2, free, affordable if splittable else workers + 2)
        parts = ceil_div(max(workers, 1), ahead)
        taken = (ahead - free + copies * workers / parts) * batch_bytes
        prefetched = buffer_bytes * (_USABLE_SHARE - _FORK_SHARE * processes) - taken
        return cls(ahead, parts, max(prefetched, buffer_bytes / 5))
