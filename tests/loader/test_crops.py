import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

import tilestream as ts
from tests.support.pictures import hwc, ids_of, jpeg, noise, photo, psnr, reference, store, under


def samples(ds, **options):
    """Each sample of an epoch as a dict."""
    batches = list(ds.pytorch(8, **options))
    assert sum(len(batch["index"]) for batch in batches) == len(ds) * options.get("crops_per_image", 1)
    for batch in batches:
        yield from ({key: values[i] for key, values in batch.items()} for i in range(len(batch["index"])))


def chw(pixels):
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)


def test_crops_of_images_about_the_crops_size(tmp_path):
    arrays = [noise(side, side, 3) | 1 for side in (63, 64, 65)]
    ds = store(arrays, tmp_path / "store")
    with pytest.raises(ValueError, match=r"crop=64 does not fit 1 of 3 images \(smallest: sample 0, 63x63\).*pad=True"):
        ds.pytorch(crop=64)
    offsets = {(int(s["index"]), *s["box"][:2].tolist()) for s in samples(ds[1:], crop=64, crops_per_image=40)}
    assert offsets == {(0, 0, 0), (1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1)}
    (padded,) = samples(ds[:1], crop=ts.RandomCrop(64, pad=True, fill=8))
    assert np.array_equal(hwc(padded["images"]), np.pad(arrays[0], ((0, 1), (0, 1), (0, 0)), constant_values=8))


@pytest.mark.parametrize("transforms", [v1, v2])
@pytest.mark.parametrize("size", [223, (100, 301), 611])
def test_center_crop_equals_torchvisions(photos, originals, transforms, size):
    for sample in samples(photos, crop=transforms.CenterCrop(size)):
        assert torch.equal(sample["images"], transforms.CenterCrop(size)(chw(originals[sample["index"]])))


@pytest.mark.parametrize("transforms", [v1, v2])
@pytest.mark.parametrize("padding", [2, (1, 2), (0, 1, 2, 3)])
def test_padded_random_crop_gives_the_same_crops_as_torchvisions(tmp_path, transforms, padding):
    pixels = noise(6, 6, 3) | 1
    crop = transforms.RandomCrop(6, padding=padding, fill=4)
    found = samples(store([pixels], tmp_path / "store"), crop=crop, crops_per_image=400)
    torch.manual_seed(0)
    assert {hwc(s["images"]).tobytes() for s in found} == {hwc(crop(chw(pixels))).tobytes() for _ in range(400)}


