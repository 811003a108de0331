"""Whether batches are made by threads or by processes, by how many, and how the work is dealt out to them."""

import multiprocessing
import os
from dataclasses import dataclass
from typing import NamedTuple

from tilestream._common import MB, cores
from tilestream._loader.maker import Maker
from tilestream._loader.workers import WorkerPool, start_method

_MOST_THREADS = 3  # a crop holds the GIL for a fifth of its time (docs/performance.md); more would queue for it
_MOST_BY_DEFAULT = 16
_TINY_SAMPLE = 4096
_BATCHES_AHEAD = 4
_FREE_AHEAD_BYTES, _MOST_AHEAD = 12 * MB, 16
_HUGE_BATCH = 64 * MB


def staff(maker: Maker, num_workers: int | None) -> tuple[int, int]:
    """The number of threads and the number of processes. At least one of them is 0."""
    may_have_children = not multiprocessing.current_process().daemon
    count = num_workers
    if count is None:
        count = min(max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), _MOST_BY_DEFAULT)
    if maker.by_sample:
        return 0, count if may_have_children or num_workers else 0
    decoded = maker.recipe.sample_bytes()[1]
    if decoded <= _TINY_SAMPLE and num_workers is None:  # sending one to a process costs more than decoding it
        return min(count, _MOST_THREADS), 0
    # Even two workers gain from not sharing a GIL, unless many bytes would have to travel to them or back.
    enough = count > (_MOST_THREADS if maker.recipe.fetched_ahead or decoded > MB else 1)
    # Unasked, only fork: the other methods run the user's script again, which may have no `__main__` guard.
    allowed = start_method() == "fork" or (num_workers or 0) > _MOST_THREADS
    if enough and allowed and may_have_children:
        return 0, count
    return min(count, _MOST_THREADS), 0


@dataclass
class Crew:
    """Who makes batches: `threads` threads, the processes of a `pool`, or the caller if there is neither."""

    threads: int = 0
    pool: WorkerPool | None = None

    @property
    def lanes(self) -> int:
        """Parts that can be under way at once: one for each worker, and a few that wait in a process's mailbox."""
        return self.pool.size + min(self.pool.size, 4) if self.pool else self.threads


class Division(NamedTuple):
    parts: int
    """Each batch is made in so many parts."""
    ahead: int
    """So many batches are being made, or waiting."""


def divide(maker: Maker, crew: Crew, batch_bytes: float, buffer_bytes: int) -> Division:
    """Keep every worker busy with parts as large as memory allows, since a part costs as much as several crops."""
    ahead = 2 if batch_bytes > max(buffer_bytes / _BATCHES_AHEAD, _HUGE_BATCH) else _BATCHES_AHEAD
    if not maker.by_sample:  # tiny batches are quickly used up, and cost nothing to keep
        ahead = max(ahead, min(int(_FREE_AHEAD_BYTES / max(batch_bytes, 1)), _MOST_AHEAD))
    if crew.pool and maker.collate_fn is not None:  # it needs its whole batch in one worker
        return Division(1, max(ahead, crew.pool.size + 1))
    # What the buffer does not hold in compressed bytes can hold parts: one in each lane, and one in each mailbox.
    room = buffer_bytes / 8 if maker.recipe.fetched_ahead else buffer_bytes
    largest = max(room / max(crew.lanes + (2 * crew.pool.size if crew.pool else 0), 1), MB)
    parts = max(min(-(-crew.lanes // ahead), int(-(-batch_bytes // largest))), 1)
    return Division(parts, max(ahead, -(-crew.lanes // parts)))
