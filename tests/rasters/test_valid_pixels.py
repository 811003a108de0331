"""No-data, alpha and a file's mask are one notion, which is GDAL's, wherever pixels are counted, reduced or sent."""

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image
from rasterio.enums import ColorInterp
from torchvision.transforms import v2

import tilestream as ts
from tests.rasters.support import area_means, by_gdal, scene
from tests.support.pictures import hwc, noise, store, under
from tilestream.errors import CorruptError

SIZE = (530, 1040)  # which has overviews at 4 and 8
KINDS = ["nodata", "alpha", "mask", "dropped alpha", "floats"]
JPEG = {"tiled": True, "compress": "jpeg", "photometric": "YCBCR"}


def coast(height, width):
    valid = np.add.outer(np.arange(height) // 3, np.arange(width)) > width // 3
    valid[height // 2 :] &= noise(height - height // 2, width) > 60
    return valid


def written(kind, path, valid):
    """Valid values are from 100 to 227, and the others 0."""
    values = (noise(*valid.shape, 3) // 2 + 100) * valid[..., None]
    if "alpha" in kind:
        return scene(path, np.dstack([values, valid * np.uint8(255)]), photometric="RGB", alpha="YES")
    if kind == "floats":
        return scene(path, values.astype(np.float32), mask=valid)
    return scene(path, values, **({"nodata": 0} if kind == "nodata" else {"mask": valid}))


def mean(ds, field="images"):
    return ds[field].mean_std(progress=False)[0]


def gdal_mean(path):
    with rasterio.open(path) as dataset:
        return dataset.read(masked=True).astype(float).mean(axis=(1, 2)).data


def exported(ds, folder, field="images"):
    ds.export(folder, progress=False)
    return sorted((folder / field).rglob("*.tif"))


@pytest.fixture(scope="module", params=KINDS)
def ortho(request, tmp_path_factory):
    folder, valid = tmp_path_factory.mktemp("ortho"), coast(*SIZE)
    path = written(request.param, folder / "a.tif", valid)
    return store(path, folder / "store", channels=3 if request.param == "dropped alpha" else None), path, valid


def test_pixels_are_exact_and_statistics_are_gdals(ortho):
    ds, path, valid = ortho
    pixels, channels = by_gdal(path)[0], ds.images.shapes[0, 2]
    assert np.array_equal(ds.images[0], pixels[..., :channels])
    assert mean(ds) == pytest.approx(gdal_mean(path)[:channels])
    window = ds.windows([(0, 200, 300, 150, 200)])
    assert mean(window)[:3] == pytest.approx(pixels[200:350, 300:500, :3][valid[200:350, 300:500]].mean(0, float))
    assert mean(ds.downsample(5.5))[:3] == pytest.approx(mean(ds)[:3], abs=1)


@pytest.mark.parametrize("factor", [2.5, 4, 8])
def test_a_downsampled_pixel_is_the_mean_of_the_valid_ones(ortho, factor):
    ds, path, valid = ortho
    found = ds.downsample(factor).images[0]
    sums, shares = (area_means(own, factor, found.shape) for own in (by_gdal(path)[0][..., :3], valid[..., None]))
    assert abs(found[..., :3] - sums / np.where(shares > 0, shares, 1)).max() <= 1
    assert found.shape[2] == 3 or np.array_equal(found[..., 3:] > 0, shares > 0)


def test_no_reduction_blends_the_gaps_in(ortho):
    ds = ortho[0]
    crops = [ts.Resize(60), ts.Resize(300, "bicubic"), ts.RandomResizedCrop(64, (0.7, 1))]
    crops.append(v2.Compose([v2.Resize(100), v2.CenterCrop((104, 150)), v2.Resize(70)]))
    results = [
        hwc(image[0]) for view in (ds, ds.downsample(1.5)) for image in next(iter(view.pytorch(crop=crops)))["images"]
    ]
    for result in (*results, *(ds.downsample(factor).images[0] for factor in (3.96, 11.3))):
        shown = result[..., :3][result[..., -1] > 0]
        assert len(shown) > 0.4 * result[..., 0].size and shown.min() >= 100 and shown.max() <= 227
    view = ds.downsample(5.5)
    assert np.array_equal(view.images[0, 31:70, 50:90], view.images[0][31:70, 50:90])


def test_exports_and_copies_keep_the_valid_pixels(ortho, tmp_path):
    ds, _, valid = ortho
    window = ds.windows([(0, 200, 300, 150, 200)])
    halved = valid.reshape(SIZE[0] // 2, 2, -1, 2).any(axis=(1, 3))
    views = [(ds, valid), (window, valid[200:350, 300:500]), (window.downsample(2), halved[100:175, 150:250])]
    for number, (view, expected) in enumerate(views):
        copy = store(view, tmp_path / f"copy{number}")
        (path,) = exported(copy, tmp_path / f"out{number}")
        pixels, found, _ = by_gdal(path)
        assert np.array_equal(found, expected) and np.array_equal(pixels, view.images[0])
        assert mean(copy) == pytest.approx(mean(view)) and mean(view) == pytest.approx(gdal_mean(path))


def test_masks_follow_their_images_through_every_change(tmp_path):
    paths = [written("mask", tmp_path / f"{n}.tif", coast(40, 60 + n)) for n in range(3)]
    paths.append(scene(tmp_path / "plain.tif", noise(40, 60, 3)))

    def holds(ds, numbers):
        ds.verify(progress=False)
        return np.allclose([mean(ds[[i]]) for i in range(len(ds))], [gdal_mean(paths[n]) for n in numbers])

    store(paths[3:], url := tmp_path / "store")
    ds = store(paths[:3], url, mode="append")
    assert holds(ds, [3, 0, 1, 2])
    ds = ds[:2].update({"images": [paths[2], paths[3]]}, progress=False)
    assert holds(ds, [2, 3, 1, 2])
    ds = store(store(ds[[2, 1]], url, mode="overwrite"), url, mode="overwrite")
    assert holds(ds, [1, 3]) and holds(store(ds, tmp_path / "retiled", tile=32), [1, 3])
    assert holds(ts.open(url, memory_cache_mb=10), [1, 3])
    (shard,) = (tmp_path / "retiled").glob("tiles-*/*-valid/c.*")
    shard.write_bytes(shard.read_bytes()[:-9] + bytes(9))
    with pytest.raises(CorruptError, match="-valid"):
        ts.open(tmp_path / "retiled").verify(progress=False)


def test_plain_crops_do_not_read_the_mask(tmp_path):
    ds = store(written("mask", tmp_path / "a.tif", coast(40, 60)), tmp_path / "store")
    next((tmp_path / "store").glob("tiles-*/*-valid/c.*")).unlink()
    (batch,) = ds.pytorch(crop=16)
    assert np.array_equal(hwc(batch["images"][0]), under(by_gdal(tmp_path / "a.tif")[0], batch["box"][0]))


@pytest.mark.parametrize("kind", ["mask", "nodata", "lossy"])
def test_gaps_in_jpeg_tiles(kind, tmp_path):
    valid = np.broadcast_to(np.arange(1040) >= (339 if kind != "nodata" else 368), (300, 1040))
    marking = {"mask": valid} if kind == "mask" else {"nodata": 0}
    path = scene(
        tmp_path / "a.tif", np.dstack([valid * np.uint8(200)] * 3), **marking, **JPEG if kind != "lossy" else {}
    )
    ds = store(path, tmp_path / "store", codec="jpeg" if kind == "lossy" else "exact")
    for view in (ds, ds.downsample(2), ds.downsample(4), ds.downsample(7)):
        assert mean(view) == pytest.approx(200, abs=0.5)
    assert np.array_equal(by_gdal(exported(ds, tmp_path / "out")[0])[1], valid)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NodataShadowWarning")
@pytest.mark.parametrize("marking", [{}, {"nodata": 7}, {"nodata": 7, "mask": np.eye(20, 30) == 0}], ids=len)
@pytest.mark.parametrize(("channels", "dtype"), [(2, "uint8"), (4, "uint16"), (4, "float32"), (5, "uint8")])
def test_a_mask_goes_before_no_data_and_that_before_alpha(marking, channels, dtype, tmp_path):
    pixels = (noise(20, 30, channels) % 9).astype(dtype)
    path = scene(tmp_path / "a.tif", pixels, photometric="RGB" if channels > 2 else "MINISBLACK", **marking)
    with rasterio.open(path, "r+") as dataset:
        dataset.colorinterp = [*dataset.colorinterp[:-1], ColorInterp.alpha]
    ds = store(path, tmp_path / "store")
    assert mean(ds) == pytest.approx(gdal_mean(path))
    assert gdal_mean(exported(ds, tmp_path / "out")[0]) == pytest.approx(gdal_mean(path))


def test_a_photo_s_alpha_counts_too(tmp_path):
    pixels = np.dstack([np.full((40, 60, 3), 200, np.uint8), np.full((40, 60), 3, np.uint8)]) * coast(40, 60)[..., None]
    ds = store([Image.fromarray(pixels)], tmp_path / "store")
    assert mean(ds)[:3].tolist() == mean(ds.downsample(8))[:3].tolist() == [200] * 3
    assert np.array_equal(ds.downsample(4).images[0, ..., 3] > 0, ds.downsample(4).images[0, ..., 0] > 0)


@pytest.mark.parametrize(
    ("dtype", "tag", "gap"),
    [
        ("float32", "-3.40282e+38", np.finfo("float32").min),
        ("float32", "-3.4e+38", np.finfo("float32").min),
        ("float32", "3.40282e+38", np.finfo("float32").max),
        ("float64", "-1.79769e+308", np.finfo("float64").min),
        ("float64", "-3.402823e+38", np.finfo("float32").min),
        ("float32", "-9999", -9999.002),
        ("float32", "-9999", -9999.01),
        ("int16", "7.5", 7),
    ],
)
def test_a_value_near_the_no_data_value_is_as_valid_as_in_gdal(dtype, tag, gap, tmp_path):
    pixels = np.full((16, 16), 5, dtype)
    pixels[:9] = gap
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, tag, True)])
    ds, valid = store(path, tmp_path / "store"), by_gdal(path)[1]
    assert np.array_equal(ds.images[0, ..., 0], pixels) and mean(ds) == pytest.approx(pixels[valid].mean())
    assert ds.downsample(2).images[0, 4, 0, 0] == pytest.approx(pixels[8:10][valid[8:10]].mean())


@pytest.mark.parametrize("kind", ["nodata", "alpha", "mask"])
def test_exported_predictions_have_the_gaps_of_their_scene(kind, tmp_path):
    valid = coast(64, 96)
    ds = store(written(kind, tmp_path / "a.tif", valid), tmp_path / "store")
    labels = scene(tmp_path / "b.tif", noise(64, 96) % 3, nodata=2)
    fields = {"predicted_masks": noise(64, 96), "coarse_masks": noise(16, 24), "fine_images": noise(128, 192, 3)}
    ds = ds.update({name: [own] for name, own in fields.items()} | {"masks": [labels]}, progress=False)
    expected = [valid, valid.reshape(16, 4, 24, 4).any(axis=(1, 3)), valid.repeat(2, 0).repeat(2, 1)]
    window = ds.windows([(0, 32, 0, 32, 96)])
    for number, view in enumerate([ds, window, store(window, tmp_path / "copy")]):
        view.export(tmp_path / str(number), progress=False)
        for name, wanted in zip([*fields, "masks"], [*expected, by_gdal(labels)[1]], strict=True):
            pixels, found, _ = by_gdal(tmp_path / str(number) / name / "a.tif")
            assert np.array_equal(found, wanted[len(wanted) // 2 if number else 0 :])
            assert np.array_equal(pixels, np.atleast_3d(view[name][0]))
    again = store(tmp_path / "0/manifest.csv", tmp_path / "again")
    assert all(np.array_equal(again[name][0], ds[name][0]) for name in fields)
    assert np.array_equal(by_gdal(*exported(again, tmp_path / "twice", "predicted_masks"))[1], valid)


def test_names_scales_and_offsets_are_exported_as_gdal_reads_them(tmp_path):
    names, scales, offsets = ("VV & VH", None, 'a<b> "µ" &amp;'), (1e-4, 1.0, 1 / 3), (-0.1, 0.0, 273.15)
    path = scene(tmp_path / "a.tif", noise(32, 32, 3, dtype="uint16"), names=names)
    with rasterio.open(path, "r+") as dataset:
        dataset.scales, dataset.offsets = scales, offsets
    ds = store(path, tmp_path / "store")
    for number, view in enumerate([ds, store(ds.downsample(2).grid(8)[:1], tmp_path / "copy")]):
        assert [view.images.info(0)[key] for key in ("scale", "offset")] == [list(scales), list(offsets)]
        with rasterio.open(exported(view, tmp_path / str(number))[0]) as dataset:
            assert (dataset.descriptions, dataset.scales, dataset.offsets) == (names, scales, offsets)


def test_grey_among_colours_has_its_scale_in_each_channel(tmp_path):
    with rasterio.open(grey := scene(tmp_path / "a.tif", noise(8, 8)), "r+") as dataset:
        dataset.scales = [0.5]
    ds = store([grey, scene(tmp_path / "b.tif", noise(8, 8, 3))], tmp_path / "store")
    with rasterio.open(exported(ds, tmp_path / "out")[0]) as dataset:
        assert list(dataset.scales) == ds.images.info(0)["scale"] == [0.5] * 3


def test_thumbnails_spend_no_contrast_on_the_gaps(tmp_path):
    heights = np.where(np.arange(64)[:, None] < 32, -9999, np.arange(100, 164)).astype(np.int16)
    ds = store(scene(tmp_path / "a.tif", heights, nodata=-9999), tmp_path / "store")
    assert np.ptp(np.asarray(ds.show(0)._panels[0].image)[-1]) > 240


def test_a_scene_s_alpha_outlasts_its_conversion_to_grey(tmp_path):
    ds = store(written("alpha", tmp_path / "a.tif", valid := coast(40, 60)), tmp_path / "store", channels=1)
    assert mean(ds) == pytest.approx(ds.images[0][valid].mean())
