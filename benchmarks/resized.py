"""How close reductions that read overviews come to the same code on the whole decoded photo."""

from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import numpy as np
from PIL import Image
from torchvision.transforms import v2

import tilestream as ts

from .measuring import arguments, stored, table

SIZE, BOXES = (224, 224), 8
RESIZES = {
    "PIL, bilinear": ("pil", lambda image, box: v2.functional.resized_crop(image, *box, SIZE)),
    "PIL, bicubic": ("pil", lambda image, box: v2.functional.resized_crop(image, *box, SIZE, Image.BICUBIC)),
    "a tensor, bilinear": ("tensor", lambda image, box: v2.functional.resized_crop(image, *box, SIZE)),
    "albumentations, `INTER_AREA`": ("lazy", lambda image, box: with_opencv(image, box, cv2.INTER_AREA)),
    "albumentations, `INTER_LINEAR`": ("lazy", lambda image, box: with_opencv(image, box, cv2.INTER_LINEAR)),
}


def with_opencv(image: Any, box: list[int], interpolation: int) -> np.ndarray:
    top, left, height, width = box
    steps = [A.Crop(left, top, left + width, top + height), A.Resize(*SIZE, interpolation)]
    return A.Compose(steps)(image=image)["image"]


def psnr(found: Any, expected: Any) -> float:
    return 10 * np.log10(255**2 / np.mean((np.asarray(found, float) - np.asarray(expected)) ** 2).clip(1e-9))


def measure(ds: ts.Dataset, found: dict[str, list[float]]) -> None:
    for index in range(len(ds)):
        pixels = ds.images[index].numpy()
        real = {"pil": Image.fromarray(pixels), "tensor": v2.functional.to_image(pixels), "lazy": pixels}
        batch = next(iter(ds[[index] * BOXES].pytorch(BOXES, crop=ts.RandomResizedCrop(SIZE), seed=index)))
        for box, crop in zip(batch["box"].tolist(), batch["images"], strict=True):
            found.setdefault("`crop=`", []).append(psnr(crop, RESIZES["a tensor, bilinear"][1](real["tensor"], box)))
            box = [box[0] + 1, box[1] + 2, box[2] - 4, box[3] - 3]  # off the overviews' pixels
            for name, (image_type, resize) in RESIZES.items():
                transform = {"images": lambda image, box=box, resize=resize: resize(image, box)}
                lazily = ds.torch_dataset(transform=transform, image_type=image_type)[index]["images"]
                found.setdefault(name, []).append(psnr(lazily, resize(real[image_type], box)))


def main() -> None:
    options, found = arguments(__doc__, photos=True), {}
    for name in ("aerial", "mixed"):
        measure(stored(options.work / f"{name}.zarr", sorted(Path(options.photos, name).glob("*.jpg"))), found)
    rows = [[name, f"{np.median(values):.1f}", f"{min(values):.1f}"] for name, values in found.items()]
    table(["resize", "median dB", "least dB"], rows)


if __name__ == "__main__":
    main()
