"""Random pipelines, each run lazily and on the real image and mask."""

import os
import random

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

ROUNDS = int(os.environ.get("PIPELINE_ROUNDS", 10))
MODES = [v2.InterpolationMode(name) for name in ("nearest", "nearest-exact", "bilinear", "bicubic")]


def size(rng):
    return rng.choice([60, 90, 150, 400, 700, 800]) + rng.randrange(20), rng.choice([70, 130, 500, 750])


def torchvision_steps(T, rng):
    padding = rng.choice(["constant", "reflect", "edge", "symmetric"])
    return [
        T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.CenterCrop(size(rng)), T.RandomGrayscale(0.5),
        T.RandomCrop(size(rng), pad_if_needed=True), T.RandomCrop(50, 3, padding_mode=padding), T.Pad(rng.randrange(9)),
        T.Resize(size(rng), rng.choice(MODES)), T.Resize(size(rng)[0]), T.RandomResizedCrop(size(rng), (0.5, 1)),
    ], [T.RandomRotation(20), T.ColorJitter(0.3, 0.3, 0.3), T.RandomSolarize(128), T.RandomInvert()]  # fmt: skip


def tensor_steps(rng):
    return [
        lambda t: t.flip(-1), lambda t: t.transpose(-1, -2), lambda t: t[..., 3:, :-5], lambda t: t.clone(),
        lambda t: t.rot90(3, (-2, -1)), lambda t: t[None][0], lambda t: t.contiguous(), lambda t: t.float().mul_(0.5),
        lambda t: t[..., : t.shape[-2] // 2 + 9, t.shape[-1] // 3 :], lambda t: t.movedim(0, -1).clone().movedim(-1, 0),
        lambda t: t[[2, 0, 1]], v2.Resize(size(rng)),
    ], [
        lambda t: t.add_(3), lambda t: t.clamp(40, 200), lambda t: t[..., ::2], lambda t: t.roll(7, -1),
        lambda t: (t[..., :9, :9].zero_(), t)[1], lambda t: (t[..., 5:15, 5:15].sum(), t)[1], lambda t: t + t.flip(-2),
    ]  # fmt: skip


def pillow_steps(rng):
    turn, wanted, resample = rng.choice(list(Image.Transpose)), size(rng), rng.choice(list(Image.Resampling))
    return [
        lambda im: im.transpose(turn), lambda im: im.crop((5, -3, im.width - 9, im.height)), lambda im: im.copy(),
        lambda im: im.resize(wanted, resample), lambda im: ImageOps.fit(im, wanted), lambda im: ImageOps.expand(im, 4),
        lambda im: im.crop((im.width // 3, 0, im.width, im.height // 2 + 9)), lambda im: im.convert("L").convert("RGB"),
    ], [
        ImageOps.invert, lambda im: ImageOps.posterize(im, 3), lambda im: im.filter(ImageFilter.BLUR),
        lambda im: (im.paste((9, 9, 9), (3, 3, 20, 20)), im)[1], lambda im: im.rotate(5),
    ]  # fmt: skip


def albumentations_steps(rng):
    interpolation, border = rng.choice([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC, 0]), rng.choice([0, 1, 2, 4])
    return [
        A.HorizontalFlip(), A.VerticalFlip(), A.RandomRotate90(), A.Transpose(), A.D4(), A.CenterCrop(50, 50),
        A.RandomCrop(*size(rng), pad_if_needed=True, fill_mask=255), A.PadIfNeeded(*size(rng), border_mode=border),
        A.Resize(*size(rng), interpolation), A.RandomResizedCrop(size(rng), interpolation=interpolation),
        A.SmallestMaxSize(size(rng)[0], interpolation=interpolation), A.RandomScale(0.1),
        A.OneOf([A.HorizontalFlip(), A.RandomCropFromBorders(0.05, 0.05, 0.05, 0.05)]),
    ], [A.RandomBrightnessContrast(), A.Rotate(20), A.Blur(), A.Normalize(normalization="image")]  # fmt: skip


def chosen(rng, steps, most=4):
    """A pipeline, and steps to follow it unless it read overviews, whose small differences they would magnify."""
    plain, changing = steps
    picked = rng.choices(plain, k=rng.randint(1, most))
    return [rng.choice(changing), *picked] if rng.random() < 0.3 else picked, rng.choices(changing, k=rng.randrange(3))


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize(
    ("image_type", "make"),
    [
        ("tensor", tensor_steps),
        ("pil", pillow_steps),
        ("tensor", lambda rng: torchvision_steps(v1, rng)),
        ("pil", lambda rng: torchvision_steps(v1, rng)),
    ],
)
def test_pipelines_of_one_image(bench, image_type, make, seed):
    first, later = chosen(rng := random.Random(seed), make(rng))
    bench.compare(v1.Compose(first), image_type, seed=seed)
    if later and not bench.reads_overviews:
        bench.compare(v1.Compose(first + later), image_type, seed=seed)
    assert bench.calls


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("image_type", ["tensor", "pil"])
def test_v2_with_a_mask(bench, image_type, seed):
    first, later = chosen(rng := random.Random(seed), torchvision_steps(v2, rng))
    first.insert(rng.randint(0, len(first)), rng.choice([v2.ToImage(), v2.Identity()]))
    last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)]

    def on_pair(steps):
        return lambda image, mask: v2.Compose(steps)(
            image, tv_tensors.Mask(mask).squeeze().as_subclass(tv_tensors.Mask)
        )

    bench.compare(on_pair(first), image_type, ["images", "masks"], seed)
    if not bench.reads_overviews:
        bench.compare(on_pair(first + later + last), image_type, ["images", "masks"], seed)
    assert bench.calls


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_albumentations_with_a_mask(bench, seed):
    first, later = chosen(rng := random.Random(seed), albumentations_steps(rng))

    def on_pair(steps):
        def function(image, mask):
            pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
            return pipeline(image=image, mask=mask)

        pipeline = A.Compose(steps)
        return function

    bench.compare(on_pair(first), "lazy", ["images", "masks"], seed)
    if not bench.reads_overviews:
        bench.compare(on_pair([*first, *later, A.Normalize(), ToTensorV2()]), "lazy", ["images", "masks"], seed)
    assert bench.calls
