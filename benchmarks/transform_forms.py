"""Transforms as people write them. Each takes one image, of the type that it names."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import albumentations as A
import cv2
import numpy as np
import timm.data
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageOps
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISE = v1.Normalize(MEAN, STD)


class Form(NamedTuple):
    image_type: str
    transform: Any = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    """Of a list of images."""
    downsample: int | None = None
    """tilestream takes plain crops of a view that is this much smaller, in the place of the transform."""


def corner(height: int, width: int) -> tuple[int, int]:
    return random.randint(0, height - 224), random.randint(0, width - 224)


def on_tensor(image: torch.Tensor) -> torch.Tensor:
    top, left = corner(*image.shape[1:])
    crop = image[:, top : top + 224, left : left + 224]
    return NORMALISE((crop.flip(-1) if random.random() < 0.5 else crop) / 255)


def on_pil(image: Image.Image) -> torch.Tensor:
    top, left = corner(image.height, image.width)
    crop = image.convert("RGB").crop((left, top, left + 224, top + 224))
    return NORMALISE(v1.functional.to_tensor(ImageOps.mirror(crop) if random.random() < 0.5 else crop))


def on_array(image: np.ndarray) -> np.ndarray:
    top, left = corner(*image.shape[:2])
    crop = image[top : top + 224, left : left + 224].transpose(2, 0, 1)
    crop = np.ascontiguousarray(crop[..., ::-1] if random.random() < 0.5 else crop, np.float32)
    return (crop / 255 - np.float32(MEAN)[:, None, None]) / np.float32(STD)[:, None, None]


def cropping_collate(images: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([v1.RandomCrop(224)(image) for image in images])


def in_function(pipeline: Any) -> Callable[[Any], Any]:
    if isinstance(pipeline, A.Compose):
        return lambda image: pipeline(image=image)["image"]
    return lambda image: pipeline(image)


def two_views(*steps: Any) -> Callable[[Any], Any]:
    view = v1.Compose(
        [v1.RandomResizedCrop(224, (0.2, 1)), *steps, v1.RandomHorizontalFlip(), v1.ToTensor(), NORMALISE]
    )
    return lambda image: [view(image), view(image)]


def downsampled(factor: int) -> Form:
    def shrink(image: torch.Tensor) -> torch.Tensor:
        return v2.functional.resize(image, min(image.shape[1:]) // factor)

    return Form("tensor", v2.Compose([shrink, v2.RandomCrop(224)]), downsample=factor)


def albumentations(first: Any) -> A.Compose:
    return A.Compose([first, A.HorizontalFlip(), A.Normalize(), ToTensorV2()])


FORMS = {
    "`ToPILImage`, then a crop": Form("tensor", v1.Compose([v1.ToPILImage(), v1.RandomCrop(224), v1.ToTensor()])),
    "a flip on PIL, then a crop": Form(
        "pil", v1.Compose([v1.RandomHorizontalFlip(), v1.RandomCrop(224), v1.ToTensor()])
    ),
    "`ToDtype` and `Normalize`, then a crop": Form(
        "tensor",
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD), v2.RandomCrop(224)]),
    ),
    "a function on a tensor": Form("tensor", on_tensor),
    "a function on a PIL image": Form("pil", on_pil),
    "a function on a NumPy array": Form("lazy", on_array),
    "two views": Form("pil", two_views()),
    "two views with MoCo's colour jitter": Form(
        "pil", two_views(v1.RandomGrayscale(0.2), v1.ColorJitter(0.4, 0.4, 0.4, 0.4))
    ),
    "`RandomResizedCrop` in a function": Form("tensor", in_function(v2.RandomResizedCrop(224))),
    "timm, for training": Form("pil", timm.data.create_transform(224, is_training=True)),
    "timm, for evaluation": Form("pil", timm.data.create_transform(224)),
    "`weights.transforms()` on PIL": Form("pil", models.ResNet50_Weights.DEFAULT.transforms()),
    "`weights.transforms()` on a tensor": Form("tensor", models.ResNet50_Weights.DEFAULT.transforms()),
    "albumentations' `RandomCrop`": Form("numpy", albumentations(A.RandomCrop(224, 224))),
    "the same in a function": Form("lazy", in_function(albumentations(A.RandomCrop(224, 224)))),
    "albumentations' `RandomResizedCrop`": Form("numpy", albumentations(A.RandomResizedCrop((224, 224)))),
    "the same with `INTER_AREA`": Form(
        "numpy", albumentations(A.RandomResizedCrop((224, 224), interpolation=cv2.INTER_AREA))
    ),
    "a `collate_fn` that crops": Form("tensor", collate_fn=cropping_collate),
    "`downsample(2)`": downsampled(2),
    "`downsample(6)`": downsampled(6),
}
FROM_S3 = ("a function on a tensor", "a function on a PIL image", "a function on a NumPy array")
