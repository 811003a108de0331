"""The floor: the cost of decoding only a crop's own pixels, from the rate at which all cores decode whole photos."""

import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from .. import stopwatch
from ..job import CORES, Job
from ..loading import on_all_cores
from ..workloads import CROP


def prepare(job: Job) -> None:
    """Keeps one of each photo, as a baseline JPEG: progressive ones decode several times slower than they need to."""
    for number, index in enumerate({job.sources.read(i): i for i in range(len(job.sources))}.values()):
        with Image.open(job.sources.path(index)) as image:
            if image.info.get("progressive"):
                image.save(f"{job.store}/{number}.jpg", quality="keep", progressive=False)
            else:
                Path(job.store, f"{number}.jpg").write_bytes(job.sources.read(index))


def rate(job: Job) -> float:
    """Each thread decodes into memory that it has touched before, with the settings that give exact pixels."""
    photos = [path.read_bytes() for path in Path(job.store).iterdir()]
    costs: dict[int, list[float]] = defaultdict(list)
    largest = max(height * width for height, width in job.sources.shapes)
    buffers = [np.ones(4 * largest, np.uint8) for _ in range(CORES)]
    deadline = stopwatch.now() + job.seconds

    def decode(thread: int) -> None:
        while stopwatch.now() < deadline:
            for number, data in enumerate(photos):
                started = stopwatch.now()
                height, width, _ = simplejpeg.decode_jpeg(data, "RGB", buffer=buffers[thread]).shape
                costs[number].append((stopwatch.now() - started) * CROP**2 / (height * width))

    on_all_cores(decode, CORES)
    return CORES / statistics.mean(map(statistics.mean, costs.values()))
