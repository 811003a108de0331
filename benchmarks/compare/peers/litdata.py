"""LitData: whole files packed into chunks."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from ..decoding import sampler, stored_bytes
from ..job import CORES, Job
from ..loading import Batch, collate, worker_options

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import litdata.streaming.downloader


def _record(job: Job, index: int) -> tuple[int, bytes]:
    return index, stored_bytes(job, index)


def prepare(job: Job) -> None:
    litdata.optimize(
        partial(_record, job),
        list(range(len(job.sources))),
        job.store,
        chunk_bytes=job.settings["chunk_mb"] << 20,
        num_workers=CORES,
        start_method="fork",
        verbose=False,
    )


def _loader(job: Job, **options: Any) -> Iterable[Batch]:
    sample = sampler(job)
    dataset = litdata.StreamingDataset(job.store, shuffle=True, seed=job.seed, **options)
    return litdata.StreamingDataLoader(
        dataset,
        batch_size=job.workload.batch_size,
        collate_fn=lambda records: collate([sample(*record) for record in records]),
        **worker_options(job),
    )


class _UncachedPasses:
    """LitData keeps what it downloads, so each pass gets an empty cache."""

    def __init__(self, job: Job, s3: dict[str, str]) -> None:
        # It has no argument for an endpoint without TLS, which the loopback server is.
        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        self._job = job
        self._options = {
            "endpoint_url": s3["endpoint_url"],
            "aws_access_key_id": s3["key"],
            "aws_secret_access_key": s3["secret"],
        }

    def __iter__(self) -> Iterator[Batch]:
        return iter(_loader(self._job, cache_dir=tempfile.mkdtemp(), storage_options=self._options))


def batches(job: Job) -> Iterable[Batch]:
    return _UncachedPasses(job, job.s3) if job.s3 else _loader(job)
