"""blosc2, as nnU-Net uses it: a mapped file for each image, in chunks that are cut into blocks.

nnU-Net's axes are "CHW". "HWC" is slower, but compresses a photo's pixels better.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import blosc2
import numpy as np

from ..job import Job
from ..loading import Batch, Place, Reader, on_all_cores, random_crops

blosc2.set_nthreads(1)  # its own threads halve the rate, and a thread pool gains nothing


def _in_order(job: Job, row: int, column: int, channel: int) -> tuple[int, int, int]:
    return (channel, row, column) if job.settings["axes"] == "CHW" else (row, column, channel)


def prepare(job: Job) -> None:
    tile, block = job.settings["tile"], job.settings["block"]
    codec = blosc2.Codec[job.settings["codec"].upper()]
    cparams = {"codec": codec, "clevel": job.settings["level"], "filters": [blosc2.Filter.SHUFFLE], "nthreads": 1}

    def write(index: int) -> None:
        pixels = np.ascontiguousarray(job.sources.pixels(index).transpose(_in_order(job, 0, 1, 2)))
        channels = pixels.shape[job.settings["axes"].index("C")]
        sizes = {"chunks": _in_order(job, tile, tile, channels), "blocks": _in_order(job, block, block, channels)}
        blosc2.asarray(pixels, urlpath=f"{job.store}/{index}.b2nd", cparams=cparams, **sizes)

    on_all_cores(write, len(job.sources))


def batches(job: Job) -> Iterable[Batch]:
    first = job.sources.pixels(0)
    channels, to_hwc = first.shape[2], list(map(job.settings["axes"].index, "HWC"))

    def open_reader() -> Reader:
        @cache
        def image(index: int) -> blosc2.NDArray:
            return blosc2.open(f"{job.store}/{index}.b2nd", mode="r", mmap_mode="r", dparams={"nthreads": 1})

        def read(places: list[Place]) -> Iterator[np.ndarray]:
            for index, top, left, height, width in places:
                start, stop = _in_order(job, top, left, 0), _in_order(job, top + height, left + width, channels)
                out = np.empty(_in_order(job, height, width, channels), first.dtype)
                yield (
                    image(index).get_slice_numpy(out, (start, stop)).transpose(to_hwc)
                )  # a tenth faster than slicing

        return read

    return random_crops(job, open_reader)
