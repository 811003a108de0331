"""Boxes are painted into images, and must be found where the batch says."""

import inspect
import os
import warnings
from functools import partial

import albumentations as A
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

import tilestream as ts
from tests.objects.support import NAMES, check, painted, pairs, sample, store

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return store(tmp_path_factory.mktemp("painted") / "store", step=4)


def half_of_the_pairs(firsts, seconds):
    """The black squares of their table, so that each meets half of the others. ALL_PAIRS=1 runs the rest too."""
    step = 1 if os.environ.get("ALL_PAIRS") else 2
    return [(first, second) for row, first in enumerate(firsts) for second in list(seconds)[row % step :: step]]


VIEWS = {
    "whole": lambda ds: ds,
    "selected": lambda ds: ds[[5, 1, 1, 6]],
    "grid": lambda ds: ds.grid(128, 70),
    "windows": lambda ds: ds.windows([(i, 3 + i, 9 - i, 115, 120) for i in range(8)]),
    "grid of windows": lambda ds: ds.grid(129, 90).grid(110, 15),
    "downsampled": lambda ds: ds.downsample(2),
    "downsampled oddly": lambda ds: ds.downsample(1.3),
    "grid of downsampled": lambda ds: ds.downsample(2).grid(60, 40),
    "joined": lambda ds: ts.concat([ds[:3], ds.grid(120)[:5]]),
}
CROPS = {
    "none": (None, 0),
    "random": (ts.RandomCrop((48, 56)), 0),
    "centre": (ts.CenterCrop((57, 43)), 0),
    "padded": (ts.RandomCrop((200, 220), pad=True), 0),
    "padded centre": (ts.CenterCrop((211, 180), pad=True), 0),
    "aimed": (ts.RandomCrop(40, on="objects"), 0),
    "resized crop": (ts.RandomResizedCrop((48, 64), scale=(0.3, 1)), 1.5),
    "aimed and resized": (ts.RandomResizedCrop(48, scale=(0.3, 1), on="objects"), 1.5),
    "resized": (ts.Resize(50), 1),
    "stretched": (ts.Resize((40, 90), "nearest"), 1.5),
    "resized, then cropped": (v2.Compose([ts.Resize(70), ts.RandomCrop(50)]), 1),
    "resized, then padded": (v2.Compose([ts.Resize(40), ts.CenterCrop(64, pad=True)]), 1),
    "cropped, then enlarged": (v2.Compose([ts.RandomCrop(40), ts.Resize(60)]), 1.5),
    "torchvision's": (v2.Compose([v2.Resize(72), v2.CenterCrop(56)]), 1.5),
}


@pytest.mark.parametrize(("view", "crop"), half_of_the_pairs(VIEWS, CROPS))
def test_through_views_and_crops(ds, view, crop):
    factor = 1.3 if "oddly" in view else 2 if "downsampled" in view else 1
    chosen, (steps, tolerance) = VIEWS[view](ds), CROPS[crop]
    exact = {} if tolerance else {"scale": factor**-2}
    tolerance += (factor > 1) * (1 + bool(tolerance))
    found = list(pairs(chosen.pytorch(5, crop=steps, crops_per_image=1 + 2 * (len(chosen) < 10 and bool(steps)))))
    for pixels, objects in found:
        check(pixels, objects, tolerance, **exact)
    assert sum(len(objects["boxes"]) for _, objects in found) > 2


@pytest.mark.parametrize("view", VIEWS)
def test_samples_of_a_view(ds, view):
    chosen = VIEWS[view](ds)
    for number, objects in enumerate(chosen.objects):
        check(chosen.images[number], objects, "downsampled" in view)
        assert chosen[number]["objects"]["boxes"].tolist() == objects["boxes"].tolist()
    counts = [np.bincount(own["labels"], minlength=3).tolist() for own in chosen.objects]
    assert chosen.objects.counts().tolist() == counts


def test_visibility_of_resized_crops(ds):
    cut = 0
    for batch in ds.pytorch(4, crop=ts.RandomResizedCrop(64), crops_per_image=4):
        for image, objects, box in zip(batch["images"], batch["objects"], batch["box"].tolist(), strict=True):
            cut += check(image.permute(1, 2, 0), objects, 2, scale=64 * 64 / (box[2] * box[3]))
    assert cut > 10


