"""Small PNGs: an epoch from the memory cache beside a DataLoader on the files, and the requests that S3 gets."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_image

import tilestream as ts
from tests.support.proxy import Proxy
from tests.support.s3_server import S3Server, isolate_from_aws, options_for
from tilestream._host import cores

from .measuring import arguments, epoch_rate, medians, stored, table

COUNT, BATCH = 50_000, 256


def make_pngs(photo: Path, folder: Path) -> list[Path]:
    paths = [folder / f"{i * 100 // COUNT:02}" / f"{i:05}.png" for i in range(COUNT)]
    if not paths[-1].exists():
        pixels = np.asarray(Image.open(photo).reduce(4))
        corners = np.random.default_rng(0).integers(np.array(pixels.shape[:2]) - 32, size=(COUNT, 2))
        for path, (y, x) in zip(paths, corners, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[y : y + 32, x : x + 32]).save(path)
    return paths


def decode_files(paths: list[str]) -> torch.Tensor:
    return torch.stack(list(map(decode_image, paths)))


def main() -> None:
    options = arguments(__doc__, photos=True)
    paths = make_pngs(min((options.photos / "aerial").glob("*.jpg")), folder := options.work / "pngs")
    ds = stored(options.work / "pngs.zarr", folder)
    cached = ts.open(options.work / "pngs.zarr", memory_cache_mb=256)
    cached.warm_cache(progress=False)
    workers = {"num_workers": cores(), "persistent_workers": True}
    loaders = {
        "DataLoader, files with torchvision": DataLoader(
            list(map(str, paths)), BATCH, True, collate_fn=decode_files, **workers
        ),
        "tilestream from disk": ds.pytorch(BATCH),
        "tilestream from the memory cache": cached.pytorch(BATCH),
    }
    rates = medians({name: partial(epoch_rate, loader, COUNT) for name, loader in loaders.items()}, 3)
    base = next(iter(rates.values()))
    table(["loader", "images a second", "ratio"], [[name, f"{r:,.0f}", f"{r / base:.1f}"] for name, r in rates.items()])

    isolate_from_aws()
    with S3Server() as server, Proxy(server.port) as proxy:
        url, storage = f"{server.url}/pngs", options_for(proxy.endpoint)
        ts.ingest(folder, url, storage_options=storage, progress=False)
        rows = []
        for name, buffer, cache in [
            ("8 MB", 8, 0),
            ("32 MB", 32, 0),
            ("256 MB", 256, 0),
            ("256 MB and a cache", 256, 200),
        ]:
            proxy.reset()
            loader = ts.open(url, storage_options=storage, memory_cache_mb=cache).pytorch(shuffle_buffer_mb=buffer)
            gets = []
            for _ in range(2):
                epoch_rate(loader, COUNT)
                gets.append(proxy.traffic(clear=True).requests.get("GET", 0))
            rows.append([name, *(f"{count / COUNT:.3f}" for count in gets)])
    table(["buffer", "GETs an image, first epoch", "second epoch"], rows)


if __name__ == "__main__":
    main()
