"""A downsampled view is a dataset of smaller images, however it is read."""

import pickle

import cv2
import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import v2

import tilestream as ts
from tests.rasters.support import aperio, area_means, jpeg_tiff
from tests.support.pictures import hwc, ids_of, jpeg, noise, photo, psnr, reference, same, store, under

FACTORS = [1, 1.002, 2, 3, 3.96, 4, 5.5, 8, 12]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Lossless, as a JPEG, and as a turned JPEG, each with a mask."""
    pixels = photo(1103, 1501)
    images = [pixels, jpeg(pixels, quality=95), jpeg(pixels, 7, quality=95)]
    upright = [pixels, *map(reference, images[1:])]
    blobs = [ids_of(np.asarray(Image.fromarray(own[::40, ::40, 0]).resize(own.shape[1::-1]))) for own in upright]
    samples = [{"images": image, "masks": mask} for image, mask in zip(images, blobs, strict=True)]
    return store(samples, tmp_path_factory.mktemp("pairs") / "store"), upright, blobs


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    paths = [jpeg_tiff(folder / f"{mpp}.svs", photo(1100, 1300), 240, **aperio(mpp)) for mpp in (0.25, 0.504, 0.2527)]
    return store([*paths, jpeg_tiff(folder / "unknown.tif", photo(300, 300))], folder / "store")


@pytest.mark.parametrize("factor", FACTORS)
def test_a_pixel_is_the_mean_of_its_area_or_the_id_near_its_centre(pairs, factor):
    ds, upright, masks = pairs
    view = ds.downsample(factor)
    for image, mask, full, ids, shape in zip(view.images, view.masks, upright, masks, view.images.shapes, strict=True):
        rounded = np.ceil if factor % 1 == 0 else np.rint
        assert list(image.shape) == shape.tolist() == [*rounded(np.divide(full.shape[:2], factor)), 3]
        expected = area_means(full, factor, image.shape)
        assert (
            abs(image - expected).max() <= (0.5 if factor == 2 else 0.8) if factor < 3.9 else psnr(image, expected) > 31
        )
        centres = [
            ((np.arange(n) + 0.5) * factor).astype(int).clip(0, m - 1)
            for n, m in zip(mask.shape, ids.shape, strict=True)
        ]
        assert (mask == ids[np.ix_(*centres)]).mean() > (0.9999 if factor < 4 else 0.9)
    if factor == 4:
        assert np.array_equal(view.images[0], Image.fromarray(upright[0]).reduce(4))


@pytest.mark.parametrize(("blur", "dtype", "turn"), [(0.1, "uint8", 1), (2, "uint16", 1), (2, "uint8", 3)])
def test_fine_detail_is_kept_at_any_factor(blur, dtype, turn, tmp_path):
    grain = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(1102, 1202)), (0, 0), blur)
    pixels = (128 + 35 * grain / grain.std()).clip(0, 255).astype(dtype)
    ds = store([pixels if turn == 1 else jpeg(pixels, turn, quality=95)], tmp_path / "store", codec="zstd")
    full = ds.images[0]
    for factor in (3.96, 4, 4.03, 4.5, 6, 7.9, 8.1, 10, 15.8):
        found = ds.downsample(factor).images[0]
        both = (found, area_means(full, factor, found.shape))
        kept, true = (cv2.Laplacian(own[:-1, :-1].astype(float), -1).var() for own in both)
        assert 0.8 < kept / true < 1.3, factor


@pytest.mark.parametrize("factor", FACTORS[1:])
def test_slices_crops_grids_and_transforms_agree_to_the_bit(pairs, factor):
    view = pairs[0].downsample(factor)
    whole = {name: list(view[name]) for name in ("images", "masks")}
    assert np.array_equal(view.images[2, 5:71, -40:], whole["images"][2][5:71, -40:])
    loaders = [
        view.pytorch(crop=64, crops_per_image=6),
        view.grid(80)[::7].pytorch(),
        view.pytorch(crop=ts.CenterCrop(9)),
    ]
    for batch in (batch for loader in loaders for batch in loader):
        for image, mask, box in zip(batch["images"], batch["masks"], batch["box"], strict=True):
            assert any(
                np.array_equal(hwc(image), under(whole["images"][i], box))
                and np.array_equal(mask, under(whole["masks"][i], box))
                for i in range(3)
            )
    lazy = view.pytorch(
        shuffle=False, transform={"images": lambda image: image[:, 11:50, 7:60]}, fields=["images"], num_workers=0
    )
    for image, full in zip(next(iter(lazy))["images"], whole["images"], strict=True):
        assert np.array_equal(hwc(image), full[11:50, 7:60])


@pytest.mark.parametrize("size", [24, 150, 400])
@pytest.mark.parametrize("factor", [1.5, 4])
def test_resizes_are_those_of_the_smaller_image(pairs, factor, size):
    view = pairs[0].downsample(factor)
    for options in ({"crop": ts.Resize((size, size))}, {"transform": v2.Resize((size, size)), "num_workers": 0}):
        (batch,) = view.pytorch(shuffle=False, fields=["images"], **options)
        for image, full in zip(batch["images"], view.images, strict=True):
            assert psnr(hwc(image), Image.fromarray(full).resize((size, size), Image.BILINEAR)) > 35


@pytest.mark.parametrize(("factor", "level"), [(3, 1), (3.96, 4), (4, 4), (7, 4), (8, 8), (100, 8)])
def test_the_nearest_finer_level_is_read(pairs, factor, level):
    view = pairs[0].downsample(factor)._view
    planned = view.plan("images", np.arange(3), np.tile([0, 0, 8, 8], (3, 1)))
    assert set(view.catalog.images["images"].level_table["reduction"][planned.windows["level"]]) == {level}


def test_mpp_brings_each_slide_to_one_scale(slides, tmp_path):
    view = slides[:3].downsample(mpp=0.5)
    assert view.images.shapes[:, :2].tolist() == [[550, 650], [1109, 1310], [556, 657]]
    assert [view.images.info(i)["mpp"] for i in range(3)] == pytest.approx([0.5] * 3)
    assert np.array_equal(view.images[0], slides.downsample(2).images[0])
    assert np.array_equal(view.downsample(2).images[2], view.downsample(mpp=1).images[2])
    assert view.pytorch(crop=550)
    with pytest.raises(ValueError, match="does not fit 1 of 3"):
        view.pytorch(crop=551)
    copy = store(view, tmp_path / "copy")
    assert all(map(np.array_equal, copy.images, view.images)) and copy.images.info(1)["mpp"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mpp": 1}, ValueError, r"sample 3 \(.*unknown\.tif\) states none"),
        ({}, TypeError, "a factor or mpp="),
        ({"factor": 2, "mpp": 1}, TypeError, "not both"),
        ({"factor": 0.5}, ValueError, "factor must be from 1"),
        ({"factor": "2"}, TypeError, "factor must be a number"),
        ({"mpp": float("nan")}, ValueError, "mpp must be a finite"),
    ],
)
def test_what_cannot_be_downsampled_is_refused_by_name(slides, arguments, error, message):
    with pytest.raises(error, match=message):
        slides.downsample(**arguments)


def test_a_slide_is_not_enlarged(slides):
    with pytest.raises(ValueError, match=r"mpp=0.25 is finer than sample 1 \(.*0\.504\.svs\)"):
        slides[:3].downsample(mpp=0.25)


def test_counts_statistics_and_aims_are_of_the_smaller_masks(pairs):
    view = pairs[0].downsample(5.5)
    masks = list(view.masks)
    assert view.masks.counts(progress=False)[:, 15].tolist() == [(mask == 15).sum() for mask in masks]
    mean = np.concatenate([image.reshape(-1, 3) for image in view.images]).mean(axis=0)
    assert view.images.mean_std(progress=False)[0] == pytest.approx(mean)
    every, kept = view.grid(8), view.grid(8, on="masks", classes=[255])
    wanted = [(under(masks[i], box) == 255).any() for i, box in zip(every.indices, every.box, strict=True)]
    assert np.array_equal(kept.box, every.box[wanted]) and 0 < len(kept) < len(every)
    for batch in view.pytorch(crop=ts.RandomCrop(4, on="masks", classes=[255]), crops_per_image=100):
        assert (batch["masks"] == 255).flatten(1).any(dim=1).float().mean() > 0.9


@pytest.mark.parametrize(
    ("factor", "size", "mask_size"), [(2, (48, 76), (12, 19)), (3, (32, 51), (32, 51)), (4, (24, 38), (24, 38))]
)
def test_fields_of_other_sizes_do_not_change_the_images(factor, size, mask_size, tmp_path):
    ids = noise(24, 38) % 2
    ds = store([{"images": photo(96, 152), "masks": ids, "fine_images": photo(192, 304)}], tmp_path / "store")
    view = ds.downsample(factor)
    shapes = [view[name][0].shape[:2] for name in ("images", "masks", "fine_images")]
    assert shapes == [size, mask_size, (2 * size[0], 2 * size[1])]
    rows, columns = (((np.arange(n) + 0.5) * factor * size[0] / mask_size[0] / 4).astype(int) for n in mask_size)
    assert np.array_equal(view.masks[0], ids[np.ix_(rows, columns)])
    (batch,) = view.pytorch(crop=ts.RandomCrop(16, on="masks"))
    assert np.array_equal(batch["masks"][0], under(view.masks[0], batch["box"][0] * mask_size[0] // size[0]))


def test_windows_keep_their_place_and_grids_still_stitch(pairs):
    ds = pairs[0]
    assert np.array_equal(
        ds.windows([(0, 400, 800, 200, 120)]).downsample(4).images[0], ds.downsample(4).images[0, 100:150, 200:230]
    )
    grid = ds[:1].grid(512, 384).downsample(4)
    (image,) = grid.stitch(batch["images"].float() for batch in grid.pytorch(shuffle=False))
    assert np.array_equal(image, ds.downsample(4).images[0])


def test_scales_can_be_joined_cached_pickled_and_shown(pairs, tmp_path):
    ds = pairs[0]
    both = ts.concat([ds[:1], ds[:1].downsample(2), ds[1:2].downsample(8)])
    assert both.images.shapes[:, 0].tolist() == [1103, 552, 138]
    cached = ts.open(ds._view.catalog.stores[0].url, memory_cache_mb=100).downsample(2)
    for other in (cached, cached, pickle.loads(pickle.dumps(ds.downsample(2)))):
        assert same(list(other.pytorch(crop=99)), list(ds.downsample(2).pytorch(crop=99)))
    with pytest.raises(ValueError, match="another view"):
        cached.pytorch().load_state_dict(ds.pytorch().state_dict())
    assert "138 x 188" in both.show()._repr_html_()
    assert "4 of 30 tiles" in ds.downsample(5).show(0, box=(90, 90, 50, 50))._repr_html_()
    both.export(tmp_path / "out", progress=False)
    assert all(map(np.array_equal, store(tmp_path / "out/manifest.csv", tmp_path / "again").images, both.images))


def test_an_update_of_the_view_is_stored_at_full_size(tmp_path):
    ds = store([photo(101, 150), photo(64, 64)], tmp_path / "store")
    ids = [noise(26, 38), noise(16, 16)]
    ds = ds.downsample(4).update({"masks": ids, "score": [1, 2]}, progress=False)
    assert ds.masks.shapes[:, :2].tolist() == [[101, 150], [64, 64]]
    assert all(map(np.array_equal, ds.downsample(4).masks, ids))
    small = store(ds.downsample(4), tmp_path / "store", mode="overwrite")
    assert all(map(np.array_equal, small.masks, ids)) and small.score[:].tolist() == [1, 2]
