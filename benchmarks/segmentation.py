"""Aimed crops beside uniform ones and beside MONAI's, and the memory that stitching a gigapixel prediction takes."""

import shutil
import time
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import tilestream as ts

from .measuring import arguments, epoch_rate, in_fresh_process, medians, peak_memory, stored, table

SIZE, BATCH, CROPS, COPIES, RARE = 224, 32, 16, 16, 3
SIDES, WINDOW, STRIDE, CLASSES = (12_500, 50_000), 512, 448, 4


def make_mask(photo: Path, path: Path, seed: int) -> Path:
    """Two common classes, and a rare one that covers a two-thousandth."""
    if not path.exists():
        rng, (width, height) = np.random.default_rng(seed), Image.open(photo).size
        mask = Image.new("L", (width, height))
        for own, radius in [(1, 300)] * 12 + [(2, 90)] * 60 + [(RARE, 18)] * 6:
            circle = (rng.uniform(0, width), rng.uniform(0, height), radius)
            ImageDraw.Draw(mask).regular_polygon(circle, 9, rng.uniform(0, 40), own)
        mask.save(path)
    return path


def monai_loader(pairs: list[dict[str, str]], crops: int) -> Iterable[Any]:
    """With the class indices worked out beforehand, which is its fastest way short of holding whole images."""
    from monai import data, transforms

    keys = ["images", "masks"]
    load = transforms.LoadImaged(keys, reader="PILReader", dtype=np.uint8, ensure_channel_first=True)
    index = transforms.ClassesToIndicesd("masks", num_classes=CLASSES, max_samples_per_class=10_000)
    items = [{**pair, "indices": index(load(pair))["masks_cls_indices"]} for pair in pairs]
    crop = transforms.RandCropByLabelClassesd(
        keys, "masks", (SIZE, SIZE), [0, 0, 0, 1], CLASSES, crops, indices_key="indices"
    )
    steps = transforms.Compose([load, crop, transforms.SelectItemsd(keys)])
    return data.DataLoader(data.Dataset(items * 2, steps), batch_size=2, num_workers=2, persistent_workers=True)


def first_batch(folder: Path, crop: Any) -> float:
    started = time.perf_counter()
    with ts.open(folder).pytorch(BATCH, crop=crop) as loader:
        next(iter(loader))
        return time.perf_counter() - started


def crops(photos: Path, work: Path) -> None:
    files = sorted((photos / "aerial").glob("*.jpg"))
    pairs = [{"images": str(f), "masks": str(make_mask(f, work / f"mask-{i}.png", i))} for i, f in enumerate(files)]
    ds = stored(folder := work / "aimed.zarr", pairs * COPIES)
    ways = {
        "uniform": ts.RandomCrop(SIZE),
        "aimed at the rare class": ts.RandomCrop(SIZE, on="masks", classes=[RARE]),
        "aimed at all classes": ts.RandomCrop(SIZE, on="masks"),
        "resized, uniform": ts.RandomResizedCrop(SIZE),
        "resized, aimed at the rare class": ts.RandomResizedCrop(SIZE, on="masks", classes=[RARE]),
    }
    loaders = {name: (ds.pytorch(BATCH, crop=c, crops_per_image=CROPS), len(ds) * CROPS) for name, c in ways.items()}
    rates = medians({name: lambda own=own: epoch_rate(*own) for name, own in loaders.items()}, 9)
    waits = medians({name: lambda crop=crop: first_batch(folder, crop) for name, crop in ways.items()}, 5)
    for count in (1, 4) if find_spec("monai") else ():
        peer = monai_loader(pairs, count)
        name = f"MONAI, {count} a loaded image"
        rates |= medians({name: lambda peer=peer, count=count: epoch_rate(peer, 2 * len(pairs) * count)}, 3)
    rows = []
    for name, rate in rates.items():
        uniform = rates["resized, uniform" if "resized" in name else "uniform"]
        rows.append(
            [name, f"{rate:.0f}", f"{rate / uniform:.3f}", f"{waits[name] * 1000:.0f}" if name in waits else ""]
        )
    table(["crops", "a second", "of uniform", "first batch, ms"], rows)


def stitch(folder: Path) -> tuple[float, int]:
    ds, started = ts.open(folder), time.perf_counter()
    grid = ds.grid(WINDOW, STRIDE)
    scores = np.random.default_rng(0).random((1, CLASSES, 4, 4), np.float32).repeat(32, 2).repeat(32, 3)
    ds.update({"masks": grid.stitch((scores for _ in range(len(grid))), argmax=True)}, progress=False)
    return time.perf_counter() - started, peak_memory()


class Blank:
    dtype = np.dtype(np.uint8)

    def __init__(self, side: int) -> None:
        self.shape = (side, side)

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        return np.broadcast_to(np.uint8(0), self.shape)[window]


def stitching(work: Path) -> None:
    rows = []
    for side in SIDES:
        shutil.rmtree(folder := work / "stitched.zarr", ignore_errors=True)
        ts.ingest([Blank(side)], folder, overviews=False, progress=False)
        seconds, memory = in_fresh_process(stitch, folder)
        scores = side**2 * CLASSES * 4
        rows.append([f"{side:,} x {side:,}", f"{seconds:.0f}", f"{memory / 1e6:.0f}", f"{scores / 1e6:,.0f}"])
    table(["stitched into a store", "seconds", "peak memory, MB", "all scores, MB"], rows)


def main() -> None:
    options = arguments(__doc__, photos=True, only=True)
    if options.only in "crops":
        crops(options.photos, options.work)
    if options.only in "stitching":
        stitching(options.work)


if __name__ == "__main__":
    main()
