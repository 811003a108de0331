"""zarr-python on one sharded zstd array, a shard for each image; from S3 through s3fs."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zarr
from zarr.codecs import ZstdCodec

from ..job import Job
from ..loading import Batch, Place, Reader, on_all_cores, random_crops


def prepare(job: Job) -> None:
    tile = job.settings["tile"]
    shard = (1, *(-(-int(side) // tile) * tile for side in np.max(job.sources.shapes, axis=0)), 3)
    array = zarr.create_array(
        job.store,
        shape=(len(job.sources), *shard[1:]),
        dtype="uint8",
        shards=shard,
        chunks=(1, tile, tile, 3),
        compressors=ZstdCodec(level=1),
    )

    def write(index: int) -> None:
        height, width = job.sources.shapes[index]
        array[index, :height, :width] = job.sources.pixels(index)

    on_all_cores(write, len(job.sources))


def batches(job: Job) -> Iterable[Batch]:
    def open_reader() -> Reader:
        array = zarr.open_array(job.store, mode="r", zarr_format=3, storage_options=job.s3)
        pool = ThreadPoolExecutor(job.settings["at_once"]) if job.settings["at_once"] > 1 else None

        def read(place: Place) -> np.ndarray:
            index, top, left, height, width = place
            return np.asarray(array[index, top : top + height, left : left + width])

        return lambda places: pool.map(read, places) if pool else map(read, places)

    return random_crops(job, open_reader)
