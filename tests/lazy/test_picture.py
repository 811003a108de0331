"""The lazy PIL image gives what a real one gives, and reads only what it must."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.lazy.support import HEIGHT, WIDTH, error_of

BOX = (9, 20, 41, 52)


@pytest.mark.parametrize(
    "before",
    [
        *(lambda image, method=method: image.transpose(method) for method in Image.Transpose),
        *(lambda image, mode=mode: image.convert(mode) for mode in ("RGB", "L", "RGBA", "F", "I", "HSV", "CMYK")),
        lambda image: image.crop((100.4, 50.6, 600, 500)), lambda image: image.rotate(90, expand=True), copy.deepcopy,
        copy.copy, ImageOps.mirror, lambda image: ImageOps.exif_transpose(image),
        ImageOps.invert, ImageOps.solarize, ImageOps.grayscale,
        lambda image: ImageOps.expand(image, (3, 4), "red"), lambda image: image.split()[1], v1.PILToTensor(),
        lambda image: image.point(lambda value: value // 2), lambda image: image.crop((-5, -7, 722, 770)),
        v1.ToTensor(), v2.ToImage(), v1.Compose([v1.ToTensor(), v1.ToPILImage()]), v2.Pad(2, fill={Image.Image: 9}),
        v1.Grayscale(3), v1.Pad((2, 3), padding_mode="reflect"), v1.Pad([1, 2, 3, 4], padding_mode="symmetric"),
    ],
)  # fmt: skip
def test_crops_read_only_their_own_pixels_and_only_at_the_end(bench, before):
    pixels = bench.compare(lambda image: v2.RandomCrop(32)(before(image)), "pil", seed=1)  # which misses the padding
    assert pixels == 32 * 32 and not bench.reads_midway


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image.resize((100, 80)),
        lambda image: image.convert("L").transpose(Image.ROTATE_90).resize((100, 80), Image.LANCZOS).crop(BOX),
        lambda image: image.resize((100, 80), Image.BOX, (20.5, 30, 700, 650.25)),
        lambda image: ImageOps.fit(image, (120, 60)),
        lambda image: (image.thumbnail((128, 128)), image)[1],
        lambda image: image.reduce(8),
    ],
)
def test_large_reductions_read_overviews(bench, function):
    assert bench.compare(function, "pil") == 0 and bench.reads_overviews


@pytest.mark.parametrize("size", [(500, 400), (1000, 1300)])
@pytest.mark.parametrize("resample", Image.Resampling)
@pytest.mark.parametrize("mode", ["RGB", "F", "RGBA"])
def test_a_crop_after_a_mild_resize_is_exact_and_reads_little(bench, mode, resample, size):
    assert bench.compare(lambda image: image.convert(mode).resize(size, resample).crop(BOX), "pil") < 90 * 90


def drawn_on(image):
    before = image.crop(BOX)
    ImageDraw.Draw(image).line((0, 0, 99, 99), "red", 5)
    image.load()[12, 30] = (1, 2, 3)
    image.paste(before, (15, 25))
    return before, image.crop(BOX)


def saved(image):
    image.crop(BOX).save(file := io.BytesIO(), "PNG")
    return len(file.getvalue())


def with_info(image):
    image.info["note"] = 1
    crop = image.crop(BOX)
    image.info["note"] = 2
    return crop, crop.info["note"], crop.size, crop.getbands(), crop.format


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image, np.asarray, drawn_on, saved, with_info, lambda image: image.rotate(9).crop(BOX),
        lambda image: pickle.loads(pickle.dumps(image.crop(BOX))), lambda image: image.convert("P").crop(BOX),
        lambda image: image.convert("1").crop(BOX), lambda image: image.crop(BOX) == image.copy().crop(BOX),
        lambda image: image.crop(BOX).filter(ImageFilter.SHARPEN),
        lambda image: Image.merge("RGB", image.split()[::-1]),
        lambda image: ImageEnhance.Contrast(image.crop(BOX)).enhance(2), lambda image: image.crop((900, 900, 905, 909)),
        lambda image: image.crop((5, 5, 5, 9)).size, lambda image: image.crop((-3, 5, 1, 9)).convert("L"),
        lambda image: image.resize((99, 99), Image.NEAREST), lambda image: image.getpixel((5, 6)),
        lambda image: ImageOps.solarize(image).resize((99, 99)), lambda image: image.reduce(7),
        lambda image: (image.putalpha(9), image.crop(BOX))[1], lambda image: (image, image),
        lambda image: image.convert("L").point(lambda value: 255 * (value > 99), "1").crop(BOX),
        v1.RandAugment(), v1.RandomCrop(32, 4, padding_mode="reflect"), v2.TrivialAugmentWide(),
    ],
)  # fmt: skip
def test_anything_else_gives_the_real_result(bench, function):
    assert bench.compare(function, "pil") <= 3 * HEIGHT * WIDTH


@pytest.mark.parametrize(
    "function",
    [
        lambda image: image.crop((9, 9, 5, 20)), lambda image: image.resize((0, 5)), lambda image: image.transpose(99),
        lambda image: image.resize((5, 5), 99), lambda image: image.convert("nonsense"), lambda image: image.reduce(0),
        lambda image: image.resize((5, 5), box=(0, 0, 999, 999)), lambda image: (image.close(), image.crop(BOX)),
    ],
)  # fmt: skip
def test_errors_are_the_real_ones_and_come_at_once(bench, function):
    real = error_of(function, Image.new("RGB", (WIDTH, HEIGHT)))
    assert real[0] is ValueError and bench.lazily(lambda image: error_of(function, image), "pil", ["images"]) == real


def test_a_palette_mask_is_padded_and_resized_as_ids(bench):
    def function(mask):
        mask = v1.functional.pad(v1.functional.hflip(mask), [40], fill=255).crop((20, 30, 72, 72))
        return mask.resize((99, 70), Image.BICUBIC)

    assert bench.compare(function, "pil", ["masks"]) == 32 * 32


def test_two_views_read_two_windows_in_one_call(bench):
    view = v1.Compose([v1.RandomCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5], [0.2])])
    assert bench.compare(lambda image: torch.stack([view(image), view(image)]), "pil") == 2 * 32 * 32
    assert len(bench.calls) == 1
