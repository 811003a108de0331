"""Lazy images in a loader: what is read and when, and what the user is told."""

import multiprocessing
import warnings
from dataclasses import dataclass

import albumentations as A
import cv2
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support.pictures import jpeg, noise, photo, psnr, reference, same, store
from tilestream._host import cores

FILE = jpeg(photo(1500, 2000), 6, quality=92)
PICTURE = Image.fromarray(reference(FILE))
TENSOR = v1.functional.pil_to_tensor(PICTURE)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return store([FILE], tmp_path_factory.mktemp("large") / "store")


def share_read(loader):
    return loader.stats["bytes"] / loader.stats["samples"] / len(FILE)


def whole_read_warnings(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("image_type", "pipeline"),
    [
        ("tensor", v1.Compose([v1.ToPILImage(), v1.RandomCrop(64), v1.ToTensor()])),
        ("pil", v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.2), v1.RandomCrop(64)])),
        ("pil", timm.data.create_transform(64, is_training=True)),
        ("pil", timm.data.create_transform(64)),
        ("pil", models.ResNet50_Weights.DEFAULT.transforms(crop_size=64, resize_size=70)),
        ("tensor", models.ResNet50_Weights.DEFAULT.transforms(crop_size=64, resize_size=70)),
        ("numpy", A.Compose([A.HorizontalFlip(), A.RandomCrop(64, 64), A.RandomBrightnessContrast(p=1)])),
        ("numpy", A.Compose([A.SmallestMaxSize(80, interpolation=cv2.INTER_AREA), A.CenterCrop(64, 64)])),
    ],
)
def test_libraries_pipelines_read_a_small_part(large, image_type, pipeline):
    loader = large.pytorch(1, transform=pipeline, image_type=image_type, crops_per_image=4, num_workers=1)
    assert all(batch["images"].numel() == 3 * 64 * 64 for batch in loader) and share_read(loader) < 0.1


@pytest.mark.parametrize("image_type", ["tensor", "pil"])
def test_a_models_own_preprocessing_is_close_to_that_of_the_file(large, image_type):
    pipeline = models.ResNet50_Weights.DEFAULT.transforms(mean=[0] * 3, std=[1 / 255] * 3)
    (found,) = next(iter(large.pytorch(transform=pipeline, image_type=image_type, num_workers=0)))["images"]
    assert psnr(found, pipeline(PICTURE if image_type == "pil" else TENSOR)) >= 35


@pytest.mark.parametrize("transform", [None, {"images": lambda image: image.flip(-1).flip(-1)}])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_collate_fn_that_crops(large, transform, num_workers):
    def collate(samples):
        return torch.stack([sample["images"][:, 900:964, 30:94] for sample in samples]) / 255

    loader = large[[0] * 4].pytorch(2, transform=transform, collate_fn=collate, num_workers=num_workers)
    assert same(list(loader), [TENSOR[None, :, 900:964, 30:94].repeat(2, 1, 1, 1) / 255] * 2)
    assert share_read(loader) < 0.1


def test_torchs_own_collate_fn_takes_crops(large):
    crop = {"images": lambda image: image[:, :64, :64]}
    loader = large[[0, 0]].pytorch(2, transform=crop, collate_fn=torch.utils.data.default_collate, num_workers=0)
    (images,) = [batch["images"] for batch in loader]
    assert type(images) is torch.Tensor and torch.equal(images[1], TENSOR[:, :64, :64]) and share_read(loader) < 0.1


@dataclass(frozen=True, slots=True)
class Views:
    crops: list


@dataclass(frozen=True, slots=True)
class NamedViews(Views):
    name: str = ""


@pytest.mark.parametrize("holder", [Views, NamedViews])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_images_in_the_users_own_objects_come_back_real(large, holder, num_workers):
    loader = large.pytorch(transform=lambda sample: holder([sample["images"][:, :8, :8]]), num_workers=num_workers)
    ((views,),) = loader
    assert type(views.crops[0]) is torch.Tensor and torch.equal(views.crops[0], TENSOR[:, :8, :8])


