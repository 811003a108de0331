"""WebDataset: whole files packed into tar shards."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import s3fs
import webdataset
from torch.utils.data import DataLoader

from ..decoding import sampler, stored_bytes
from ..job import Job
from ..loading import Batch, collate, on_all_cores, worker_options


def prepare(job: Job) -> None:
    shards = np.array_split(np.random.default_rng(0).permutation(len(job.sources)), job.settings["shards"])

    def write(number: int) -> None:
        with webdataset.TarWriter(f"{job.store}/{number}.tar", encoder=False) as shard:
            for index in shards[number]:
                shard.write({"__key__": str(index), "bin": stored_bytes(job, index)})

    on_all_cores(write, len(shards))


def batches(job: Job) -> Iterable[Batch]:
    sample = sampler(job)

    def open_s3(url: str, *_: Any, **__: Any) -> Any:
        return s3fs.S3FileSystem(**job.s3).open(url, block_size=16 << 20)

    webdataset.gopen_schemes["s3"] = open_s3
    urls = [f"{job.store}/{number}.tar" for number in range(job.settings["shards"])]
    dataset = (
        webdataset.WebDataset(urls, resampled=job.crops > len(job.sources), shardshuffle=False, seed=job.seed)
        .shuffle(job.settings["buffer"])
        .map(lambda record: sample(int(record["__key__"]), record["bin"]))
        .batched(job.workload.batch_size, collation_fn=collate)
    )
    return DataLoader(dataset, batch_size=None, collate_fn=tuple, **worker_options(job))
