"""Rasters agree with GDAL, keep their no-data value, and go back to their place."""

import sys

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from PIL import Image
from torchvision.transforms import v2

import tilestream as ts
from tests.rasters.support import UTM, by_gdal, scene
from tests.support.pictures import noise, photo, psnr, store
from tilestream.errors import SourceError

ROTATED = rasterio.Affine(0.3, 0.1, 12.5, 0.1, -0.3, 48.25)
LOCAL = "+proj=tmerc +lat_0=1.5 +lon_0=7.25 +k=0.9 +x_0=10 +ellps=GRS80 +units=m"
GAPS = [("float32", -32767), ("float32", np.nan), ("float32", -3.4028234663852886e38), ("int16", -9999), ("uint8", 0)]


def assert_same_place(info, facts):
    assert rasterio.CRS.from_user_input(info["crs"]) == facts["crs"]
    assert info["transform"] == pytest.approx(tuple(facts["transform"])[:6], rel=1e-12)
    np.testing.assert_equal(info["nodata"], facts["nodata"])


def terrain(dtype, nodata, size=(1100, 1030)):
    """Heights from 100 to 227, with a coast and scattered holes."""
    pixels = (photo(*size)[..., 0] // 2 + 100).astype(dtype)
    gaps = (np.add.outer(np.arange(size[0]) // 3, np.arange(size[1])) < 501) | (noise(*size) < 9)
    pixels[gaps] = nodata
    return pixels, gaps


def test_real_rasters_equal_gdal_also_after_an_export(shared, tmp_path):
    paths = sorted(path for path in (shared / "samples/geo").rglob("*") if path.is_file())
    assert len(paths) == 6
    for number, path in enumerate(paths):
        ds, (pixels, _, facts) = store(path, tmp_path / f"store{number}"), by_gdal(path)
        assert psnr(ds.images[0], pixels) > 45 if "jpeg" in path.name else np.array_equal(ds.images[0], pixels, True)
        assert_same_place(ds.images.info(0), facts)
        assert ds.images.info(0)["channel_names"] == (list(facts["names"]) if any(facts["names"]) else None)
        ds.export(tmp_path / f"out{number}", progress=False)
        exported, _, found = by_gdal(next((tmp_path / f"out{number}/images").iterdir()))
        assert np.array_equal(exported, pixels, True) and found["names"] == facts["names"]
        assert_same_place(ds.images.info(0), found)


@pytest.mark.parametrize(
    "options",
    [{}, {"crs": LOCAL, "transform": ROTATED}, {"crs": "EPSG:4326", "ENDIANNESS": "BIG"}, {"BIGTIFF": "YES"}],
    ids=str,
)
@pytest.mark.parametrize("anchor", ["Area", "Point"])
def test_the_georeference_is_gdals(options, anchor, tmp_path):
    path = scene(tmp_path / "a.tif", noise(30, 40, 5), names=list("abcde"), **options)
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(AREA_OR_POINT=anchor)
    ds = store([path, path.read_bytes()][anchor == "Point" :][:1], tmp_path / "store")
    assert_same_place(ds.images.info(0), by_gdal(path)[2])
    assert ds.images.info(0)["channel_names"] == list("abcde") and ds.images.info(0)["mpp"] is None


@pytest.mark.parametrize(("image", "world"), [("a.tif", "a.tfw"), ("a.png", "a.pgw"), ("A.JPG", "A.JGW")])
def test_world_files(image, world, tmp_path):
    Image.fromarray(photo(30, 40)).save(tmp_path / image)
    (tmp_path / world).write_text("2\n0\n0\n-2\n101\n199\n")
    ds = store(tmp_path / image, tmp_path / "store")
    assert ds.images.info(0)["transform"] == (2, 0, 100, 0, -2, 200)
    ds.export(tmp_path / "out", progress=False)
    pixels, _, facts = by_gdal(next((tmp_path / "out/images").iterdir()))
    assert np.array_equal(pixels, ds.images[0]) and tuple(facts["transform"])[:6] == (2, 0, 100, 0, -2, 200)


@pytest.mark.parametrize(
    ("name", "driver"), [("a.img", "HFA"), ("a.bsq", "ENVI"), ("a.dat", "ENVI"), ("a.bil", "EHdr"), ("a.vrt", "VRT")]
)
def test_what_only_gdal_reads(name, driver, tmp_path, monkeypatch):
    monkeypatch.setattr("tilestream._ingest.write.tiles.encode._BLOCK_PIXELS", 1)
    (tmp_path / "in").mkdir()
    source, path = scene(tmp_path / "a.tif", noise(300, 400, 4, dtype="int16"), nodata=7), tmp_path / "in" / name
    rasterio.shutil.copy(source, path, driver=driver)
    ds, (pixels, _, facts) = store(tmp_path / "in", tmp_path / "store"), by_gdal(path)
    assert len(ds) == 1 and np.array_equal(ds.images[0], pixels) and ds.images.dtype == np.int16
    assert_same_place(ds.images.info(0), facts)
    scene(tmp_path / "in/b.tif", pixels)
    both = store(tmp_path / "in", tmp_path / "both")
    assert sorted([*both.paths, *both.skipped]) == [name, "b.tif"]
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(SourceError, match=r"tilestream\[geo\]"):
        store(path, tmp_path / "without")


def test_without_rasterio_a_scene_opens_but_is_not_exported(tmp_path, monkeypatch):
    placed = store(scene(tmp_path / "a.tif", noise(30, 40), nodata=3), tmp_path / "placed")
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert placed.images.info(0)["crs"] == "EPSG:32633"
    with pytest.raises(ImportError, match=r"tilestream\[geo\]"):
        placed.export(tmp_path / "out", progress=False)


@pytest.mark.parametrize("layout", [{"compress": "deflate"}, {"compress": "jpeg"}], ids=str)
def test_tiles_that_a_sparse_file_leaves_out(layout, tmp_path):
    pixels = np.full((600, 600, 3), 200, np.uint8)
    pixels[:256, :256] = 90
    path = scene(tmp_path / "a.tif", pixels, nodata=200, tiled=True, sparse_ok=True, **layout)
    with tifffile.TiffFile(path) as file:
        assert not all(file.pages.first.databytecounts)
    assert np.array_equal(store(path, tmp_path / "store").images[0], by_gdal(path)[0])


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (terrain("float32", np.nan, (300, 700))[0], {"compress": "lerc", "nodata": np.nan}),
        (np.dstack([photo(300, 400), (noise(300, 400) > 99) * np.uint8(255)]), {"compress": "lerc", "alpha": "yes"}),
        (photo(300, 400), {"compress": "jpeg", "photometric": "minisblack"}),
        (photo(300, 400), {"compress": "jpeg", "interleave": "band"}),
        (np.zeros((300, 400), np.int16), {"sparse_ok": True, "nodata": 0}),
    ],
)
def test_geotiffs_that_tifffile_misreads(pixels, options, tmp_path):
    path = scene(tmp_path / "a.tif", pixels, tiled=True, **options)
    ds, (expected, _, facts) = store([path.read_bytes()], tmp_path / "store"), by_gdal(path)
    assert np.array_equal(ds.images[0], expected, True)
    assert_same_place(ds.images.info(0), facts)


def test_a_photo_s_no_data_value_beside_it(tmp_path):
    pixels = np.pad(np.full((64, 64, 3), 100, np.uint8), [(0, 0), (64, 0), (0, 0)])
    ds = store(scene(tmp_path / "a.jpg", pixels, driver="JPEG", nodata=0), tmp_path / "store")
    assert ds.images.mean_std(progress=False)[0] == pytest.approx(100) and len(ds.grid(64, on="foreground")) == 1


def test_a_new_image_of_the_same_size_takes_the_old_one_s_place(tmp_path):
    ds = store([scene(tmp_path / f"{name}.tif", noise(40, 40, 3), nodata=7) for name in "ab"], tmp_path / "store")
    before = ds.images.info(0)
    ds = ds[:1].update({"images": [np.full((40, 40, 3), 7, np.uint8)]}, progress=False)
    assert ds.images.info(0) == before and not len(ds[:1].grid(40, on="foreground"))
    ds = ds.update({"images": [np.ones((side, 40), "f4") for side in (40, 20)]}, progress=False)
    assert ds.images.info(0) == before | {"nodata": None} and ds.images.info(1)["transform"] is None


@pytest.mark.parametrize(("dtype", "nodata"), GAPS)
def test_no_data_is_never_blended_or_counted(dtype, nodata, tmp_path):
    pixels, gaps = terrain(dtype, nodata)
    ds = store(scene(tmp_path / "a.tif", pixels, nodata=nodata), tmp_path / "store")
    crops = [
        ts.Resize(200), ts.Resize(700, "bicubic"), ts.Resize(1500, "lanczos"), ts.RandomResizedCrop(64, (0.7, 1)),
        v2.Compose([v2.Resize(300), v2.CenterCrop(290), v2.Resize(100)]),
    ]  # fmt: skip
    results = [image[0].numpy() for image in next(iter(ds.pytorch(crop=crops)))["images"]]
    results += [ds.downsample(factor).images[0] for factor in (1.5, 2, 4, 8, 11.3)]
    for result in results:
        missing = np.isnan(result) | (result == np.array(nodata, dtype))
        assert 0.1 < missing.mean() < 0.45 and result[~missing].min() >= 100 and result[~missing].max() <= 227
    mean, std = ds.images.mean_std(progress=False)
    assert (mean[0], std[0]) == pytest.approx((pixels[~gaps].mean(dtype=float), pixels[~gaps].std(dtype=float)))
    corner = np.where(gaps, np.nan, pixels)[-4:, -6:-2]
    assert ds.downsample(4).images[0, -1, -2, 0] == pytest.approx(np.nanmean(corner), abs=0.51)


def test_each_image_has_its_own_no_data_value_and_a_mean_never_becomes_it(tmp_path):
    pixels = np.tile(np.array([[4, 6]], np.int16), (64, 32))
    paths = [scene(tmp_path / f"{nodata}.tif", pixels, nodata=nodata) for nodata in (4, 5, 6, None)]
    ds = store(paths, tmp_path / "store")
    assert [np.unique(image).tolist() for image in ds.downsample(2).images] == [[6], [4], [4], [5]]
    assert [ds[[i]].images.mean_std(progress=False)[0][0] for i in range(4)] == [6, 5, 4, 5]


@pytest.mark.parametrize("factor", [1, 2, 2.5])
def test_exported_windows_and_predictions_lie_at_their_place(factor, tmp_path):
    pixels = noise(301, 402, 4, dtype="uint16")
    ds = store(scene(tmp_path / "a.tif", pixels, transform=ROTATED, nodata=0), tmp_path / "store")
    grid = ds.downsample(factor).grid(64, 48)
    outputs = (batch["images"][:, :3].float() for batch in grid.pytorch(8, shuffle=False))
    ds = ds.update({"predicted_masks": grid.stitch(outputs, argmax=True)}, progress=False)
    small = ds.downsample(factor)
    assert np.array_equal(small.predicted_masks[0], small.images[0, :, :, :3].argmax(axis=2))
    ds.export(tmp_path / "whole", progress=False)
    ids, _, facts = by_gdal(tmp_path / "whole/predicted_masks/a.tif")
    assert np.array_equal(ids[..., 0], ds.predicted_masks[0]) and ids.shape[:2] == (301, 402)
    assert (facts["crs"], facts["nodata"]) == (UTM["crs"], None) and facts["transform"].almost_equals(ROTATED, 1e-9)
    windows = small.windows([(0, 30, 41, 20, 25)])
    expected = rasterio.Affine(
        0.3 * factor, 0.1 * factor, 12.5 + 15.3 * factor, 0.1 * factor, -0.3 * factor, 48.25 - 4.9 * factor
    )
    for number, view in enumerate([windows, store(windows, tmp_path / "copy")]):
        view.export(tmp_path / str(number), progress=False)
        for field in ("images", "predicted_masks"):
            found, _, facts = by_gdal(tmp_path / str(number) / field / "a.tif")
            assert facts["transform"].almost_equals(expected, 1e-9) and facts["crs"] == UTM["crs"]
            assert np.array_equal(found, np.atleast_3d(small[field][0, 30:50, 41:66]))


def test_a_smaller_mask_covers_the_same_ground(tmp_path):
    ds = store(scene(tmp_path / "a.tif", noise(64, 96, 3)), tmp_path / "store")
    ds = ds.update({"masks": [noise(16, 24)]}, progress=False)
    assert ds.masks.info(0)["transform"] == (40, 0, 500_000, 0, -40, 4_600_000)
    assert ds.windows([(0, 8, 4, 16, 16)]).masks.info(0)["transform"] == (40, 0, 500_040, 0, -40, 4_599_920)


def test_what_is_known_follows_its_image_through_every_change(tmp_path):
    paths = [scene(tmp_path / f"{n}.tif", noise(40, 40, 3), nodata=n) for n in range(3)]
    Image.fromarray(noise(40, 40, 3)).save(plain := tmp_path / "plain.png")

    def values(ds):
        return [ds.images.info(i)["nodata"] for i in range(len(ds))]

    url = tmp_path / "store"
    first = store([plain], url)
    assert values(first) == [None] and set(first.images.info(0).values()) == {None}
    ds = store([plain, *paths, plain], url, mode="append")
    assert values(ds) == [None, None, 0, 1, 2, None]
    ds = ds[[2, 5]].update({"images": [plain, paths[2]]}, progress=False)
    assert values(ds) == [None, None, None, 1, 2, 2]
    ds = store(store(ds[[4, 0, 3]], url, mode="overwrite"), url, mode="overwrite")
    assert values(ds) == values(store(ds, tmp_path / "copy", tile=32)) == [2, None, 1]
    assert values(ts.concat([store([plain], tmp_path / "photos"), ds[::-1]])) == [None, 1, None, 2]
    ds.verify(progress=False)
