"""On small images, which are fetched ahead: wrong transforms are refused on proof, and right ones never are."""

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from torch.nn.functional import max_pool2d, one_hot, pad
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import tilestream as ts
from tests.support.pictures import noise, photo, store

CROP, RESIZE, JITTER = v2.RandomResizedCrop(48, (0.3, 0.8)), v2.Resize((48, 48)), v2.ColorJitter(0.4, 0.4)


@pytest.fixture(scope="module", params=["noise", "photo"])
def ds(request, tmp_path_factory):
    y, x = np.mgrid[:80, :96]
    blobs = (np.hypot(y - 30, x - 25) < 18) + 2 * (np.hypot(y - 60, x - 60) < 14)
    image, mask = (
        (noise(80, 96, 3), noise(80, 96, 3)[..., 0] % 3) if request.param == "noise" else (photo(80, 96), blobs)
    )
    sample = {"images": image, "masks": mask.astype(np.uint8), "objects": ts.Objects([[7, 12, 43, 48]], ["a"])}
    return store([sample] * 8, tmp_path_factory.mktemp("proof") / "store")


def each(on_image=lambda image: image, on_mask=lambda mask: mask, **options):
    return {"transform": lambda s: {"images": on_image(s["images"]), "masks": on_mask(s["masks"])}, **options}


def boxed(on_image, on_objects):
    return {"transform": lambda s: (on_image(s["images"]), on_objects(s["objects"])), "fields": ["images", "objects"]}


def wrapped(*steps, **options):
    return {"transform": lambda sample: v2.Compose(steps)(sample), **options}


def augmented(*steps):
    return {"transform": lambda s: A.Compose(list(steps))(image=s["images"], mask=s["masks"]), "image_type": "numpy"}


def flip(image):
    return image.flip(-1)


def stacked(on_images, on_masks):
    def collate(samples):
        return [f(torch.stack([s[key] for s in samples])) for f, key in ((on_images, "images"), (on_masks, "masks"))]

    return {"collate_fn": collate}


def cut_mix(batch):
    for key in ("images", "masks"):
        batch[key][..., 10:50, 10:50] = batch[key].roll(1, 0)[..., 10:50, 10:50]
    return batch


def run(ds, options):
    return list(ds.pytorch(8, num_workers=0, **{"fields": ["images", "masks"], **options}))


WRONG = {
    "a resized crop each": each(CROP, CROP),
    "a resized crop each, and jitter": each(lambda x: JITTER(CROP(x)), CROP),
    "a resized crop each, in PIL": each(CROP, CROP, image_type="pil"),
    "zoom": each(lambda x: F.resized_crop(x, 10, 12, 50, 60, [80, 96])),
    "cropped and resized": each(v2.RandomCrop(48), RESIZE),
    "by field": {"transform": {"images": v2.CenterCrop(48), "masks": RESIZE}},
    "resized, one flipped": each(lambda x: flip(RESIZE(x)), RESIZE),
    "resized after crop=, one flipped": each(lambda x: flip(RESIZE(x)), RESIZE, crop=72),
    "resized by OpenCV, one flipped": each(
        lambda x: cv2.resize(x, (48, 48))[:, ::-1],
        lambda m: cv2.resize(m, (48, 48), interpolation=cv2.INTER_NEAREST),
        image_type="numpy",
    ),
    "a crop each, of arrays": each(lambda x: x[5:53, 9:57], lambda m: m[20:68, 30:78], image_type="numpy"),
    "one-hot": each(flip, lambda m: one_hot(m.long(), 3).permute(2, 0, 1)),
    "strided": each(flip, lambda m: m[::4, ::4]),
    "rolled": each(lambda x: x.roll(20, 2)),
    "rotated": each(lambda x: F.rotate(x, 17.3, v2.InterpolationMode.BILINEAR)),
    "collated": stacked(flip, torch.clone),
    "scaled boxes": boxed(flip, lambda o: o["boxes"] / 96),
    "listed boxes": boxed(flip, lambda o: o["boxes"].tolist()),
    "labelled boxes": boxed(flip, lambda o: torch.cat([o["labels"][:, None], o["boxes"]], 1)),
    "cloned boxes": boxed(lambda x: JITTER(CROP(x)), lambda o: o["boxes"].clone()),
}
RIGHT = {
    "resized crop": wrapped(CROP, JITTER),
    "resized crop after crop=": wrapped(v2.RandomResizedCrop(64, (0.5, 1)), crop=64),
    "rotation": wrapped(v2.RandomRotation(15), v2.RandomHorizontalFlip(), JITTER),
    "perspective": {"transform": v2.Compose([v2.RandomPerspective(0.2), v2.Lambda(torch.clone, torch.Tensor)])},
    "perspective of arrays": augmented(A.Perspective(), A.RandomResizedCrop((80, 96), (0.5, 1), p=0.5)),
    "rotation and noise": augmented(A.Rotate(15), A.GaussNoise()),
    "one class": each(on_mask=lambda m: (m == 2).float(), crop=40),
    "dilation": each(on_mask=lambda m: max_pool2d(m[None].float(), 9, 1, 4)),
    "both flipped, one strided": each(flip, lambda m: flip(m)[::8, ::8]),
    "resized and erased": each(lambda x: v2.RandomErasing(1)(RESIZE(x))),
    "patches": each(lambda x: x.unfold(1, 16, 16).unfold(2, 16, 16).reshape(3, 30, 256)),
    "mirrored margin": each(lambda x: pad(x.float(), (8,) * 4, mode="reflect")),
    "CutMix": {"batch_transform": cut_mix, "crop": 64},
    "collated": stacked(flip, flip),
    "scaled boxes": boxed(RESIZE, lambda o: o["boxes"] / 96),
    "old boxes too": boxed(RESIZE, lambda o: {"boxes": o["boxes"] * torch.tensor([0.5, 0.6] * 2), "old": o["boxes"]}),
}


@pytest.mark.parametrize("name", WRONG)
def test_refused(ds, name):
    with pytest.raises(ValueError, match="does not move"):
        run(ds, WRONG[name])


@pytest.mark.parametrize("name", RIGHT)
def test_accepted(ds, name):
    assert len(run(ds, RIGHT[name])) == 1


@pytest.mark.parametrize("ds", ["photo"], indirect=True)
def test_traced_samples_equal_the_others(ds):
    def transform(sample):
        sample["images"][:, :9] = 0
        return F.adjust_contrast(RESIZE(flip(sample["images"])), 1.3), RESIZE(flip(sample["masks"][None]))

    images = torch.cat([batch[0] for batch in run(ds[[0] * 136], {"transform": transform})])
    assert (images == images[-1]).all()
