"""The memory (PSS, workers included) that a loader adds while its consumer is stalled, and over ten epochs.

The store is on a loopback S3 server, since from a fast disk the loader does not fill its buffer at all.
"""

import multiprocessing
import time
from typing import Any

import psutil

import tilestream as ts
from tests.support.s3_server import S3Server, isolate_from_aws, options_for

from .measuring import in_fresh_process, noise_images, table

BUFFER_MB, BATCH, SIDE, COUNT = 256, 32, 224, 4000


def pss() -> float:
    root = psutil.Process()
    return sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)]) / 2**20


def flip(sample: dict[str, Any]) -> Any:
    return sample["images"].flip(-1)


def growth(url: str, storage_options: dict[str, Any], workers: int) -> tuple[float, list[float]]:
    """Over the fixed cost: the same processes, after a pass over a few images."""
    multiprocessing.set_start_method("fork", force=True)
    ds = ts.open(url, storage_options=storage_options)
    options: dict[str, Any] = {"transform": flip, "num_workers": workers, "shuffle_buffer_mb": BUFFER_MB}
    with ds[: 4 * workers].pytorch(1, **options) as idle:
        list(idle)
        fixed = pss()
    loader = ds.pytorch(BATCH, **options)
    stalled = []
    for number, _ in enumerate(loader):
        if number % 25 == 24:
            time.sleep(1)
            stalled.append(pss() - fixed)
    epochs = []
    for _ in range(10):
        for number, _ in enumerate(loader):
            if number == 60:
                time.sleep(0.5)
                epochs.append(pss() - fixed)
    return max(stalled), epochs


def main() -> None:
    isolate_from_aws()
    batch_mb = BATCH * SIDE**2 * 3 / 2**20
    rows = []
    with S3Server() as server:
        url, options = f"{server.url}/noise", options_for(server.endpoint)
        ts.ingest(noise_images(COUNT, SIDE), url, storage_options=options, progress=False)
        for workers in (1, 16):
            stalled, epochs = in_fresh_process(growth, url, options, workers)
            figures = [stalled, 100 * stalled / BUFFER_MB, max(epochs[:3]), max(epochs[-3:])]
            rows.append([str(workers), *(f"{figure:.0f}" for figure in figures)])
    print(f"A buffer of {BUFFER_MB} MB, batches of {batch_mb:.1f} MB, {COUNT * batch_mb / BATCH:.0f} MB of images\n")
    table(["workers", "stalled, MB", "% of the buffer", "epochs 1 to 3, MB", "epochs 8 to 10, MB"], rows)


if __name__ == "__main__":
    main()
