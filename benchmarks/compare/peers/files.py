"""A DataLoader over the source files: torchvision's ImageFolder, less its per-sample overhead."""

from collections.abc import Iterable

import numpy as np

from ..decoding import sampler
from ..fetching import file_reader
from ..job import Job
from ..loading import Batch, Sample, numbered_batches


def batches(job: Job) -> Iterable[Batch]:
    sample, read, size = sampler(job), file_reader(job), job.workload.batch_size
    order = np.random.default_rng(job.seed).permutation(len(job.sources))

    def samples(number: int) -> list[Sample]:
        indices = order.take(range(number * size, (number + 1) * size), mode="wrap").tolist()
        return list(map(sample, indices, read([job.sources.names[index] for index in indices])))

    return numbered_batches(job, samples)
