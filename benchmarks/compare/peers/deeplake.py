"""Deep Lake 3.9, with its tiling threshold lowered until photos are tiled.

Its own loaders read whole samples, so crops are sliced from the tensor in a plain DataLoader.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..job import Job
from ..loading import Batch, Place, Reader, random_crops


def _keep_offline() -> None:
    """On import it reports usage, unless refused, and asks PyPI for updates, unless it has today's answer."""
    os.environ.update(HOME=tempfile.mkdtemp(), BUGGER_OFF="true")
    folder = Path.home() / ".activeloop"
    folder.mkdir()
    (folder / "reporting_config.json").write_text(json.dumps({"consent": False, "client_id": "none"}))
    (folder / "pypi_version.json").write_text(json.dumps(["3.9.0", time.time()]))


_keep_offline()

import deeplake  # noqa: E402


def prepare(job: Job) -> None:
    limit = job.settings["tile_kb"] << 10
    with deeplake.empty(job.store, verbose=False) as dataset:
        options = {"sample_compression": job.settings["codec"], "max_chunk_size": 2 * limit, "tiling_threshold": limit}
        images = dataset.create_tensor("images", htype="image", **options)
        for index in range(len(job.sources)):
            images.append(job.sources.pixels(index))


def batches(job: Job) -> Iterable[Batch]:
    creds = job.s3 and {
        "endpoint_url": job.s3["endpoint_url"],
        "aws_access_key_id": job.s3["key"],
        "aws_secret_access_key": job.s3["secret"],
    }

    def open_reader() -> Reader:
        # 1 MB holds the tiles of the crop in hand. The default, 2 GB, would hold the dataset.
        images = deeplake.load(job.store, read_only=True, creds=creds, memory_cache_size=1, verbose=False).images

        def read(place: Place) -> np.ndarray:
            index, top, left, height, width = place
            return images[index, top : top + height, left : left + width].numpy()

        return lambda places: map(read, places)

    return random_crops(job, open_reader)
