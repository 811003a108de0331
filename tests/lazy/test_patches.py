"""Other libraries are patched only while code runs that needs it, and torch's global hooks are never used."""

import threading
from contextlib import nullcontext

import albumentations as A
import cv2
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from torch.nn.modules import module
from torchvision import transforms as v1
from torchvision.transforms import _functional_pil, v2

import tilestream as ts
from tests.lazy.support import seed_all
from tests.support.pictures import photo, same, store
from tilestream._transforms import stepping

OWNERS = [Image, ImageOps, cv2, v1.functional, v2.functional, _functional_pil, v2.Transform, torch.nn.Module]
OWNERS += [A.BasicTransform, A.Compose, A.core.transforms_interface]


def functions():
    return {(owner, name): own for owner in OWNERS for name, own in vars(owner).items() if callable(own)}


ORIGINALS = functions()


def patches():
    """The names of what is not the libraries' own just now."""
    assert not module._global_forward_pre_hooks and not module._global_forward_hooks
    now = functions()
    return {key[1] for key in now.keys() | ORIGINALS.keys() if now.get(key) is not ORIGINALS.get(key)}


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    sample = {"images": photo(520, 540), "objects": ts.Objects([[60, 50, 430, 390], [0, 0, 9, 9]], ["a", "b"])}
    return store([sample], tmp_path_factory.mktemp("patches") / "store")[[0] * 4]


def passes(ds, function):
    return [
        ds.pytorch(2, transform=function, num_workers=0),
        ds.pytorch(2, collate_fn=lambda samples: list(map(function, samples)), num_workers=0),
        ds.pytorch(2, crop=64, batch_transform=function),
        map(ds.torch_dataset(transform=function).__getitem__, range(2)),
    ]


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched_between_batches_or_after_an_error(ds, fails):
    seen = []

    def function(sample):
        seen.append(patches())
        return 1 / (not fails)

    for batches in passes(ds, function):
        seen.clear()
        with pytest.raises(ZeroDivisionError) if fails else nullcontext():
            for _ in batches:
                assert not patches()
        assert "__call__" in seen[0] and not patches()


def test_threads_that_overlap_keep_the_patches_until_the_last_has_left(ds):
    inside, first_left, seen = threading.Event(), threading.Event(), []

    def second(sample):
        inside.set()
        first_left.wait(60)
        seen.append(patches())
        return 0

    thread = threading.Thread(target=ds.torch_dataset(transform=second).__getitem__, args=(0,))
    ds.torch_dataset(transform=lambda _: thread.start() or inside.wait(60))[0]
    first_left.set()
    thread.join()
    assert {"fromarray", "__call__"} <= seen[0] and not patches()


FLIP, CROP = v2.RandomHorizontalFlip(), v2.RandomCrop(40)
STOCK = {
    "v2": ("tensor", v2.Compose([FLIP, v2.Pad(3), v2.RandomApply([v2.RandomCrop(90)]), CROP, v2.ToPureTensor()])),
    "v2, nested": ("tensor", v2.RandomOrder([torch.nn.Sequential(FLIP, CROP), v2.RandomChoice([FLIP, v2.Pad(1)])])),
    "v2, detection": ("pil", v2.Compose([FLIP, v2.ToImage(), CROP, v2.SanitizeBoundingBoxes()])),
    "v2, to PIL": ("tensor", v2.Compose([v2.ToPILImage(), FLIP, v2.PILToTensor(), CROP])),
    "v1": ("pil", v1.Compose([v1.RandomVerticalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.2), v1.RandomCrop(40)])),
    "v1, to PIL": ("tensor", v1.Compose([v1.ToPILImage(), v1.RandomCrop(40), v1.PILToTensor()])),
    "timm": ("pil", timm.data.create_transform(40, is_training=True)),
}


@pytest.mark.parametrize("name", STOCK)
def test_stepping_through_a_pipeline_gives_and_reads_what_a_function_that_calls_it_does(bench, ds, name):
    image_type, pipeline = STOCK[name]
    assert not stepping.needs_bridges(pipeline, image_type == "tensor")

    def run(function):
        bench.calls.clear()
        options = {"transform": function} if "v2" in name else {"transform": {"images": function}, "fields": ["images"]}
        seed_all(0)
        return ds.torch_dataset(image_type=image_type, **options).__getitems__(range(4)), bench.regions

    (stepped, regions), (called, expected) = run(pipeline), run(lambda value: pipeline(value))
    assert same(stepped, called) and regions == expected and regions


@pytest.mark.parametrize("image_type", ["tensor", "pil"])
def test_a_stock_pipeline_runs_with_nothing_patched(ds, image_type):
    step, seen = v2.RandomCrop(40), []
    step.register_forward_pre_hook(lambda *_: seen.append(patches()))
    pipeline = v2.Compose([FLIP, v2.ToImage(), v2.RandomApply([step], 1), v2.SanitizeBoundingBoxes()])
    list(ds.pytorch(2, transform=pipeline, image_type=image_type, num_workers=0))
    list(ds.pytorch(2, crop=64, batch_transform=step))
    ds.torch_dataset(transform=pipeline, image_type=image_type)[0]
    assert seen == [set()] * 7


@pytest.mark.parametrize(
    "pipeline",
    [
        v1.Compose([v1.Pad(3), v1.RandomCrop(40)]),
        v1.Compose([v1.RandomVerticalFlip(), v1.RandomCrop(40, 3)]),
        v1.Compose([v1.RandomApply([v1.Grayscale()], 1), v1.RandomCrop(40)]),
    ],
)
def test_stock_steps_that_pillow_gives_no_hook_for_still_read_only_their_crop(bench, ds, pipeline):
    ds.torch_dataset(transform=pipeline, image_type="pil", fields=["images"])[0]
    assert 0 < bench.pixels_read <= 40 * 40 and not patches()


def test_a_container_keeps_its_hooks_and_a_compiled_one_its_objects(tmp_path):
    ds = store([{"images": photo(60, 60), "objects": ts.Objects([[5, 5, 55, 55]], ["a"])}], tmp_path / "store")
    for hooked in (torch.nn.Sequential(v2.RandomCrop(40)), v2.Compose([v2.RandomCrop(40)]), v2.RandomCrop(40)):
        hooked.register_forward_hook(lambda module, inputs, output: output.float())
        (batch,) = ds.pytorch(fields=["images"], transform={"images": hooked}, num_workers=0)
        assert batch["images"].dtype == torch.float32
    compiled = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(40)])
    compiled.compile(disable=True)
    (batch,) = ds.pytorch(transform=compiled, num_workers=0)
    assert batch["objects"][0]["visibility"].item() < 1