FLIPS = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
V2_KEEPS_VISIBILITY = "clamping_mode" in inspect.signature(tv_tensors.BoundingBoxes.__new__).parameters
with_visibility = pytest.mark.skipif(not V2_KEEPS_VISIBILITY, reason="visibility follows v2 from torchvision 0.23 on")
V2 = {
    "flips": (v2.Compose(FLIPS), 0),
    "crop, flips": (v2.Compose([v2.RandomCrop(80), *FLIPS]), 0),
    "flips, crop": (v2.Compose([*FLIPS, v2.RandomCrop(80)]), 0),
    "two crops": (v2.Compose([*FLIPS, v2.RandomCrop(90), v2.Pad(9), v2.CenterCrop(60)]), 0),
    "padding crop": (v2.RandomCrop(200, padding=5, pad_if_needed=True), 0),
    "zoom out": (v2.Compose([v2.RandomZoomOut(side_range=(1, 1.5)), v2.RandomCrop(90)]), 0),
    "iou crop": (v2.Compose([v2.RandomIoUCrop(), *FLIPS, v2.SanitizeBoundingBoxes()]), None),
    "sanitized": (v2.Compose([*FLIPS, v2.RandomCrop(64), v2.SanitizeBoundingBoxes()]), 0),
    "choice": (v2.RandomChoice([v2.CenterCrop(70), v2.RandomApply([v2.RandomCrop(70)])]), 0),
    "resized crop": (v2.Compose([*FLIPS, v2.RandomResizedCrop(64, (0.3, 1))]), 1.5),
    "resize, crop": (v2.Compose([*FLIPS, v2.Resize(90), v2.RandomCrop(64)]), 1),
    "scale jitter": (v2.ScaleJitter((100, 100), (0.5, 1)), 1),
    "shift": (v2.RandomAffine(0, translate=(0.4, 0.4)), 0),
    "quarter turn": (v2.RandomRotation((90, 90), expand=True), 1.5),
}


@pytest.mark.parametrize("options", [{}, {"crop": 100}, {"image_type": "pil"}], ids=["plain", "cropped", "pil"])
@pytest.mark.parametrize("name", V2)
@pytest.mark.filterwarnings("ignore:.*whole")
def test_through_v2(ds, name, options):
    pipeline, tolerance = V2[name]
    pipeline = v2.Compose([pipeline, v2.PILToTensor()]) if "image_type" in options else pipeline
    for pixels, objects in pairs(ds.pytorch(4, transform=pipeline, crops_per_image=2, num_workers=0, **options)):
        assert type(objects["boxes"]) is torch.Tensor
        if tolerance is None:  # it drops the objects whose centres it leaves out
            pixels = pixels * torch.isin(torch.arange(3), objects["labels"])
        check(pixels, objects, tolerance or 0, None if tolerance or not V2_KEEPS_VISIBILITY else 1)


@with_visibility
def test_a_function_gets_bounding_boxes(ds):
    def flip(sample):
        boxes = sample["objects"]["boxes"]
        assert isinstance(boxes, tv_tensors.BoundingBoxes) and boxes.canvas_size == (64, 80)
        image, objects = v2.RandomCrop(50)(sample["images"], sample["objects"])
        return {"images": image, "objects": objects}

    found = pairs(ds.pytorch(4, crop=(64, 80), transform=flip, num_workers=0))
    assert sum(check(*own, scale=1) for own in found) > 2


def test_boxes_that_v2s_functions_cut_off_are_dropped(ds):
    def corner(sample):
        crop = partial(v2.functional.crop, top=0, left=0, height=70, width=70)
        objects = {**sample["objects"], "boxes": crop(sample["objects"]["boxes"])}
        return {"images": crop(sample["images"]), "objects": objects}

    found = list(pairs(ds.pytorch(4, transform=corner, num_workers=0)))
    for own in found:
        check(*own)
    assert 0 < sum(len(objects["boxes"]) for _, objects in found) < 24


