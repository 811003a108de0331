"""The lazy array gives what a real one gives, and reads only what it must."""

import copy
import pickle

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

import tilestream as ts
from tests.lazy.support import HEIGHT, PIXELS, WIDTH
from tests.support.pictures import noise, store

MEAN = np.array([0.4, 0.5, 0.6], np.float32)


def normalised(array):
    array = array.astype(np.float32)
    array /= 255
    array -= MEAN
    array[array < 0] = 0
    return array


@pytest.mark.parametrize(
    "before",
    [
        lambda a: a, lambda a: a[:, ::-1], lambda a: a[::-1, :, ::-1], lambda a: a[..., 0], lambda a: a[..., [2, 0]],
        np.fliplr, np.rot90, lambda a: np.flip(a, (0, 1)), lambda a: a.transpose(1, 0, 2), copy.deepcopy, normalised,
        lambda a: (a / 255 - MEAN).clip(0, 1), lambda a: np.dstack([a, a[..., :1] > 99]), lambda a: a.mean(axis=2),
        lambda a: cv2.flip(a, -1), lambda a: cv2.cvtColor(a, cv2.COLOR_RGB2BGR), lambda a: np.moveaxis(a.T, 0, 2),
        lambda a: cv2.copyMakeBorder(a[..., :1], 2, 3, 4, 5, cv2.BORDER_REFLECT_101),
    ],
)  # fmt: skip
def test_a_slice_is_an_array_and_reads_only_its_own_pixels(bench, before):
    def function(array):
        crop = before(array)[100:132, 50:82]
        return crop, type(crop) is np.ndarray, array.shape, len(array), np.shape(array), str(array.dtype), array.nbytes

    assert bench.compare(function, "lazy") == 32 * 32


def test_a_lazy_array_becomes_a_lazy_picture_or_tensor(bench):
    def function(array):
        return Image.fromarray(array).crop((0, 0, 8, 8)), v1.ToTensor()(array)[:, 8:16, :8]

    assert bench.compare(function, "lazy") == 2 * 8 * 8


def assigned(array):
    flipped = np.fliplr(array).copy()
    array[5:9] = 0
    array += 1
    return array[:20, :20], flipped[:20, :20]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a, lambda a: a[:], np.asarray, np.array, assigned, lambda a: a[5, 6, 1], lambda a: a[5],
        lambda a: a[40:9:-3, ::50], lambda a: a[[3, 1], 5:9], lambda a: a[a > 200], lambda a: a[5:5], lambda a: a.sum(),
        lambda a: a.reshape(-1, 3), lambda a: next(iter(a)), lambda a: pickle.loads(pickle.dumps(a)),
        lambda a: np.pad(a, 1)[:9], lambda a: a @ MEAN, lambda a: np.add(a, 1, out=np.empty_like(a)),
        lambda a: cv2.GaussianBlur(a[:], (3, 3), 0), lambda a: cv2.resize(a, None, fx=0.7, fy=1.1)[50:90, 9:40],
        lambda a: cv2.resize(a[..., :1], (900, 500))[50:90, 9:40], lambda a: cv2.resize(a, (99, 99), interpolation=2),
        lambda a: cv2.resize(a, (99, 99), interpolation=cv2.INTER_AREA),
        lambda a: np.array(a, np.float32).flags.c_contiguous, lambda a: (255 in a, a[0, 0, 0] in a, 256.5 in a),
    ],
)  # fmt: skip
def test_anything_else_gives_the_real_result(bench, function):
    assert bench.compare(function, "lazy") <= HEIGHT * WIDTH + 20 * 20


def test_rows_that_are_taken_in_turn_are_read_once(bench):
    bench.compare(lambda array: np.stack([array[row] for row in range(len(array))]), "lazy")
    assert len(bench.calls) == 2


@pytest.mark.parametrize(
    "library",
    [
        lambda a: cv2.resize(a, (90, 96), interpolation=cv2.INTER_AREA),
        lambda a: A.Compose([A.HorizontalFlip(1), A.CenterCrop(32, 32)])(image=a)["image"],
        lambda a: A.CenterCrop(32, 32)(image=a)["image"],
    ],
)
def test_a_librarys_crop_or_reduction_is_a_real_array(bench, library):
    def function(array):
        small = library(array)
        small[:8][:, :8] = 0
        small[..., 0][9] = 7
        return torch.from_numpy(small), cv2.GaussianBlur(small, (3, 3), 0)

    assert bench.compare(function, "lazy") <= 32 * 32


@pytest.mark.parametrize("seed", range(6))
def test_a_step_that_albumentations_skips_reads_nothing(bench, seed):
    def function(array):
        pipeline = A.Compose([A.Rotate(p=0.5), A.RandomCrop(32, 32)], seed=seed, save_applied_params=True)
        result = pipeline(image=array)
        return result["image"], len(result["applied_transforms"])

    rotated = function(PIXELS)[1] == 2
    assert bench.compare(function, "lazy") == (HEIGHT * WIDTH if rotated else 32 * 32)


def test_compiled_code_is_told_to_slice(bench):
    with pytest.raises(Exception, match=r"needs a slice of the image, or np.asarray\(image\)"):
        bench.lazily(lambda array: cv2.GaussianBlur(array, (3, 3), 0), "lazy", ["images"])


@pytest.mark.parametrize("detailed", [False, True])
def test_a_reduction_without_antialiasing_reads_overviews_only_where_it_stays_alike(bench, tmp_path, detailed):
    pixels = noise(768, 720, 3) if detailed else np.asarray(Image.fromarray(noise(32, 30, 3)).resize((720, 768)))
    bench.dataset = store([pixels], tmp_path / "store")
    found = bench.lazily(lambda array: cv2.resize(array, (100, 90)), "lazy", ["images"])
    error = np.mean((found.astype(float) - cv2.resize(pixels, (100, 90))) ** 2)
    assert (
        (error == 0 and not bench.reads_overviews) if detailed else (error < 255**2 / 10**3.5 and bench.reads_overviews)
    )


@pytest.mark.parametrize("spot", [False, True])
def test_grain_that_leaves_a_doubt_about_overviews_has_more_patches_read(bench, tmp_path, spot):
    pixels = noise(768, 720, 3) // 14
    if spot:
        pixels[256:384, 256:384] = noise(128, 128, 3)
    bench.dataset = store([pixels], tmp_path / "store")
    found = bench.lazily(lambda array: cv2.resize(array, (100, 90)), "lazy", ["images"])
    assert np.mean((found.astype(float) - cv2.resize(pixels, (100, 90))) ** 2) < 255**2 / 10**3.5
    assert bench.reads_overviews != spot


def test_a_slice_of_a_field_has_deep_lakes_numpy(pair):
    crop = pair.images[0, :20, :30]
    assert isinstance(crop, np.ndarray) and type(crop.numpy()) is np.ndarray and np.shares_memory(crop, crop.numpy())
    assert pair.images[:1, :20, :30].numpy().shape == (1, 20, 30, 3) and pair[0]["masks"][:5].numpy().shape == (
        5,
        WIDTH,
    )
    assert type(crop.max()) is np.uint8 and type(crop.mean()) is np.float64 and type(crop / 2) is np.ndarray
    assert repr(crop) == repr(crop.numpy()) and type(pickle.loads(pickle.dumps(crop))) is np.ndarray
    crop += 1
    assert np.array_equal(crop.numpy(), ts.open(pair._view.catalog.stores[0].url).images[0, :20, :30] + 1)
