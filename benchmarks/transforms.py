"""Crops written inside a transform, and resized crops, beside a DataLoader that decodes whole files."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.io import decode_image
from torchvision.transforms import v2

import tilestream as ts
from tilestream._common import cores

from .baseline import beside
from .measuring import arguments, epoch_rate, medians, stored, table

EPOCH = 1280


def by_hand(image: torch.Tensor) -> torch.Tensor:
    top, left = random.randint(0, image.shape[1] - 224), random.randint(0, image.shape[2] - 224)
    return image[:, top : top + 224, left : left + 224]


def whole_files(paths: list[Path]) -> torch.Tensor:
    return torch.stack([by_hand(decode_image(str(path))).clone() for path in paths])


def fidelity(ds: ts.Dataset, paths: list[Path]) -> list[float]:
    """The PSNR of resized crops against torchvision's antialiased resize of the whole decoded photo."""
    found = []
    for i, path in enumerate(paths):
        image = decode_image(str(path))
        batch = next(iter(ds[[i] * 25].pytorch(25, crop=ts.RandomResizedCrop(224), seed=i)))
        for box, crop in zip(batch["box"].tolist(), batch["images"], strict=True):
            error = (v2.functional.resized_crop(image, *box, [224, 224]).float() - crop).square().mean()
            found.append(float(10 * torch.log10(255**2 / error)))
    return found


WAYS: dict[str, dict[str, Any]] = {
    "`crop=224`": {"crop": 224},
    "a slice written in a transform": {"transform": {"images": by_hand}},
    "`v2.Compose([ToImage(), RandomHorizontalFlip(), RandomCrop(224)])`": {
        "transform": v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.RandomCrop(224)])
    },
    "`crop=RandomResizedCrop(224)`": {"crop": ts.RandomResizedCrop(224)},
}


def rates_of(folder: Path) -> dict[str, float]:
    """Of each way's second epoch, when its workers are running."""
    ds = ts.open(folder)
    repeated = ds[np.arange(EPOCH) % len(ds)]
    loaders = ((name, repeated.pytorch(**way)) for name, way in WAYS.items())
    return {name: [epoch_rate(loader, len(repeated)) for _ in range(2)][-1] for name, loader in loaders}


def main() -> None:
    options = arguments(__doc__, photos=True, baseline=True)
    paths = sorted((options.photos / "aerial").glob("*.jpg"))
    ds = stored(options.work / "aerial.zarr", paths)
    if options.baseline:
        rows = beside(options.baseline, "transforms.rates_of", options.work / "aerial.zarr", rounds=3)
        return table(["way", "crops a second", "baseline", "ratio"], rows)
    plain = DataLoader(paths * 8, 4, collate_fn=whole_files, num_workers=cores(), persistent_workers=True)
    repeated = ds[np.arange(EPOCH) % len(ds)]
    measurements = {"DataLoader, whole files with torchvision": partial(epoch_rate, plain, 8 * len(paths))}
    measurements |= {name: partial(epoch_rate, repeated.pytorch(**way), len(repeated)) for name, way in WAYS.items()}
    rates = medians(measurements, 3)
    base = next(iter(rates.values()))
    table(["way", "crops a second", "ratio"], [[name, f"{r:,.0f}", f"{r / base:.0f}"] for name, r in rates.items()])
    psnr = fidelity(ds, paths)
    print(f"PSNR of {len(psnr)} resized crops: mean {np.mean(psnr):.1f} dB, least {min(psnr):.1f} dB")


if __name__ == "__main__":
    main()