@pytest.mark.parametrize("step", [v2.RandomCrop(50), lambda batch: v2.RandomHorizontalFlip(1)(batch)])
@with_visibility
def test_through_a_batch_transform(ds, step):
    assert sum(check(*own, scale=1) for own in pairs(ds.pytorch(4, crop=90, batch_transform=step))) > 2


@pytest.mark.parametrize("step", [v2.RandomHorizontalFlip(), v2.CenterCrop(70)])
@with_visibility
def test_boxes_follow_after_a_function_has_filtered_them(ds, step):
    def without_red(sample):
        kept = sample["objects"]["labels"] > 0
        images = sample["images"] * torch.tensor([0, 1, 1], dtype=torch.uint8)[:, None, None]
        return step({"images": images, "objects": {key: own[kept] for key, own in sample["objects"].items()}})

    assert sum(check(*own, scale=1) for own in pairs(ds.pytorch(4, crop=110, transform=without_red, num_workers=0))) > 2


def test_values_of_dropped_boxes_do_not_stay_out_of_step(ds):
    def first_only(sample):
        sample["objects"] |= {key: sample["objects"][key][:1] for key in ("boxes", "labels")}
        return sample

    assert next(pairs(ds.pytorch(2, transform=first_only, num_workers=0)))[1].keys() == {"boxes", "labels"}


def test_boxes_need_an_image_of_their_scale(tmp_path):
    rows = [sample(0, height=200, width=200) | {"small_images": np.zeros((100, 100, 3), np.uint8)}]
    with pytest.raises(ValueError, match="in the pixels of 'images'"):
        ts.ingest(rows, tmp_path / "store", progress=False).pytorch(fields=["small_images", "objects"])


@with_visibility
def test_in_workers_as_in_the_process(ds):
    pipeline = v2.Compose([*FLIPS, v2.RandomCrop(80)])
    here, there = (list(pairs(ds.pytorch(4, transform=pipeline, num_workers=count))) for count in (0, 1))
    for (_, ours), (pixels, theirs) in zip(here, there, strict=True):
        check(pixels, theirs, scale=1)
        assert ours["boxes"].tolist() == theirs["boxes"].tolist()


ALBUMENTATIONS = {
    "flips": (lambda: [A.HorizontalFlip(), A.VerticalFlip(), A.RandomCrop(80, 80)], 0),
    "crop first": (lambda: [A.RandomCrop(80, 70), A.RandomRotate90(), A.Transpose()], 0),
    "padded": (lambda: [A.PadIfNeeded(310, 310), A.RandomCrop(150, 150)], 0),
    "resized": (lambda: [A.RandomResizedCrop((64, 64), (0.3, 1)), A.HorizontalFlip()], 2),
}
FORMATS = ["pascal_voc", "coco", "yolo", "albumentations", None]


@pytest.mark.parametrize(("name", "format"), half_of_the_pairs(ALBUMENTATIONS, FORMATS))
@pytest.mark.filterwarnings("ignore:.*whole")
def test_through_albumentations(ds, name, format):
    steps, tolerance = ALBUMENTATIONS[name]
    params = format and A.BboxParams(format, label_fields=["class_labels"] if format == "coco" else None)
    pipeline, view = A.Compose([*steps(), A.ToTensorV2()], params), ts.concat([ds[:4], ds.grid(110)[:8]])
    found = list(pairs(view.pytorch(4, transform=pipeline, image_type="numpy", num_workers=0)))
    for pixels, objects in found:
        check(pixels, objects, tolerance, None if tolerance else 1)
    assert sum(len(objects["boxes"]) for _, objects in found) > 8


def test_albumentations_drops_rows_of_every_key(ds):
    pipeline = A.Compose([A.RandomCrop(90, 90), A.ToTensorV2()], A.BboxParams("pascal_voc", min_visibility=0.6))
    found = [own for _, own in pairs(ds.pytorch(4, transform=pipeline, image_type="numpy", crops_per_image=4))]
    assert min(torch.cat([own["visibility"] for own in found])) >= 0.6 - 1e-4
    assert all(own["channel"].tolist() == own["labels"].tolist() for own in found)