@pytest.mark.parametrize("size", [8, 40])
def test_random_resized_boxes_are_distributed_as_torchvisions(tmp_path, size):
    """At size 8 the boxes are read at a reduced resolution, and at 40 they are not."""
    ds = store([noise(60, 200, 1)], tmp_path / "store")
    loader = ds.pytorch(3000, crop=ts.RandomResizedCrop(size), crops_per_image=3000, fields=["box"])
    ours = next(iter(loader))["box"].double()
    torch.manual_seed(0)
    draws = [v1.RandomResizedCrop.get_params(torch.empty(1, 60, 200), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    theirs = torch.tensor(draws).double()
    assert torch.allclose(ours.mean(0), theirs.mean(0), rtol=0.06) and torch.allclose(
        ours.std(0), theirs.std(0), rtol=0.08
    )


@pytest.fixture(scope="module", params=["jpeg", "zstd"])
def large(request, tmp_path_factory):
    files = [jpeg(photo(1301, 2150, orientation), orientation, quality=92) for orientation in (1, 7)]
    codec = "exact" if request.param == "jpeg" else "zstd"
    return store(files, tmp_path_factory.mktemp("large") / "store", codec=codec), [chw(reference(f)) for f in files]


@pytest.mark.parametrize("size", [48, 224, 500])
def test_random_resized_crops_are_close_to_torchvisions(large, size):
    ds, images = large
    for sample in samples(ds, crop=ts.RandomResizedCrop(size), crops_per_image=6):
        expected = functional.resized_crop(images[sample["index"]], *sample["box"].tolist(), [size, size])
        assert psnr(sample["images"], expected) >= 35


@pytest.mark.parametrize(
    "crop",
    [
        v2.Resize(100),
        v1.Resize(100, max_size=120),
        v2.Resize((50, 300), v2.InterpolationMode.BICUBIC),
        v1.Compose([v1.Resize(256), v1.CenterCrop(224)]),
        v2.Compose([v2.CenterCrop(1000), v2.Resize(90), v2.CenterCrop(100)]),
    ],
)
def test_resizes_and_chains_are_close_to_torchvisions(large, crop):
    ds, images = large
    for sample in samples(ds, crop=crop):
        assert psnr(sample["images"], crop(images[sample["index"]])) >= 35


def test_resizing_real_photos_is_close_and_reads_little(shared, tmp_path):
    paths = sorted(shared.glob("photos/aerial/*.jpg"))[:2]
    loader = store(paths, tmp_path / "store").pytorch(1, crop=ts.RandomResizedCrop(224), crops_per_image=10)
    images = [chw(reference(path)) for path in paths]
    for batch in loader:
        expected = functional.resized_crop(images[batch["index"]], *batch["box"][0].tolist(), [224, 224])
        assert psnr(batch["images"][0], expected) >= 35
    assert loader.stats["bytes"] / 20 < 0.1 * paths[0].stat().st_size


def test_without_overviews_a_resize_is_as_close(tmp_path):
    file = jpeg(photo(1301, 2150))
    (sample,) = samples(store([file], tmp_path / "store", overviews=False), crop=ts.Resize(64))
    assert psnr(sample["images"], v2.Resize(64)(chw(reference(file)))) >= 35


def test_a_callable_chooses_boxes(photos, originals):
    def corner(index, size, rng):
        return size[0] - 30, int(rng.integers(100)), 30, 40

    found = list(samples(photos, crop=corner, crops_per_image=3))
    assert len({int(sample["box"][1]) for sample in found}) > 6
    assert all(np.array_equal(hwc(s["images"]), originals[s["index"]][-30:, s["box"][1] :][:, :40]) for s in found)
    assert next(iter(photos.pytorch(2, crop=corner)))["images"].shape == (2, 3, 30, 40)
    assert isinstance(next(iter(photos.pytorch(1, crop=lambda i, size, rng: (0, 0, 5, 5 + i))))["images"], list)
    with pytest.raises(ValueError, match="not inside sample 0"):
        photos.pytorch(crop=lambda index, size, rng: (1, 0, *size))


def test_a_list_of_crops_gives_views(photos, originals):
    batch = next(iter(photos.pytorch(4, crop=[64, 64, ts.Resize((8, 9))])))
    assert [view.shape for view in batch["images"]] == [(4, 3, 64, 64), (4, 3, 64, 64), (4, 3, 8, 9)]
    assert not torch.equal(batch["box"][0], batch["box"][1])
    for view in (0, 1):
        for i, box, crop in zip(batch["index"], batch["box"][view], batch["images"][view], strict=True):
            assert np.array_equal(hwc(crop), under(originals[i], box))


def test_crops_of_windows_stay_inside_them(photos, originals):
    view = photos.windows([(1, 100, 200, 50, 60)])
    for sample in samples(view, crop=48, crops_per_image=10):
        assert 100 <= sample["box"][0] <= 102 and 200 <= sample["box"][1] <= 212
        assert np.array_equal(hwc(sample["images"]), under(originals[1], sample["box"]))
    (padded,) = samples(view, crop=ts.RandomCrop(64, pad=True))
    assert not padded["images"][:, 50:].any() and not padded["images"][:, :, 60:].any()


def test_what_cannot_be_a_crop_is_refused(photos):
    for crop in (v2.RandomHorizontalFlip(), v2.Compose([v2.RandomCrop(8, 2, padding_mode="edge")])):
        with pytest.raises(ValueError, match="pass that as transform"):
            photos.pytorch(crop=crop)


@pytest.mark.parametrize("crop", [None, 100, ts.CenterCrop((30, 500)), v2.RandomCrop(64), [32, 48]])
def test_masks_get_the_same_box_in_every_orientation(pairs, crop):
    for batch in pairs.pytorch(1, crop=crop):
        for images, masks in zip(
            *(batch[k] if isinstance(crop, list) else [batch[k]] for k in ("images", "masks")), strict=True
        ):
            assert np.array_equal(masks[0], ids_of(images[0][0]))


@pytest.mark.parametrize("crop", [ts.Resize((40, 50)), ts.Resize(900), ts.RandomResizedCrop(96), v2.Resize(200)])
def test_resized_masks_stay_aligned_and_gain_no_id(pairs, crop):
    for sample in samples(pairs, crop=crop):
        mask, expected = sample["masks"].numpy(), ids_of(sample["images"][0])
        assert set(np.unique(mask)) <= {0, 5, 15, 255}
        shifted = [np.roll(mask, step, axis) for step in (-1, 1) for axis in (0, 1)]
        assert all((mask == expected).mean() > (other == expected).mean() for other in shifted)


def test_masks_are_padded_with_their_own_fill(pairs):
    sample = next(samples(pairs, crop=ts.CenterCrop(640, pad=True, mask_fill=99)))
    assert (sample["masks"][0] == 99).all() and not sample["images"][:, 0].any()


@pytest.mark.parametrize("first", ["low", "high"])
def test_pairs_of_different_sizes_get_scaled_boxes(tmp_path, first):
    low = noise(50, 70, 3)
    high = low.repeat(3, 0).repeat(3, 1)
    item = {"images": low, "other_images": high} if first == "low" else {"images": high, "other_images": low}
    ds = store([item], tmp_path / "store")
    for crop in (24, ts.CenterCrop(24), lambda index, size, rng: (1, 2, 13, 14)):
        for sample in samples(ds, crop=crop, crops_per_image=8):
            small, big = sorted((sample["images"], sample["other_images"]), key=torch.numel)
            assert torch.equal(small.repeat_interleave(3, 1).repeat_interleave(3, 2), big)
            assert np.array_equal(hwc(sample["images"]), under(item["images"], sample["box"]))
    if first == "high":
        with pytest.raises(ValueError, match="multiple"):
            ds.pytorch(crop=25)
