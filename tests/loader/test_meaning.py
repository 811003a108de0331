"""A pipeline gives what it would give on real tensors, however much of it the loader takes over."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import tilestream as ts
from tests.support.pictures import hwc, ids_of, noise, photo, store

PIXELS, IDS = photo(301, 333), noise(301, 333) % 5
NEAREST, EXACT = v2.InterpolationMode.NEAREST, v2.InterpolationMode.NEAREST_EXACT


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return store([{"images": PIXELS, "masks": IDS}], tmp_path_factory.mktemp("pair") / "store")


def real():
    return {"images": torch.from_numpy(PIXELS).permute(2, 0, 1).contiguous(), "masks": tv_tensors.Mask(IDS)}


def first(dataset, **options):
    return next(iter(dataset.pytorch(1, num_workers=0, **options)))


@pytest.mark.parametrize(
    "tail",
    [
        [v2.RandomErasing(1)], [v2.RandomInvert(1)], [v2.RandomEqualize(1)], [v2.RandomPosterize(4, 1)],
        [v2.RandomSolarize(2, 1)], [v2.ColorJitter(0.4, 0.4)], [v2.GaussianBlur(3)], [v2.Grayscale()],
        [v2.RandomAdjustSharpness(2, 1)], [v2.RandomChannelPermutation()], [v2.RandomPhotometricDistort(p=1)],
        [v2.ToDtype(torch.float32, True), v2.GaussianNoise(), v2.Normalize([0.5] * 3, [0.2] * 3)], [v2.Resize(50)],
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:RandomErasing.. is currently passing through")
def test_v2_treats_a_lazy_mask_as_a_mask(pair, tail):
    pipeline = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.RandomCrop(224), *tail])
    batch = first(pair, transform=pipeline)
    torch.manual_seed(batch["seed"][0])
    for name, expected in pipeline(real()).items():
        torch.testing.assert_close(batch[name][0], expected, rtol=0, atol=0)


RESIZES = [
    [v2.Resize(8), v2.Resize(256)],
    [v2.Resize(200), v2.CenterCrop(150), v2.Resize((77, 91)), v2.CenterCrop(100)],
    [v2.CenterCrop(400), v2.Resize(250)],
    [v2.CenterCrop(200), v2.Resize(150)],
    [v2.Resize((190, 411), NEAREST)],
    [v2.Resize((190, 411), EXACT)],
    [v2.RandomCrop((309, 341), padding=4, fill=3), v2.CenterCrop(320)],
]


@pytest.mark.parametrize("steps", RESIZES)
@pytest.mark.parametrize("argument", ["transform", "crop"])
def test_resizes_and_paddings_follow_one_another(pair, steps, argument):
    pipeline = v2.Compose(steps)
    batch, expected = first(pair, **{argument: pipeline}), pipeline(real())
    assert (batch["images"][0].int() - expected["images"].int()).abs().float().mean() < 0.5
    # crop= reads a crop of a resized mask in one step, and older torchvisions ignore NEAREST_EXACT for masks.
    if argument == "transform" or steps not in (RESIZES[1], RESIZES[5]):
        assert torch.equal(batch["masks"][0], expected["masks"])


@pytest.mark.parametrize("argument", ["transform", "crop"])
@pytest.mark.parametrize("mode", [v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC])
def test_a_resizes_filter_reaches_past_a_later_crop_but_not_past_an_earlier_one(tmp_path, argument, mode):
    pixels = noise(150, 170, 3)
    ds = store([pixels], tmp_path / "store")
    for pipeline in (
        v1.Compose([v1.Resize(101, mode), v1.CenterCrop(30)]),
        v1.Compose([v1.CenterCrop(60), v1.Resize(41, mode), v1.CenterCrop((41, 30))]),
    ):
        found = hwc(first(ds, **{argument: pipeline})["images"][0])
        assert np.abs(found.astype(int) - np.asarray(pipeline(Image.fromarray(pixels)))).max() <= 1


@pytest.mark.parametrize("mode", [NEAREST, EXACT])
def test_nearest_means_what_it_does_for_the_images_type(pair, mode):
    pipeline = v1.Compose([v1.Resize((40, 57), mode), v1.CenterCrop(30)])
    options = {"transform": pipeline, "fields": ["images"]}
    assert torch.equal(first(pair, **options)["images"][0], pipeline(real()["images"]))
    assert np.array_equal(hwc(first(pair, image_type="pil", **options)["images"][0]), pipeline(Image.fromarray(PIXELS)))


class RemembersItsBox:
    def __call__(self, sample):
        self.top = random.randrange(200)
        image = sample["images"][:, self.top : self.top + 64, :64].float()
        return image, sample["masks"][self.top : self.top + 64, :64].long()


@pytest.mark.parametrize("cache", [False, True])
def test_a_transform_is_never_interleaved_with_another_call(place, cache, tmp_path):
    store([{"images": (image := noise(300, 70, 3, seed=i)), "masks": ids_of(image[..., 0])} for i in range(8)], place)
    ds = ts.open(place.url, storage_options=place.options, disk_cache=tmp_path / "cache" if cache else None)
    ((images, masks),) = ds.pytorch(8, transform=RemembersItsBox(), num_workers=1)
    assert np.array_equal(masks, ids_of(images[:, 0]))


@pytest.mark.parametrize(("argument", "value"), [("mask_fill", -100), ("mask_fill", 256), ("fill", 0.5), ("fill", -1)])
def test_a_fill_that_the_field_cannot_hold_is_refused_if_it_is_needed(pair, argument, value):
    with pytest.raises(ValueError, match=f"^{argument}={value} is no uint8"):
        pair.pytorch(crop=ts.RandomCrop(320, pad=True, **{argument: value}))
    assert first(pair, crop=ts.RandomCrop(300, pad=True, **{argument: value}))["masks"].shape == (1, 300, 300)


def test_a_signed_mask_takes_a_negative_fill(tmp_path):
    ds = store([{"images": noise(20, 20), "masks": np.ones((20, 20), "i2")}], tmp_path / "store")
    assert first(ds, crop=ts.RandomCrop(32, pad=True, mask_fill=-100))["masks"][0, -1, -1] == -100


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_mask_is_resized_as_its_upright_self(tmp_path, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    for name, pixels in (("image", PIXELS), ("mask", IDS)):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png", exif=tags)
    ds = store([{"images": tmp_path / "image.png", "masks": tmp_path / "mask.png"}], tmp_path / "store")
    resize = v2.Resize((164, 170))
    assert torch.equal(first(ds, transform=v2.Compose([resize]))["masks"][0], resize(tv_tensors.Mask(ds.masks[0])))
