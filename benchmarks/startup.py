"""The time to the first batch against the buffer, the dataset's size and a resume; and the order's memory."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilestream as ts
from tilestream._sampling import order

from .baseline import beside
from .measuring import arguments, in_fresh_process, medians, noise_images, peak_memory, stored, table

CROPS = {"crop": 224, "crops_per_image": 1000}


def first_batch(folder: Path, state: dict[str, Any] | None = None, **options: Any) -> float:
    """Opening included, so that nothing of the store is cached but by the operating system."""
    started = time.perf_counter()
    loader = ts.open(folder).pytorch(32, **options)
    if state:
        loader.load_state_dict(state)
    next(batches := iter(loader))
    seconds = time.perf_counter() - started
    del batches
    return seconds


def first_batches(photos: Path, tiny: Path) -> dict[str, float]:
    ways = {"12 MP photos": partial(first_batch, photos, **CROPS), "100,000 tiny images": partial(first_batch, tiny)}
    return {name: 1e3 * seconds for name, seconds in medians(ways, 5).items()}


def start_of_a_huge_order() -> tuple[float, int]:
    started, total = time.perf_counter(), 100_000_000
    order.shuffled(np.arange(1 << 15), total, order.Layout.choose(total, 1, 32, 3000), seed=0, epoch=0)
    return time.perf_counter() - started, peak_memory()


def main() -> None:
    options = arguments(__doc__, photos=True, baseline=True)
    photos, small, large = (options.work / name for name in ("aerial.zarr", "100k.zarr", "1m.zarr"))
    stored(photos, options.photos / "aerial")
    if options.baseline:
        stored(small, noise_images(100_000, 8))
        rows = beside(options.baseline, "startup.first_batches", photos, small, rounds=3)
        return table(["opening and the first batch", "ms", "baseline", "ratio"], rows)
    stored(large, noise_images(1_000_000, 8))
    loader = stored(small, noise_images(100_000, 8)).pytorch(32)
    for _ in zip(range(1500), loader, strict=False):
        pass
    pairs = {
        "12 MP photos: a buffer of 1 MB, and of 2048 MB": [
            partial(first_batch, photos, shuffle_buffer_mb=mb, **CROPS) for mb in (1, 2048)
        ],
        "100,000 tiny images: the same buffers": [
            partial(first_batch, small, shuffle_buffer_mb=mb) for mb in (1, 2048)
        ],
        "100,000 and 1,000,000 tiny images": [partial(first_batch, folder) for folder in (small, large)],
        "an epoch's start, and a resume half way": [
            partial(first_batch, small, s) for s in (None, loader.state_dict())
        ],
    }
    rows = []
    for name, pair in pairs.items():
        a, b = medians(dict(zip("ab", pair, strict=True)), 15).values()
        rows.append([name, f"{1e3 * a:.1f}", f"{1e3 * b:.1f}", f"{b / a:.2f}"])
    table(["opening and the first batch", "first, ms", "second, ms", "ratio"], rows)
    seconds, peak = in_fresh_process(start_of_a_huge_order)
    print(f"The first 32,768 of 100 million positions: {1e3 * seconds:.0f} ms, in a process of {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
