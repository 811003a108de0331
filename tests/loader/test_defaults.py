"""What padding, aiming and `device=` do when nothing more is said, and a program that ends in mid-pass."""

import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from torchvision.transforms import v2

import tilestream as ts
from tests.support.pictures import noise, store


def heights(folder, nodata, dtype):
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata), True)]
    tifffile.imwrite(path := folder / f"{nodata}.tif", np.full((40, 50), 700, dtype), extratags=tags)
    return path


@pytest.mark.parametrize("options", [{}, {"transform": dict, "num_workers": 0}])
def test_each_image_is_padded_with_its_own_no_data_value(tmp_path, options):
    ds = store([heights(tmp_path, own, "float32") for own in (-9999, np.nan, None)], tmp_path / "store")

    def corners(crop):
        (batch,) = ds.pytorch(crop=crop, shuffle=False, **options)
        assert (batch["images"][:, 0, 16, 16] == 700).all()
        return batch["images"][:, 0, -1, -1]

    padded = ts.CenterCrop(64, pad=True)
    for crop in (padded, ts.RandomCrop(64, pad=True), v2.Compose([padded, ts.Resize(40)])):
        np.testing.assert_equal(corners(crop).numpy(), [-9999, np.nan, 0])
    for crop in (ts.RandomCrop(64, pad=True, fill=0), v2.CenterCrop(64)):
        assert corners(crop).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("ids", "dtype", "aimed"),
    [([1, 255], "u1", [1]), ([255], "u1", [255]), ([3, 65535], "u2", [3]), ([254, 255, 256], "u2", [254, 255, 256])],
)
def test_the_ignore_id_is_no_target_unless_it_is_a_class(tmp_path, ids, dtype, aimed):
    mask = np.zeros((16, 64), dtype)
    mask[4, 4 : 16 * len(ids) : 16] = ids
    ds = store([{"images": noise(16, 64), "masks": mask}], tmp_path / "store")
    stored = ds.masks[0][4, 4::16][: len(ids)].tolist()
    (batch,) = ds.pytorch(crop=ts.RandomCrop(4, on="masks"), crops_per_image=32)
    assert batch["masks"].int().amax((1, 2)).unique().tolist() == stored[: len(aimed)]
    assert len(ds.grid(16, on="masks")) == len(aimed) and len(ds.grid(16, on="masks", classes=stored[-1:])) == 1


class Moving:
    def __init__(self, images):
        self.images = images

    def to(self, device):
        return Moving(self.images.to(device))


class MovingInPlace(Moving):
    def to(self, device):
        self.images = self.images.to(device)


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("kind", [Moving, MovingInPlace, SimpleNamespace, namedtuple("Named", "images")])
def test_batches_of_the_users_own_classes_are_moved(tiny, kind, device):
    def collate(samples):
        return {"inner": [kind(images=torch.stack([own["images"] for own in samples]))]}

    (batch,) = next(iter(tiny.pytorch(2, collate_fn=collate, device=device, num_workers=0)))["inner"]
    assert type(batch) is kind and batch.images.device.type == device


def test_a_program_that_ends_in_mid_pass_says_nothing(tmp_path):
    store([noise(8, 8, 3)] * 40, tmp_path / "store")
    program = """
import os, sys, tilestream as ts
os.passes = [iter(ts.open(sys.argv[1]).pytorch(2, transform=own, num_workers=1)) for own in (None, dict)]
os.modules = dict(sys.modules)  # so that the passes outlive the globals of tilestream's modules
list(map(next, os.passes))
"""
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "store"], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
