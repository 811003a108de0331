"""tensorstore on one sharded Zarr array, a shard for each image. Its cache is off, as it is by default."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorstore

from ..job import Job
from ..loading import Batch, Place, Reader, on_all_cores, random_crops

_CODECS = {
    "zstd": {"name": "zstd", "configuration": {"level": 1}},
    "lz4": {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle"}},
}


def _spec(job: Job) -> dict[str, Any]:
    if not job.s3:
        return {"driver": "zarr3", "kvstore": {"driver": "file", "path": job.store}}
    bucket, path = job.store.removeprefix("s3://").split("/", 1)
    # With the region given and keys from the environment, it asks neither AWS nor the metadata service for them.
    place = {"endpoint": job.s3["endpoint_url"], "aws_region": "us-east-1", "bucket": bucket, "path": f"{path}/"}
    context = {
        "aws_credentials": {"type": "environment"},
        "s3_request_concurrency": {"limit": job.settings["requests"]},
    }
    return {"driver": "zarr3", "kvstore": {"driver": "s3", **place}, "context": context}


def prepare(job: Job) -> None:
    tile, first = job.settings["tile"], job.sources.pixels(0)
    shard = [1, *(-(-int(side) // tile) * tile for side in np.max(job.sources.shapes, axis=0)), first.shape[2]]
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, _CODECS[job.settings["codec"]]]
    sharding = {"chunk_shape": [1, tile, tile, shard[3]], "codecs": codecs}
    metadata = {
        "shape": [len(job.sources), *shard[1:]],
        "data_type": first.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    array = tensorstore.open({**_spec(job), "metadata": metadata}, create=True).result()

    def write(index: int) -> None:
        height, width = job.sources.shapes[index]
        with tensorstore.Transaction() as transaction:  # so that the shard is written once
            array.with_transaction(transaction)[index, :height, :width] = job.sources.pixels(index)

    on_all_cores(write, len(job.sources))


def batches(job: Job) -> Iterable[Batch]:
    def open_reader() -> Reader:
        array = tensorstore.open(_spec(job), read=True).result()

        def read(places: list[Place]) -> Iterator[np.ndarray]:
            reads = [array[i, top : top + height, left : left + width].read() for i, top, left, height, width in places]
            return (pending.result() for pending in reads)

        return read

    return random_crops(job, open_reader)
