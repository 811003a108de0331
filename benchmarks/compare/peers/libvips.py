"""libvips on a tiled TIFF for each image."""

import random
from collections import deque
from collections.abc import Iterable
from functools import cache

import numpy as np
import pyvips

from ..job import Job
from ..loading import Batch, Sample, numbered_batches, on_all_cores
from ..workloads import CROP

pyvips.cache_set_max(0)


def prepare(job: Job) -> None:
    tile, codec = job.settings["tile"], job.settings["codec"]
    options = {"tile": True, "tile_width": tile, "tile_height": tile, "compression": codec}

    def write(index: int) -> None:
        image = pyvips.Image.new_from_file(job.sources.path(index), access="sequential")
        image.tiffsave(f"{job.store}/{index}.tif", Q=job.settings["quality"], **options)

    on_all_cores(write, len(job.sources))


class _Tiff:
    """Stays open, which doubles the rate. But libvips then keeps about two rows' worth of decoded tiles, with no way
    to turn that off, so a crop that could touch a recent one's tiles is drawn again.
    """

    def __init__(self, job: Job, index: int) -> None:
        self._index, self._image = index, pyvips.Image.tiffload(f"{job.store}/{index}.tif")
        self._height, self._width = job.sources.shapes[index]
        tile = job.settings["tile"]
        self._reach = CROP + tile
        self._recent: deque[tuple[int, int]] = deque(maxlen=2 * (1 + self._width // tile) // (-(-CROP // tile)) ** 2)

    def crop(self) -> Sample:
        for _ in range(100):
            top, left = random.randint(0, self._height - CROP), random.randint(0, self._width - CROP)
            if all(abs(top - y) >= self._reach or abs(left - x) >= self._reach for y, x in self._recent):
                break
        self._recent.append((top, left))
        pixels = pyvips.Region.new(self._image).fetch(left, top, CROP, CROP)
        return np.frombuffer(pixels, np.uint8).reshape(CROP, CROP, 3), (self._index, top, left, CROP, CROP)


def batches(job: Job) -> Iterable[Batch]:
    tiff = cache(lambda index: _Tiff(job, index))

    def samples(_: int) -> list[Sample]:
        return [tiff(random.randrange(len(job.sources))).crop() for _ in range(job.workload.batch_size)]

    return numbered_batches(job, samples)
