"""`tilestream demo`: crops of generated photos, from tiles and from a DataLoader that decodes whole files."""

import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_jpeg, read_file

import tilestream as ts
from tilestream._common import counted
from tilestream._host import cores

_CROP = 224
_SAMPLES = 200_000  # the photos are repeated, so that no measurement sees the end of an epoch


def demo(count: int, megapixels: float, seconds: float) -> None:
    if count < 1 or not 0.1 <= megapixels <= 100 or not seconds > 0:
        raise ValueError("the demo needs at least one photo, of 0.1 to 100 megapixels, and a time above 0")
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    width = height * 4 // 3
    with tempfile.TemporaryDirectory(prefix="tilestream-demo-") as folder:
        print(f"Generating {counted(count, 'photo')} of {height}x{width} pixels ...", flush=True)
        paths = [Path(folder, f"{number}.jpg") for number in range(count)]
        with ThreadPoolExecutor(min(cores(), 8)) as pool:
            list(pool.map(lambda seed: _photo(height, width, seed).save(paths[seed], quality=90), range(count)))

        print("Ingesting ...", flush=True)
        dataset = ts.ingest(paths, Path(folder, "photos.zarr"))

        print(f"Streaming random {_CROP}x{_CROP} crops on {counted(cores(), 'core')} ...", flush=True)
        loader = dataset[np.arange(_SAMPLES) % count].pytorch(batch_size=32, crop=_CROP, fields=["images"])
        try:
            ours = _rate((batch["images"] for batch in loader), seconds, burst=4)
        finally:
            loader.close()
        print(f"  tilestream        {ours:8,.0f} crops/s", flush=True)
        plain, workers = max((_plain_rate(paths, workers, seconds), workers) for workers in (0, cores()))
        print(
            f"  plain DataLoader  {plain:8,.0f} crops/s, decoding whole files, at its best with num_workers={workers}"
        )
        print(f"tilestream is {ours / plain:,.1f} times as fast here.")


def _photo(height: int, width: int, seed: int) -> Image.Image:
    """Coarse colour under fine grain, which compresses about as a photo does."""
    rng = np.random.default_rng(seed)
    colours = Image.fromarray(rng.integers(24, 208, (height // 48, width // 48, 3), np.uint8))
    grain = np.tile(rng.integers(0, 20, (250, width, 1), np.uint8), (-(-height // 250), 1, 3))[:height]
    return Image.fromarray(np.asarray(colours.resize((width, height), Image.Resampling.BILINEAR)) + grain)


class _WholeFiles(Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return _SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        image = decode_jpeg(read_file(str(self._paths[index % len(self._paths)])))
        top, left = (int(torch.randint(side - _CROP + 1, ())) for side in image.shape[1:])
        return image[:, top : top + _CROP, left : left + _CROP].clone()


def _plain_rate(paths: list[Path], workers: int, seconds: float) -> float:
    # Small batches cost it nothing beside the decoding, and let a short measurement see many of them.
    return _rate(DataLoader(_WholeFiles(paths), batch_size=2, num_workers=workers), seconds, burst=max(workers, 1))


def _rate(batches: Iterable[Any], seconds: float, burst: int) -> float:
    """Samples a second. Workers deliver together, so only whole bursts count, and the first pays for the start."""
    stream = iter(batches)
    list(islice(stream, burst))
    count, start = 0, time.perf_counter()
    while (some := sum(map(len, islice(stream, burst)))) > 0:
        count += some
        if time.perf_counter() - start >= seconds:
            break
    return count / (time.perf_counter() - start)
