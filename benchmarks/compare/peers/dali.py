"""NVIDIA DALI on the CPU, reading the source files. Its decoder skips what it can outside a crop."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types

from ..job import Job
from ..loading import Batch
from ..workloads import CROP


@pipeline_def(device_id=None)
def _pipeline(job: Job) -> tuple[Any, ...]:
    """Pixels, the source's index, and the window's corner and size."""
    indices = list(range(len(job.sources)))
    data, index = fn.readers.file(files=list(map(job.sources.path, indices)), labels=indices, shuffle_after_epoch=True)
    # The two steps of `decoders.image_crop` and `image_random_crop`, which do not tell where they cropped.
    shape = fn.peek_image_shape(data)[:2]
    if job.workload.sampling == "crop":
        size = types.Constant(np.array([CROP, CROP]))
        corner = fn.cast((shape - CROP) * fn.random.uniform(range=(0, 1), shape=2), dtype=types.INT32)
    else:
        corner, size = fn.random_crop_generator(shape)
    pixels = fn.decoders.image_slice(data, corner, size, axes=(0, 1), normalized_anchor=False, normalized_shape=False)
    if job.workload.sampling == "resized crop":
        pixels = fn.resize(pixels, size=(CROP, CROP), antialias=job.settings["antialias"])
    return fn.transpose(pixels, perm=(2, 0, 1)), index, corner, size


def batches(job: Job) -> Iterator[Batch]:
    pipeline = _pipeline(
        job, batch_size=job.workload.batch_size, num_threads=job.settings["num_threads"], seed=job.seed
    )
    while True:
        images, *places = (output.as_array() for output in pipeline.run())
        yield torch.from_numpy(images), np.hstack(places)
