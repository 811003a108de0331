"""tilestream, with its default arguments but for the settings."""

import importlib
from collections.abc import Iterator

import numpy as np

import tilestream as ts

from ...baseline import compile_kernels
from ..contenders import STORE_SETTINGS
from ..job import Job
from ..loading import Batch
from ..workloads import CROP

importlib.import_module("tilestream._loader.loader")  # `pytorch` would import it, and imports are not timed
compile_kernels()  # they are in the cache, but would be linked only once the loader runs


def prepare(job: Job) -> None:
    options = {key: value for key, value in job.settings.items() if key in STORE_SETTINGS}
    ts.ingest(job.sources.folder, job.store, progress=False, **options)


class _Passes:
    def __init__(self, job: Job) -> None:
        ds, sampling = ts.open(job.store, storage_options=job.s3), job.workload.sampling
        self._count = len(ds)
        if job.workload.sources not in ("small", "tiny"):
            # Not crops_per_image, whose crops of one image are fetched together and so share requests.
            ds = ds[np.arange(min(job.crops, 1 << 17)) % len(ds)]
        crop = {"crop": CROP, "resized crop": ts.RandomResizedCrop(CROP), "whole": None}[sampling]
        options = {key: value for key, value in job.settings.items() if key not in STORE_SETTINGS}
        self._loader = ds.pytorch(job.workload.batch_size, crop=crop, fields=["images"], seed=job.seed, **options)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            yield batch["images"], np.column_stack([batch["index"].numpy() % self._count, batch["box"].numpy()])


def batches(job: Job) -> _Passes:
    return _Passes(job)
