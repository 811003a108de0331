"""FFCV: one file of samples, which it encodes anew or keeps raw. Its resize is OpenCV's `INTER_AREA`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import ToTensor, ToTorchImage
from ffcv.writer import DatasetWriter

from ..job import CORES, Job
from ..loading import Batch
from ..workloads import CROP


class _Samples:
    def __init__(self, job: Job) -> None:
        self._sources = job.sources

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self._sources.pixels(index), index


def prepare(job: Job) -> None:
    images = RGBImageField(write_mode=job.settings["codec"], jpeg_quality=job.settings.get("quality", 90))
    fields = {"image": images, "index": IntField()}
    DatasetWriter(f"{job.store}/data.beton", fields, num_workers=CORES).from_indexed_dataset(_Samples(job))


def _loader(job: Job, indices: np.ndarray, **crop: Any) -> Loader:
    decoder = RandomResizedCropRGBImageDecoder((CROP, CROP), **crop)
    return Loader(
        f"{job.store}/data.beton",
        job.workload.batch_size,
        job.settings["num_workers"],
        os_cache=True,
        order=OrderOption.RANDOM,
        seed=job.seed,
        indices=indices,
        pipelines={"image": [decoder, ToTensor(), ToTorchImage(channels_last=False)], "index": [IntDecoder()]},
    )


def batches(job: Job) -> Iterator[Batch]:
    loader = _loader(job, np.arange(1 << 17) % len(job.sources))  # so that no time goes to starting epochs
    while True:
        for images, _ in loader:
            yield images, None


def located_batch(job: Job) -> Batch:
    """It does not tell where it cropped. But when no random crop fits, the same decoder takes the central square."""
    [(images, indices)] = _loader(job, np.arange(job.workload.batch_size), scale=(2.0, 2.0), ratio=(1.0, 1.0))
    shapes = np.array(job.sources.shapes)[indices[:, 0]]
    sides = shapes.min(axis=1, keepdims=True)
    return images, np.hstack([indices, (shapes - sides) // 2, sides, sides])
