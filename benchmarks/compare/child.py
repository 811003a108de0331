"""A contender's own process. It does one task, and sends what it finds to the parent."""

import importlib
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import numpy as np
import psutil
import torch

from ..baseline import import_from
from . import stopwatch
from .job import Job
from .loading import Batch

Reply = Callable[[dict[str, Any]], None]

_MODULES = {"opencv": "cv2", "torchvision": "torchvision", "simplejpeg": "simplejpeg", "imagecodecs": "imagecodecs"}


def prepare(peer: ModuleType, job: Job, reply: Reply) -> None:
    started = time.perf_counter()
    peer.prepare(job)
    reply({"ingest_seconds": time.perf_counter() - started})


def count(peer: ModuleType, job: Job, reply: Reply) -> None:
    """One pass to its end, so that nothing was fetched that was not delivered."""
    reply({"crops": sum(len(images) for images, _ in peer.batches(job))})


def measure(peer: ModuleType, job: Job, reply: Reply) -> None:
    """Replies when it has warmed up, and again with its rate.

    The consumer never pauses unless its workers do, so no backlog builds up that the timed stretch could draw on.
    """
    if hasattr(peer, "rate"):
        reply({})
        return reply({"rate": peer.rate(job)})
    located = peer.located_batch(job) if hasattr(peer, "located_batch") else None
    started = time.perf_counter()
    stream = _endless(peer.batches(job))
    next(stream)
    first = time.perf_counter() - started

    # Workers finish their batches at about the same time, so the clock starts and stops only between such bursts.
    burst = job.settings.get("threads") or job.settings.get("workers") or 1
    _consume(stream, burst, stopwatch.now() + job.seconds / 2)
    for _ in range(-2 % burst):  # to the end of a burst, with the first batch and the checked one
        next(stream)
    reply({"first_batch_seconds": first, **_to_check(job, *(located or next(stream)))})
    _consume(stream, burst, stopwatch.now() + 0.2)  # what was made during the reply
    cpu, started = _cpu_seconds(), stopwatch.now()
    crops = _consume(stream, burst, started + job.seconds)
    reply({"rate": crops / (stopwatch.now() - started), "cpu_seconds": (_cpu_seconds() - cpu) / crops})
    _consume(stream, 1, stopwatch.now() + 10)  # the parent samples our memory, then ends us


def _to_check(job: Job, images: torch.Tensor, places: Any) -> dict[str, np.ndarray]:
    """A batch from after the warm-up, so from the code that is timed."""
    shape = (job.workload.batch_size, 4 if job.workload.sources == "bands16" else 3)
    if images.is_floating_point() or images.shape[:2] != shape or not images.is_contiguous():
        raise TypeError(f"expected a contiguous batch of {shape} x H x W integers, not {images.dtype} {images.shape}")
    return {"images": images.numpy().copy(), "places": np.array(places)}


def _cpu_seconds() -> float:
    """Of this process and its workers, ended ones too. A server's is not counted."""
    root, total = psutil.Process(), 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _endless(passes: Iterable[Batch]) -> Iterator[Batch]:
    while True:
        yield from passes


def _consume(stream: Iterator[Batch], burst: int, deadline: float) -> int:
    crops = 0
    while stopwatch.now() < deadline:
        crops += sum(len(next(stream)[0]) for _ in range(burst))
    return crops


def _import_ahead(job: Job) -> None:
    """What the libraries would import on first use, since imports are not timed."""
    names = [_MODULES[value] for value in job.settings.values() if value in _MODULES]
    for name in [*names, "s3fs"] if job.s3 else names:
        importlib.import_module(name)


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    task, job = pipe.recv()
    warnings.simplefilter("ignore")
    if job.checkout:
        import_from(job.checkout)
    peer = importlib.import_module(f"{__package__}.peers.{job.module}")
    _import_ahead(job)
    {"prepare": prepare, "count": count, "measure": measure}[task](peer, job, pipe.send)


if __name__ == "__main__":
    main()
