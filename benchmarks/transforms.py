"""Transforms as people write them, beside the same code in a DataLoader on whole files, from disk and from S3.

With --baseline they run from disk beside that checkout instead. --only takes a regular expression.
"""

import io
import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
import s3fs
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_image

import tilestream as ts
from tests.support.proxy import Proxy
from tests.support.s3_server import S3Server, isolate_from_aws, options_for

from .baseline import ROOT, beside, compile_kernels
from .compare.job import CORES
from .measuring import arguments, epoch_rate, medians, stored, table
from .transform_forms import FORMS, FROM_S3, Form, in_function

EPOCH, FILES, BATCH, ROUNDS, LATENCY = 1280, 32, 32, 3, 0.03
DECODERS: dict[str, Callable[[bytes], Any]] = {
    "tensor": lambda data: decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8)),
    "pil": lambda data: Image.open(io.BytesIO(data)),
    "numpy": lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB),
}


class Files(torch.utils.data.Dataset):
    def __init__(self, names: list[Any], read: Callable[[Any], bytes], form: Form) -> None:
        self.names, self.read, self.decode = names, read, DECODERS.get(form.image_type, DECODERS["numpy"])
        takes_keywords = isinstance(form.transform, A.Compose)
        self.transform = in_function(form.transform) if takes_keywords else form.transform or (lambda image: image)

    def __len__(self) -> int:
        return FILES

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.decode(self.read(self.names[index % len(self.names)])))


def loader(ds: ts.Dataset, form: Form, batch_size: int = BATCH) -> Any:
    if form.downsample:
        return ds.downsample(form.downsample).pytorch(batch_size, fields=["images"], crop=224)
    collate = form.collate_fn and (lambda samples: form.collate_fn([sample["images"] for sample in samples]))
    transform = form.transform and {"images": form.transform}
    return ds.pytorch(
        batch_size, fields=["images"], transform=transform, image_type=form.image_type, collate_fn=collate
    )


def kilobytes(ds: ts.Dataset, form: Form) -> float:
    """Of one sample a batch, since a batch's crops of the same photo would share their reads."""
    with loader(ds[np.arange(256) % len(ds)], form, 1) as single:
        epoch_rate(single, 1)
        return single.stats["bytes"] / single.stats["samples"] / 1000


def own_store(work: Path, paths: list[Path]) -> ts.Dataset:
    """An earlier release may not read this one's format."""
    return stored(work / ("aerial.zarr" if ROOT in Path(ts.__file__).parents else "aerial-baseline.zarr"), paths)


def alone(work: Path, paths: list[Path], names: list[str]) -> dict[str, float]:
    compile_kernels()
    cv2.setNumThreads(0)
    ds, found = own_store(work, paths), {}
    for name in names:
        found[f"{name}: KB a sample"] = kilobytes(ds, FORMS[name])
        with loader(ds[np.arange(EPOCH // 2) % len(ds)], FORMS[name]) as ours:
            list(zip(range(CORES), ours, strict=False))  # so that the workers have started
            found[f"{name}: samples a second"] = epoch_rate(ours, EPOCH // 2)
    return found


def row(name: str, ds: ts.Dataset, files: Files, workers: int) -> list[str]:
    """Both run one epoch first, so that their workers have started."""
    form = FORMS[name]
    plain = DataLoader(files, 2, num_workers=workers, persistent_workers=True, collate_fn=form.collate_fn)
    with loader(ds[np.arange(EPOCH) % len(ds)], form) as ours:
        rates = {"ours": partial(epoch_rate, ours, EPOCH), "files": partial(epoch_rate, plain, FILES)}
        medians(rates, 1)
        rate, base = medians(rates, ROUNDS).values()
    return [name, f"{kilobytes(ds, form):.0f}", f"{rate:,.0f}", f"{rate / base:.0f}"]


def from_s3(paths: list[Path], names: list[str]) -> list[list[str]]:
    isolate_from_aws()
    with S3Server() as server, Proxy(server.port) as proxy:
        options = options_for(proxy.endpoint)
        connect = cache(lambda process: s3fs.S3FileSystem(**options, skip_instance_cache=True))
        ds = ts.ingest(paths, f"{server.url}/store", storage_options=options, progress=False)
        urls = [f"{server.url}/files/{path.name}" for path in paths]
        connect(os.getpid()).pipe(dict(zip(urls, map(Path.read_bytes, paths), strict=True)))
        proxy.delay(LATENCY)
        files = partial(Files, urls, lambda url: connect(os.getpid()).cat_file(url))
        return [row(name, ds, files(FORMS[name]), 2 * CORES) for name in names]


def main() -> None:
    options = arguments(__doc__, photos=True, baseline=True, only=True)
    cv2.setNumThreads(0)
    paths = sorted((options.photos / "aerial").glob("*.jpg"))
    names = [name for name in FORMS if re.search(options.only, name)]
    if options.baseline:
        rows = beside(options.baseline, "transforms.alone", options.work, paths, names, rounds=2)
        return table(["from disk", "this version", "baseline", "ratio"], rows)
    ds = own_store(options.work, paths)
    header = ["KB a sample", "samples a second", "times whole files"]
    table(["from disk", *header], (row(name, ds, Files(paths, Path.read_bytes, FORMS[name]), CORES) for name in names))
    if names := [name for name in names if name in FROM_S3]:
        table(["from S3", *header], from_s3(paths, names))


if __name__ == "__main__":
    main()
