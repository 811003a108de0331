"""Crops, grids and weights that find tissue or valid data."""

import numpy as np
import pytest

import tilestream as ts
from tests.rasters.support import aperio, by_gdal, by_openslide, jpeg_tiff, scene, stained
from tests.support.pictures import jpeg, noise, photo, reference, same, store, under
from tilestream._format import foreground


def crops(view, size, count=300):
    loader = view.pytorch(100, crop=ts.RandomCrop(size, on="foreground"), crops_per_image=count, fields=["box"])
    return np.concatenate([batch["box"] for batch in loader])


def shares(where, boxes):
    return np.array([under(where, box).mean() for box in boxes])


def islands(height=500, width=700):
    valid = np.zeros((height, width), bool)
    valid[40:300, 333:600] = True
    valid[400:460, 20:90] = noise(60, 70) < 40
    valid[7, 9] = valid[-1, -1] = True
    return valid


def marked_by(kind, valid, folder):
    """A source whose valid data is told in this way."""
    values = noise(*valid.shape, 3) // 2 + 1
    if kind == "nodata":
        values[..., 0] = 0  # a pixel is valid if any band is
        return scene(folder / "a.tif", values * valid[..., None], nodata=0)
    if kind == "alpha":
        return scene(folder / "a.tif", np.dstack([values, valid * np.uint8(255)]), photometric="RGB", alpha="YES")
    if kind == "mask":
        return scene(folder / "a.tif", values, mask=valid, tiled=True, compress="jpeg", photometric="YCBCR")
    floats = np.where(valid[..., None], values, np.nan).astype(np.float32)
    return scene(folder / "a.tif", floats) if kind == "nan" else [floats]


@pytest.mark.parametrize("kind", ["nodata", "alpha", "mask", "nan", "array"])
@pytest.mark.parametrize("most", [8192, 40])
def test_valid_data_is_found_to_the_pixel(kind, most, tmp_path, monkeypatch):
    monkeypatch.setattr(foreground, "_MOST_PATCHES", most)
    monkeypatch.setattr("tilestream._ingest.write.tiles.encode._BLOCK_PIXELS", 50_000)
    valid = islands()
    ds = store(marked_by(kind, valid, tmp_path), tmp_path / "store", **({} if kind == "mask" else {"tile": 48}))
    assert shares(valid, crops(ds, 1)).all() and shares(valid, boxes := crops(ds, 50, 2000)).all()
    assert (boxes[:, 1] < 100).any() and len(np.unique(boxes, axis=0)) > 1500
    for size in (23, 64):
        every, kept = ds.grid(size).box, {*map(tuple, ds.grid(size, on="foreground").box)}
        wanted = {*map(tuple, every[shares(valid, every) > 0])}
        assert wanted == kept
        assert len(kept) < 0.6 * len(every)
    assert shares(valid, crops(ds.grid(23, on="foreground"), 2, 1)).all()


@pytest.mark.parametrize("name", ["cog_nodata_nan.tif", "cog_rgb_mask.tif"])
def test_real_rasters(name, shared, tmp_path):
    path = shared / "samples/geo" / name
    ds, valid = store(path, tmp_path / "store"), by_gdal(path)[1]
    assert shares(valid, crops(ds, 1, 2000)).all()


