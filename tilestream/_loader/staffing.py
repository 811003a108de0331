"""Whether batches are made by threads or by processes, and by how many."""

import multiprocessing
import os

from tilestream._common import cores
from tilestream._loader.maker import Maker
from tilestream._loader.workers import start_method

MOST_THREADS = 3
"""A crop holds the GIL for nearly a third of its time (docs/performance.md), so more threads would queue for it."""

_MOST_BY_DEFAULT = 16


def staff(maker: Maker, num_workers: int | None) -> tuple[int, int]:
    """The number of threads and the number of processes. At least one of them is 0."""
    may_have_children = not multiprocessing.current_process().daemon
    count = num_workers
    if count is None:
        count = min(max(cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1), _MOST_BY_DEFAULT)
    if maker.by_sample:
        return 0, count if may_have_children or num_workers else 0
    # Unasked, only fork: the other methods run the user's script again, which may have no `__main__` guard.
    if count > MOST_THREADS and may_have_children and (num_workers or start_method() == "fork"):
        return 0, count
    return min(count, MOST_THREADS), 0