@pytest.mark.parametrize("channels", [2, 4])
def test_a_leading_resize_of_a_picture_with_alpha_is_pillows(tmp_path, channels):
    pixels, pipeline = noise(300, 280, channels), v1.Compose([v1.Resize(64), v1.PILToTensor()])
    (batch,) = store([pixels], tmp_path / "store").pytorch(transform=pipeline, image_type="pil", num_workers=0)
    assert torch.equal(batch["images"][0], pipeline(Image.fromarray(pixels)))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize(
    ("image_type", "transform", "operation", "fix"),
    [
        ("pil", v1.Compose([v1.RandomRotation((5, 9)), v1.RandomCrop(8)]), "in RandomRotation", "Crop before it"),
        ("tensor", {"images": lambda image: image.roll(1)[:, :8, :8]}, "because of roll", "crop="),
        ("numpy", {"images": lambda image: image[:8, :8]}, "image_type='numpy'", "image_type='lazy'"),
        ("numpy", A.Compose([A.Blur(p=1), A.RandomCrop(8, 8)]), "because of Blur", "Crop before it"),
        ("lazy", {"images": lambda image: np.asarray(image)[:8, :8]}, "conversion to an array", "crop="),
        (
            "tensor",
            v2.Resize(99, v2.InterpolationMode.BICUBIC, antialias=False),
            "in Resize",
            "Resize with antialiasing",
        ),
        ("pil", {"images": lambda image: np.array(image.resize((500, 666)))}, "a quarter", "Crop"),
    ],
)
def test_one_warning_names_what_reads_whole_images(large, image_type, transform, operation, fix, num_workers):
    loader = large[[0, 0]].pytorch(1, transform=transform, image_type=image_type, num_workers=num_workers)
    (text,) = whole_read_warnings(loader)
    assert "whole" in text and operation in text and fix in text


def test_there_is_no_warning_for_whole_images_that_are_small_or_wanted(large, pair):
    assert whole_read_warnings(pair.pytorch(transform=v2.RandomRotation(9), num_workers=0)) == []
    assert whole_read_warnings(large.pytorch(transform=v2.RandomHorizontalFlip(1), num_workers=0)) == []


def test_a_transform_that_fails_ran_once_and_read_nothing(large):
    calls = []
    loader = large.pytorch(transform=lambda sample: calls.append(1) or sample["imgaes"], num_workers=0)
    with pytest.raises(KeyError, match="imgaes"):
        list(loader)
    assert calls == [1] and loader.stats["bytes"] < 0.05 * len(FILE)


@pytest.mark.parametrize(
    ("image_type", "pipeline"),
    [("pil", v1.Compose([v1.RandomHorizontalFlip(1), v1.ToTensor()])), ("tensor", v2.RandomHorizontalFlip(1))],
)
def test_a_librarys_pipeline_is_applied_to_each_view(large, image_type, pipeline):
    batch = next(iter(large.pytorch(crop=[64, 32], transform=pipeline, image_type=image_type, num_workers=0)))
    for (view,), (box,) in zip(batch["images"], batch["box"], strict=True):
        top, left, height, width = box.tolist()
        expected = TENSOR[:, top : top + height, left : left + width].flip(-1)
        assert torch.equal(view, expected / 255 if image_type == "pil" else expected)


def test_a_batchs_windows_are_fetched_together(bench):
    pipeline = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(32), v2.ToDtype(torch.float32, scale=True)])
    list(bench.dataset[[0] * 8].pytorch(8, transform=pipeline, fields=["images"], num_workers=0))
    assert [(midway, len(regions)) for midway, regions in bench.calls] == [(False, 8)]


def test_a_transform_that_waits_for_the_network_gets_more_processes_or_says_so(s3):
    ds = store([noise(300, 300, 3)], s3)[[0] * 24]
    s3.proxy.delay(0.05)

    def run(num_workers):
        before = len(multiprocessing.active_children())
        options = {"transform": lambda sample: sample["images"][:, :9, :9].max() + torch.rand(())}
        with ds.pytorch(4, num_workers=num_workers, shuffle_buffer_mb=12 * (cores() + 2), **options) as loader:
            return list(loader), len(multiprocessing.active_children()) - before, loader.stats.verdict

    fixed, grown = run(1), run(None)
    assert same(fixed[0], grown[0]) and fixed[1] == 1 and grown[1] == cores() + 2
    assert "needs pixels midway" in fixed[2] and "num_workers" in fixed[2]
