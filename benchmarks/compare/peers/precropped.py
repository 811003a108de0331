"""A DataLoader over JPEGs that were cropped beforehand. It only ever sees those crops."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from ..decoding import decoder
from ..fetching import file_reader
from ..job import Job
from ..loading import Batch, Place, Sample, numbered_batches, on_all_cores, random_places


def _places(job: Job) -> list[Place]:
    indices = np.repeat(np.arange(len(job.sources)), job.settings["crops_kept"])
    return random_places(job, indices.tolist(), np.random.default_rng(0))


def prepare(job: Job) -> None:
    places, kept = _places(job), job.settings["crops_kept"]

    def write(index: int) -> None:
        with Image.open(job.sources.path(index)) as image:
            for i in range(index * kept, (index + 1) * kept):
                _, top, left, height, width = places[i]
                crop = image.crop((left, top, left + width, top + height))
                crop.save(f"{job.store}/{i}.jpg", quality=job.settings["quality"])

    on_all_cores(write, len(job.sources))


def batches(job: Job) -> Iterable[Batch]:
    places, decode, read = _places(job), decoder(job), file_reader(job)

    def samples(number: int) -> list[Sample]:
        chosen = np.random.default_rng([job.seed, number]).choice(len(places), job.workload.batch_size, replace=False)
        files = read([f"{i}.jpg" for i in chosen])
        return [(decode(data), places[i]) for i, data in zip(chosen, files, strict=True)]

    return numbered_batches(job, samples)
