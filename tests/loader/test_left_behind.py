"""A transform that moves an image without its masks, other images or objects is refused, and no other is."""

import random
import warnings

import albumentations as A
import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import tilestream as ts
from tests.support.pictures import noise, photo, store

FOLLOWERS = ["masks", "later_images", "objects"]
SOURCES = {"real": {"crop": ts.CenterCrop((200, 240))}, "lazy": {}}


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    sparse, mask = np.zeros((270, 300, 3), np.uint8), np.zeros((270, 300), np.uint8)
    sparse[50:90, 60:130], sparse[150:190, 50:70], mask[50:90, 60:130], mask[150:190, 50:70] = 255, 120, 1, 2
    samples = [
        {"images": image, "masks": mask, "later_images": image, "objects": ts.Objects([[60, 50, 130, 90]], ["a"])}
        for image in (photo(270, 300), noise(270, 300, 3), sparse)
    ]
    return store(samples, tmp_path_factory.mktemp("left") / "store")


def run(ds, follower="masks", **options):
    return list(ds.pytorch(3, fields=["images", follower], num_workers=0, **options))


def on_images(function):
    return lambda sample: {**sample, "images": function(sample["images"])}


def flipped_in_place(image):
    return image.copy_(image.flip(-1))


MOVING = {
    "flip": lambda image: image.flip(-1),
    "in place": flipped_in_place,
    "flip and normalise": lambda image: F.normalize(F.vertical_flip(image) / 255, [0.5, 0.4, 0.3], [0.2, 0.3, 0.1]),
    "flip and jitter": lambda image: F.adjust_hue(F.adjust_gamma(F.horizontal_flip(image), 0.5), 0.1),
    "quarter turn": lambda image: image.rot90(1, (1, 2)),
    "crop": lambda image: image[:, 20:180, 30:200],
    "narrow rim": lambda image: image[:, 3:, 5:],
    "crop and jitter": lambda image: F.adjust_contrast(image[:, 20:180, 30:200], 1.5),
    "rotation": lambda image: F.rotate(image, 25),
    "shift": lambda image: image.roll(30, -1),
    "through NumPy": lambda image: image.numpy().transpose(1, 2, 0)[::-1].copy(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", MOVING)
def test_a_function_that_moves_only_the_image_is_refused(ds, name, source):
    for number, follower in enumerate(FOLLOWERS):
        with pytest.raises(ValueError, match=f"does not move .*'{follower}'"):
            run(ds[[number]], follower, transform=on_images(MOVING[name]), **SOURCES[source])


STILL = {
    "scaling": lambda image: image / 255,
    "jitter": v1.ColorJitter(0.8, 0.8, 0.8, 0.5),
    "grey": v1.Grayscale(),
    "blur": v1.GaussianBlur(9, 3),
    "inversion": F.invert,
    "solarisation": lambda image: F.solarize(image, 128),
    "erasing": v1.RandomErasing(1, (0.2, 0.5), value=200),
    "noise": lambda image: image + 60 * torch.randn(image.shape),
    "replaced": lambda image: torch.rand(image.shape),
    "channels last": lambda image: image.flip(0).permute(1, 2, 0),
    "features": lambda image: image.float().mean((1, 2)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", STILL)
def test_what_moves_nothing_is_accepted(ds, name, source):
    (batch,) = ds.pytorch(3, transform=on_images(STILL[name]), num_workers=0, **SOURCES[source])
    assert batch["masks"].shape[0] == len(batch["objects"]) == 3


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", [name for name in MOVING if name != "through NumPy"])
def test_what_moves_all_alike_is_accepted(ds, name, source):
    def both(sample):
        mask = MOVING[name](sample["masks"].as_subclass(torch.Tensor).expand(3, -1, -1).clone())[0]
        return MOVING[name](sample["images"]), mask

    ((images, masks),) = run(ds, transform=both, **SOURCES[source])
    assert images.shape[-2:] == masks.shape[-2:]


FLIP = v1.RandomHorizontalFlip()
FORMS = {
    "v1": {"transform": {"images": v1.Compose([v1.ColorJitter(0.1), v1.RandomApply([v1.RandomRotation(3)])])}},
    "v2": {"transform": {"images": v2.RandomVerticalFlip(0.01)}},
    "albumentations": {"transform": {"images": A.Compose([A.OneOf([A.Affine()])])}, "image_type": "numpy"},
    "in a Compose": {"transform": v2.Compose([v2.Identity(), on_images(F.horizontal_flip)])},
    "PIL": {"transform": {"images": lambda image: image.rotate(180)}, "image_type": "pil"},
    "arrays": {"transform": {"images": np.fliplr}, "image_type": "numpy"},
    "lazy arrays": {"transform": {"images": lambda image: image[40:140, 50:150]}, "image_type": "lazy"},
    "tuple": {"transform": lambda s: (s["images"].flip(-1), *(s[key] for key in FOLLOWERS[::2] if key in s))},
    "batch, by field": {"batch_transform": {"images": FLIP}},
    "batch, whole": {"batch_transform": on_images(lambda images: images.flip(-1))},
    "views": {"transform": on_images(lambda views: [views[0], views[1].flip(-1)]), "crop": [190, 190]},
}


@pytest.mark.parametrize("follower", ["masks", "objects"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_transform_is_checked(ds, form, follower):
    with pytest.raises(ValueError, match=f"does not move .*'{follower}'"):
        run(ds, follower, **FORMS[form])


def test_in_workers_and_in_the_map_style_dataset(ds):
    flip = {"images": lambda image: image.flip(-1)}
    with pytest.raises(ValueError, match="does not move"), ds.pytorch(3, transform=flip, num_workers=1) as loader:
        list(loader)
    with pytest.raises(ValueError, match="does not move"):
        ds.torch_dataset(transform=flip)[0]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("step", [FLIP, v1.RandomCrop(170), v1.RandomRotation(90)], ids=["flip", "crop", "rotation"])
def test_fields_that_draw_for_themselves_are_refused(ds, step, source):
    def each(sample):
        return {"images": step(sample["images"]), "masks": step(sample["masks"][None])}

    for transform in ({"images": step, "masks": step}, each):
        with pytest.raises(ValueError, match="does not move"):
            run(ds[[0, 1] * 4], transform=transform, **SOURCES[source])


@pytest.mark.parametrize("step", [FLIP, v1.RandomCrop(170), v1.RandomRotation(90), v1.RandomResizedCrop(100)])
def test_fields_that_draw_from_one_seed_are_accepted(ds, step):
    def each(sample):
        for key in ("images", "masks"):
            torch.manual_seed(sample["seed"])
            sample[key] = step(sample[key].reshape(-1, 200, 240))
        return sample

    assert len(run(ds, transform=each, crops_per_image=2, **SOURCES["real"])) == 2


@pytest.mark.parametrize("source", SOURCES)
def test_what_may_rightly_stay(ds, tmp_path, source):
    options = SOURCES[source]
    padded = {"images": lambda image: F.pad(image, [0, 0, 16, 24])}
    for follower, transform in [
        ("objects", padded),
        ("masks", padded),
        ("masks", {"images": lambda image: F.pad(image, 20, padding_mode="reflect")}),
        ("masks", {"images": v1.Resize(100)}),
        ("later_images", {"images": lambda image: F.resize(image, 100)}),
        ("masks", {"masks": lambda mask: (2 - mask.long())[20:-20, 20:-20]}),
        ("masks", {"images": v1.RandomHorizontalFlip(1), "masks": v1.RandomHorizontalFlip(1)}),
        ("masks", lambda sample: sample["images"].flip(-1)),
    ]:
        assert len(run(ds, follower, transform=transform, **options)) == 1

    def flipped(sample):
        boxes = sample["objects"]["boxes"]
        boxes[:, [0, 2]] = sample["images"].shape[-1] - boxes[:, [2, 0]]
        return sample | {key: torch.from_numpy(sample[key].numpy()[..., ::-1].copy()) for key in ("images", "masks")}

    masks = np.zeros((2, 270, 300), np.uint8)
    masks[1, 60:90, 100:200] = 1
    objects = ts.Objects([[100, 60, 200, 90]], ["a"])
    centred = store([{"images": photo(270, 300), "masks": own, "objects": objects} for own in masks], tmp_path / "s")
    assert len(list(centred.pytorch(transform=flipped, num_workers=0, **options))) == 1


def test_a_mask_that_moves_alone_or_one_of_two_that_stays(tmp_path):
    mask = np.tril(np.ones((64, 64), np.uint8))
    y, x = np.mgrid[:64, :64].astype(np.uint8)
    two = store([{"images": np.dstack([y, x, y]), "masks": mask, "edge_masks": mask}], tmp_path / "store")
    flip = lambda image: image.flip(-1)  # noqa: E731
    for transform, name in [({"masks": flip}, "masks"), ({"images": flip, "masks": flip}, "edge_masks")]:
        with pytest.raises(ValueError, match=f"does not move '{name}'"):
            list(two.pytorch(transform=transform, num_workers=0))


@pytest.mark.parametrize("value", [{"bbox": [[1, 2, 9, 9]], "category": [1]}, [{"bbox": [1, 2, 9, 9], "id": 1}]])
def test_boxes_inside_a_plain_column_are_warned_about(tmp_path, value):
    plain = store([{"images": noise(32, 32, 3), "notes": value, "meta": {"size": [1, 2, 3, 4]}}], tmp_path / "store")
    flip = on_images(lambda images: images.flip(-1))
    for options in ({"transform": v2.RandomHorizontalFlip()}, {"transform": flip}, {"batch_transform": flip}):
        with pytest.warns(UserWarning, match="'notes' is a plain column"):
            list(plain.pytorch(num_workers=0, **options))
    with warnings.catch_warnings(action="error"):
        list(plain.pytorch(transform=on_images(lambda image: image * random.random()), num_workers=0))
