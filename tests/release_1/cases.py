"""What is asked of the first release and of every later one, through the public API only.

Fresh epochs are only pinned where they are a full shuffle. Left out on purpose, since the first release had them wrong:
a fresh epoch of a sampler with `crops_per_image`, two resizes in a row, and resizes by nearest neighbour.
"""

import atexit
import hashlib
import random
import shutil
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torchvision import transforms as v1
from torchvision.transforms import v2

import tilestream as ts

HERE = Path(__file__).parent
ARCHIVE = HERE.parent / "format" / "release-1.tar.xz"
"""Stores that the first release wrote. A saved state names its store, so these are never written again."""


def pattern(height, width, channels, seed):
    """Smooth, yet no shift, flip or turn of it is the same."""
    y, x, c = np.indices((height, width, channels))
    waves = abs((3 * y + 5 * x + 70 * c + 37 * seed) % 300 - 150) + abs((7 * y - 2 * x * (c + 1)) % 200 - 100)
    return waves.astype(np.uint8)


def array_samples():
    """The samples of arrays.zarr: zstd tiles, and a second field of another dtype at half the size."""
    for i, (height, width) in enumerate([(40, 70), (66, 34), (32, 32), (48, 50), (36, 96)]):
        deep = pattern(height // 2, width // 2, 2, i).astype(np.uint16) * 200
        yield {"images": pattern(height, width, 3, i), "other_images": deep, "labels": [["a"], ["a", "b"], []][i % 3]}


@cache
def unpacked():
    folder = Path(tempfile.mkdtemp(prefix="tilestream-release-1-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def stored(name):
    """photos: JPEG tiles in all orientations, with masks. wide: has overviews. tiny: 10,000 in 100 sorted classes."""
    return ts.open(unpacked() / f"{name}.zarr")


VIEWS = {
    "part": lambda: stored("photos").split(0.75, 0.25, seed=1)[0],
    "slice": lambda: stored("photos")[1::2],
    "grid": lambda: stored("photos")[5:7].grid(48, stride=40),
    "twice": lambda: ts.concat([stored("photos")[:3], stored("photos")[[7, 0]]]),
    "thousand": lambda: stored("tiny")[3000:4000],
    "skewed": lambda: stored("tiny")[80:203],
}


def dataset(name):
    return VIEWS[name]() if name in VIEWS else stored(name)


class DrawingSampler:
    """Depends on the epoch that it is told, and on the seed of Python's generator."""

    def __len__(self):
        return 9

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch, *(int(8 * random.random()) for _ in range(8))])


def own_box(index, size, rng):
    return int(rng.random() * (size[0] - 20)), index, 20, 24


def draws():
    return torch.tensor([int(1e6 * value) for value in (random.random(), np.random.rand(), torch.rand(()).item())])


def with_draws(sample):
    return {"index": sample["index"], "box": torch.tensor(sample["box"]), "seed": sample["seed"], "draws": draws()}


def with_batch_draws(batch):
    return {**batch, "batch_draws": draws()}


def own_slice(sample):
    top, left = int(20 * random.random()), int(20 * random.random())
    return {"index": sample["index"], "images": sample["images"][:, top : top + 30, left : left + 30].flip(-1)}


SEEDED = {"crop": 8, "transform": with_draws, "batch_transform": with_batch_draws, "num_workers": 0}

EPOCHS = {
    "whole images": ("photos", {}),
    "unshuffled": ("photos", {"crop": 40, "shuffle": False}),
    "random crops": ("photos", {"crop": 40}),
    "another seed": ("photos", {"crop": (33, 47), "seed": 2**40 + 1}),
    "centre crops": ("photos", {"crop": ts.CenterCrop((31, 44))}),
    "padded crops": ("photos", {"crop": ts.RandomCrop(80, pad=True, fill=7, mask_fill=9)}),
    "padded centre crops": ("photos", {"crop": ts.CenterCrop(81, pad=True, fill=7, mask_fill=9)}),
    "torchvision's padding": ("photos", {"crop": v2.RandomCrop(50, padding=(4, 9), fill=3)}),
    "a chain of crops": ("photos", {"crop": v1.Compose([v1.CenterCrop(48), v1.RandomCrop(20)])}),
    "own boxes": ("photos", {"crop": own_box}),
    "several views": ("photos", {"crop": [24, 24, ts.CenterCrop(16)]}),
    "crops per image": ("photos", {"crop": 24, "crops_per_image": 3}),
    "drop last": ("photos", {"crop": 24, "drop_last": True}),
    "rank 0 of 3": ("photos", {"crop": 24, "rank": 0, "world_size": 3}),
    "rank 2 of 3": ("photos", {"crop": 24, "rank": 2, "world_size": 3}),
    "rank 1 of 2, crops per image": ("photos", {"crop": 24, "crops_per_image": 2, "rank": 1, "world_size": 2}),
    "listed indices": ("photos", {"crop": 24, "sampler": [5, 3, 3, 3, 0]}),
    "balanced": ("skewed", {"crop": 2, "sampler": "balanced", "batch_size": 50}),
    "own sampler": ("photos", {"crop": 24, "sampler": DrawingSampler(), "rank": 1, "world_size": 2}),
    "torch's sampler": ("photos", {"crop": 24, "sampler": RandomSampler(range(8))}),
    "distributed sampler": ("photos", {"crop": 24, "sampler": DistributedSampler(range(8), 2, 1)}),
    "windows": ("grid", {"crop": 40}),
    "joined views": ("twice", {"crop": 40}),
    "zstd, whole": ("arrays", {}),
    "zstd, two sizes": ("arrays", {"crop": 22, "crops_per_image": 2}),
    "zstd, padded": ("arrays", {"crop": ts.CenterCrop(60, pad=True, fill=5)}),
    "a thousand tiny samples": ("thousand", {"crop": 2, "batch_size": 256}),
    "seeds of transforms": ("photos", SEEDED),
    "a slice in a transform": ("photos", {"transform": own_slice, "fields": ["images"], "num_workers": 0}),
    "a crop that leads a transform": (
        "photos",
        {"transform": v2.Compose([v2.RandomCrop(30), v2.RandomHorizontalFlip()]), "num_workers": 0},
    ),
}

STATES = {
    # The dataset, the loader's options, the batches taken before saving, and the options that differ on resuming.
    "photos": ("photos", {"crop": 24, "crops_per_image": 3, "seed": 5}, 2, {"seed": 0}),
    "unshuffled": ("photos", {"crop": 24, "shuffle": False}, 1, {}),
    "at the end of an epoch": ("photos", {"crop": 24}, 3, {}),
    "zstd": ("arrays", {"crop": 22, "crops_per_image": 2}, 1, {}),
    "a split": ("part", {"crop": 24}, 1, {}),
    "a slice": ("slice", {"crop": 24}, 1, {}),
    "windows": ("grid", {"crop": 24}, 1, {}),
    "joined views": ("twice", {"crop": 24}, 1, {}),
    "seeds of transforms": ("photos", SEEDED, 1, {}),
    "own sampler": ("photos", {"crop": 24, "sampler": DrawingSampler()}, 1, {}),
    "a sampler, crops per image": ("photos", {"crop": 24, "sampler": [5, 3, 3, 0, 7], "crops_per_image": 4}, 2, {}),
    "balanced, crops per image": ("photos", {"crop": 24, "sampler": "balanced", "crops_per_image": 2}, 1, {}),
    "rank 0 of 2": ("photos", {"crop": 24, "crops_per_image": 3, "rank": 0, "world_size": 2}, 1, {}),
    "rank 1 of 2": ("photos", {"crop": 24, "crops_per_image": 3, "rank": 0, "world_size": 2}, 1, {"rank": 1}),
    "runs": ("tiny", {"crop": 2, "batch_size": 200}, 31, {}),
    "runs, crops per image": ("tiny", {"crop": 2, "batch_size": 500, "crops_per_image": 4}, 77, {}),
    "runs, rank 0 of 2": ("tiny", {"crop": 2, "batch_size": 200, "rank": 0, "world_size": 2}, 16, {}),
    "runs, rank 1 of 2": ("tiny", {"crop": 2, "batch_size": 200, "rank": 0, "world_size": 2}, 16, {"rank": 1}),
    "runs, from 2 ranks to 3": (
        "tiny",
        {"crop": 2, "batch_size": 200, "rank": 0, "world_size": 2},
        16,
        {"batch_size": 333, "rank": 2, "world_size": 3},
    ),
}

SPLITS = {
    "fractions": ("photos", (0.75, 0.25), {}),
    "counts": ("photos", (3, 3, 2), {"seed": 9}),
    "stratified": ("photos", (0.5, 0.5), {"seed": 1, "stratify": "labels"}),
    "stratified by the rarest label": ("arrays", (0.6, 0.4), {"stratify": "labels"}),
    "of a view": ("skewed", (0.7, 0.2, 0.1), {"seed": 3, "stratify": "labels"}),
    "large": ("tiny", (0.8, 0.1, 0.1), {"seed": 2}),
    "large, stratified": ("tiny", (0.9, 0.1), {"seed": 2, "stratify": "labels"}),
}


def loader(ds, options):
    return ds.pytorch(**{"batch_size": 3, **options})


def digest(value):
    """Of values, shapes, dtypes, and how they are nested."""

    def plain(value):
        if isinstance(value, torch.Tensor):
            return str(value.dtype), tuple(value.shape), value.numpy().tobytes()
        return list(map(plain, value)) if isinstance(value, list) else value

    return hashlib.sha256(repr(plain(value)).encode()).hexdigest()[:12]


def summary(batches):
    """A digest for each key of a pass, and its beginning in the clear."""
    batches = list(batches)
    found = {"first indices": batches[0]["index"][:6].tolist()}
    if "box" in batches[0]:
        found["first box"] = np.asarray(batches[0]["box"]).reshape(-1, 4)[0].tolist()
    return found | {key: digest([batch[key] for batch in batches]) for key in sorted(batches[0])}


def epochs(ds, options):
    with loader(ds, options) as passes:
        return [summary(passes), summary(passes)]


def resumed(case, state):
    name, options, _, changed = STATES[case]
    with loader(dataset(name), options | changed) as rest:
        rest.load_state_dict(state)
        return summary(rest)


def split(case):
    name, fractions, options = SPLITS[case]
    parts = [part.indices.tolist() for part in dataset(name).split(*fractions, **options)]
    return [{"count": len(part), "first": part[:6], "all": digest(part)} for part in parts]
