"""What the peers share: random crops, a fast collate, and workers or threads to run them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from .job import CORES, Job
from .workloads import CROP

Place = tuple[int, int, int, int, int]
"""The source's index, then top, left, height and width."""
Sample = tuple[np.ndarray, Place]
"""Pixels are (H, W, C), with any strides."""
Batch = tuple[torch.Tensor, Any]
"""Contiguous (B, C, H, W) of the sources' dtype, and the places as (B, 5)."""
Reader = Callable[[list[Place]], Iterable[np.ndarray]]


def random_places(job: Job, indices: Sequence[int], rng: np.random.Generator) -> list[Place]:
    room = np.array([job.sources.shapes[index] for index in indices]) - CROP + 1
    corners = rng.integers(room).tolist()
    return [(index, top, left, CROP, CROP) for index, (top, left) in zip(indices, corners, strict=True)]


def collate(samples: Sequence[Sample]) -> Batch:
    """As torch's own, it fills shared memory directly; but NumPy is quicker at putting the channels first."""
    first = samples[0][0].transpose(2, 0, 1)
    if get_worker_info():
        memory = torch.UntypedStorage._new_shared(len(samples) * first.nbytes)
        images = torch.empty(0, dtype=getattr(torch, first.dtype.name)).set_(memory).view(-1, *first.shape)
    else:
        images = torch.from_numpy(np.empty((len(samples), *first.shape), first.dtype))
    np.stack([pixels.transpose(2, 0, 1) for pixels, _ in samples], out=images.numpy())
    return images, np.array([place for _, place in samples])


def worker_options(job: Job) -> dict[str, Any]:
    if not job.settings["workers"]:
        return {}
    return {"num_workers": job.settings["workers"], "persistent_workers": True, "multiprocessing_context": "fork"}


def random_crops(job: Job, open_reader: Callable[[], Reader]) -> Iterable[Batch]:
    """Batches from a store with random access. Each worker process opens a reader; threads share one."""
    size, reader = job.workload.batch_size, cache(open_reader)

    def samples(number: int) -> list[Sample]:
        rng = np.random.default_rng([job.seed, number])
        places = random_places(job, rng.integers(len(job.sources), size=size).tolist(), rng)
        return list(zip(reader()(places), places, strict=True))

    if job.settings.get("threads"):
        reader()
    return numbered_batches(job, samples)


def numbered_batches(job: Job, samples: Callable[[int], list[Sample]]) -> Iterable[Batch]:
    """Calls `samples` with each batch's number, in the threads or the DataLoader workers that the settings ask for."""
    numbers: Any = range(job.crops // job.workload.batch_size)

    def make(number: int) -> Batch:
        return collate(samples(number))

    if threads := job.settings.get("threads"):
        return _in_threads(make, numbers, threads)
    return DataLoader(numbers, batch_size=None, collate_fn=make, **worker_options(job))


def _in_threads(make: Callable[[int], Batch], numbers: range, threads: int) -> Iterator[Batch]:
    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for number in numbers:
            pending.append(pool.submit(make, number))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def on_all_cores(function: Callable[[int], object], count: int) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(function, range(count)))