@pytest.mark.parametrize("factor", [1, 4])
def test_crops_of_the_real_slide_hold_tissue(factor, shared, tmp_path):
    path = shared / "samples/slides/cmu-1-small-region.svs"
    ds, tissue = store(path, tmp_path / "store").downsample(factor), np.ptp(by_openslide(path), axis=2) > 25
    for size in (224, 256):
        assert (shares(tissue, crops(ds, size // factor, 1000) * factor) > 0.05).mean() > 0.95
    every, kept = ds.grid(256 // factor).box, ds.grid(256 // factor, on="foreground").box
    assert {*map(tuple, every[shares(tissue, every * factor) > 0.02])} <= {*map(tuple, kept)}
    assert len(kept) < 0.7 * len(every)


@pytest.mark.parametrize("kind", ["slide", "no overviews", "array", "turned photo", "grey"])
def test_tissue_is_found_whatever_the_file(kind, tmp_path):
    pixels, tissue = stained(900, 1300)
    pixels[:, :40], pixels[-30:] = 0, 120  # a scanner's black margin, and a coverslip's edge
    source = {
        "array": pixels,
        "grey": np.where(tissue, 140, 240).astype(np.uint8),
        "turned photo": jpeg(pixels, 6),
    }.get(kind)
    source = jpeg_tiff(tmp_path / "a.svs", pixels, 240, **aperio(0.5)) if source is None else source
    if kind == "turned photo":
        tissue = reference(jpeg(tissue * np.uint8(255), 6))[..., 0] > 127
    ds = store([source], tmp_path / "store", overviews=kind != "no overviews")
    assert (shares(tissue, crops(ds, 64)) > 0).mean() > 0.97
    every, kept = ds.grid(100).box, ds.grid(100, on="foreground").box
    assert {*map(tuple, every[shares(tissue, every) > 0.02])} <= {*map(tuple, kept)}
    assert (shares(tissue, kept) > 0).mean() > 0.85


def test_a_stored_foreground_costs_no_pixels(tmp_path, monkeypatch):
    ds = store(jpeg_tiff(tmp_path / "a.svs", stained(900, 1300)[0], **aperio(0.5)), tmp_path / "store")
    copy = store(ds, tmp_path / "copy")
    monkeypatch.setattr("tilestream._dataset.view.read_now", None)
    assert np.array_equal(crops(ds, 64), crops(copy, 64)) and len(ds.downsample(mpp=2).grid(32, on="foreground"))


def test_weights_follow_the_area_of_the_foreground(tmp_path):
    paths = []
    for rows in (0, 10, 30, 60):
        paths.append(scene(tmp_path / f"{rows}.tif", (np.arange(90) < rows)[:, None] * np.ones(50, np.uint8), nodata=0))
    ds = store(paths, tmp_path / "store")
    for view in (ds, ds.downsample(2), ds.windows([(i, 0, 0, 70, 20) for i in range(4)])):
        loader = view.pytorch(100, sampler=ts.Weighted("foreground", samples=100), fields=["index"])
        assert np.bincount(next(iter(loader))["index"]).tolist() == pytest.approx([0, 10, 30, 60], abs=1)
    with pytest.raises(ValueError, match="foreground must be above zero"):
        ds[:1].pytorch(sampler=ts.Weighted("foreground"))
    assert len(np.unique(crops(ds[:1], 8), axis=0)) > 200 and not len(ds[:1].grid(8, on="foreground"))


def test_a_file_s_own_mask_survives_a_copy_that_encodes_anew(tmp_path):
    ds = store(marked_by("mask", valid := islands(), tmp_path), tmp_path / "store")
    copy = store(ds.windows([(0, 100, 200, 300, 400)]), tmp_path / "copy")
    assert (shares(valid[100:, 200:], crops(copy, 1)) > 0).all()


def test_aimed_batches_do_not_depend_on_workers(tmp_path):
    ds = store([stained(300, 400, seed)[0] for seed in range(3)], tmp_path / "store")
    crop = [ts.RandomResizedCrop(32, (0.01, 0.1), on="foreground", p=0.5), ts.RandomCrop(32, on="foreground")]
    assert same(*(list(ds.pytorch(4, crop=crop, crops_per_image=5, num_workers=count)) for count in (0, 2)))


def test_what_has_no_foreground_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no classes"):
        ts.RandomCrop(8, on="foreground", classes=[1])
    with pytest.raises(ValueError, match="a mask has no foreground"):
        store([{"masks": photo(9, 9)[..., 0]}], tmp_path / "store").grid(4, on="foreground")
