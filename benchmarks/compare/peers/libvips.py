"""libvips on a tiled TIFF for each image."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import pyvips

from ..job import Job
from ..loading import Batch, Place, Reader, on_all_cores, random_crops

pyvips.cache_set_max(0)


def prepare(job: Job) -> None:
    tile, codec = job.settings["tile"], job.settings["codec"]
    options = {"tile": True, "tile_width": tile, "tile_height": tile, "compression": codec}

    def write(index: int) -> None:
        image = pyvips.Image.new_from_file(job.sources.path(index), access="sequential")
        image.tiffsave(f"{job.store}/{index}.tif", Q=job.settings["quality"], **options)

    on_all_cores(write, len(job.sources))


def batches(job: Job) -> Iterable[Batch]:
    def load(index: int) -> pyvips.Image:
        return pyvips.Image.tiffload(f"{job.store}/{index}.tif")

    def open_reader() -> Reader:
        image = cache(load) if job.settings["keep_open"] else load

        def read(place: Place) -> np.ndarray:
            index, top, left, height, width = place
            pixels = pyvips.Region.new(image(index)).fetch(left, top, width, height)
            return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)

        return lambda places: map(read, places)

    return random_crops(job, open_reader)