def test_several_views(ds):
    batch = next(iter(ds.pytorch(4, crop=[80, 50], transform=v2.Compose(FLIPS))))
    for images, objects in zip(batch["images"], batch["objects"], strict=True):
        for image, own in zip(images, objects, strict=True):
            check(image.permute(1, 2, 0), own, scale=1)
    assert [images.shape[-1] for images in batch["images"]] == [80, 50]


def test_as_a_tuple_and_in_a_dataloader(ds):
    images, targets = next(iter(ds.pytorch(4, crop=90, as_tuple=True)))
    samples = next(iter(DataLoader(ds.torch_dataset(crop=90), 4, collate_fn=list)))
    for image, objects in [
        *zip(images, targets, strict=True),
        *((s["images"], s["objects"]) for s in samples),
    ]:
        check(image.permute(1, 2, 0), objects, scale=1)


def test_stores_with_other_classes_are_joined_by_name(ds, tmp_path):
    pixels, boxes, labels = painted(20)
    objects = ts.Objects(boxes, [NAMES[label] for label in labels], channel=labels)
    other = ts.ingest([{"images": pixels, "objects": objects}], tmp_path / "other", progress=False)
    assert other.objects.classes == ["blue", "green", "red"]
    both = ts.concat([ds, other])
    assert both.objects.classes == NAMES
    for found in pairs(both.pytorch(3, crop=120)):
        check(*found)


def test_an_image_with_very_many_objects(tmp_path):
    rng = np.random.default_rng(0)
    near = rng.uniform(0, 880, (6000, 2))
    boxes = np.hstack([near, near + rng.uniform(1, 20, (6000, 2))]).astype(np.float32)
    boxes[17] = 5, 0, 9, 900
    objects = ts.Objects(boxes, np.zeros(6000, int), number=np.arange(6000))
    many = ts.ingest([{"images": np.zeros((900, 900), np.uint8), "objects": objects}], tmp_path / "s", progress=False)
    for batch in many.pytorch(8, crop=100, crops_per_image=24):
        for (top, left, *_), own in zip(batch["box"].tolist(), batch["objects"], strict=True):
            inside = (boxes - [left, top, left, top]).clip(0, 100)
            kept = (inside[:, 2:] > inside[:, :2]).all(axis=1)
            assert own["number"].tolist() == np.flatnonzero(kept).tolist()
            np.testing.assert_allclose(own["boxes"], inside[kept], atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_cuda_device(ds):
    batch = next(iter(ds.pytorch(4, crop=90, device="cuda")))
    for image, objects in zip(batch["images"], batch["objects"], strict=True):
        assert all(own.is_cuda for own in objects.values())
        check(image.permute(1, 2, 0).cpu(), {key: own.cpu() for key, own in objects.items()}, scale=1)


def warnings_of(ds, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ds.pytorch(4, **options) as loader:
            batches = list(loader)
    return [str(own.message) for own in caught if "boxes" in str(own.message)], batches


@pytest.mark.parametrize(
    "options",
    [
        {"transform": transforms.RandomHorizontalFlip()},
        {"transform": {"images": v2.RandomHorizontalFlip()}},
        {"batch_transform": {"images": v2.RandomHorizontalFlip()}},
        {"transform": lambda sample: {**sample, "images": sample["images"][:, :50]}},
    ],
    ids=["v1", "one field", "batch", "function"],
)
def test_objects_that_are_left_behind_are_refused(ds, options):
    with pytest.raises(ValueError, match="does not move the boxes in 'objects'"):
        list(ds.pytorch(4, crop=100, num_workers=0, **options))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_plain_column_stays_untouched(tmp_path, workers):
    rows = [{"images": sample(i)["images"], "boxes": painted(i)[1]} for i in range(4)]
    plain = ts.ingest(rows, tmp_path / "store", progress=False)
    options = {"crop": 100, "shuffle": False, "num_workers": workers}
    (message,), (batch,) = warnings_of(plain, transform=v2.RandomHorizontalFlip(1), **options)
    assert "'boxes' is a plain column" in message and "ts.Objects" in message
    assert batch["boxes"].tolist() == [row["boxes"].tolist() for row in rows] and "objects" not in batch
    assert not warnings_of(plain, transform=v2.ColorJitter(0.1), **options)[0]
