"""tilestream, with its default arguments."""

import importlib
from collections.abc import Iterator

import numpy as np

import tilestream as ts

from ..job import Job
from ..loading import Batch
from ..workloads import CROP

importlib.import_module("tilestream._loader.loader")  # `pytorch` would import it, and imports are not timed


def prepare(job: Job) -> None:
    ts.ingest(job.sources.folder, job.store, progress=False)


class _Passes:
    def __init__(self, job: Job) -> None:
        ds, sampling = ts.open(job.store, storage_options=job.s3), job.workload.sampling
        self._count = len(ds)
        if sampling == "crop":
            # Not crops_per_image, whose crops of one image are fetched together and so share requests.
            ds = ds[np.arange(min(job.crops, 1 << 17)) % len(ds)]
        crop = {"crop": CROP, "resized crop": ts.RandomResizedCrop(CROP), "whole": None}[sampling]
        self._loader = ds.pytorch(job.workload.batch_size, crop=crop, fields=["images"], seed=job.seed)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            yield batch["images"], np.column_stack([batch["index"].numpy() % self._count, batch["box"].numpy()])


def batches(job: Job) -> _Passes:
    return _Passes(job)
