"""A mask lies on its image, or is refused."""

import numpy as np
import pytest
import rasterio
from PIL import Image

from tests.rasters.support import scene
from tests.support.pictures import noise, store
from tilestream.errors import SourceError


def grid(x, y, width=1, height=None):
    """From a corner, and with a size of pixels, that are given in the pixels of `scene`."""
    return rasterio.Affine(10 * width, 0, 500_000 + 10 * x, 0, -10 * (height or width), 4_600_000 - 10 * y)


def both_ways(image, mask, tmp_path):
    """Calls that pair the two, and return the dataset."""
    return (
        lambda: store([{"images": image, "masks": mask}], tmp_path / "both"),
        lambda: store([image], tmp_path / "later").update({"masks": [mask]}, progress=False),
    )


@pytest.mark.parametrize(
    ("size", "place"),
    [
        ((64, 96), {"transform": grid(0.6, 0)}),
        ((64, 96), {"transform": grid(0, -0.6), "crs": None}),
        ((64, 96), {"transform": grid(0, 0, 1.01)}),
        ((64, 96), {"transform": grid(0, 64, 1, -1)}),
        ((64, 96), {"crs": "EPSG:32634"}),
        ((32, 48), {}),
        ((32, 48), {"transform": grid(0.8, 0, 2)}),
        ((1, 2), {"transform": grid(3, 0, 64)}),
    ],
)
def test_a_mask_elsewhere_on_the_map_is_refused(size, place, tmp_path):
    image, mask = scene(tmp_path / "a.tif", noise(64, 96, 3)), scene(tmp_path / "b.tif", noise(*size), **place)
    for call in both_ways(image, mask, tmp_path):
        with pytest.raises(SourceError, match=r"b\.tif (lies elsewhere|is in the CRS).*warp"):
            call()


@pytest.mark.parametrize(
    ("crs", "place"),
    [
        ("EPSG:32633", {"transform": grid(0.5, -0.5)}),
        ("EPSG:32633", {"crs": None}),
        ("EPSG:32633", {"crs": "EPSG:32633+5773"}),
        ("EPSG:32633", {"crs": "+proj=utm +zone=33 +datum=WGS84"}),
        ("EPSG:3035", {"crs": rasterio.CRS.from_epsg(3035).to_wkt(version="WKT1_ESRI"), "driver": "HFA"}),
    ],
)
def test_one_place_may_be_written_in_several_ways(crs, place, tmp_path):
    image = scene(tmp_path / "a.tif", noise(64, 96, 3), crs=crs)
    mask = scene(tmp_path / ("b.img" if "driver" in place else "b.tif"), noise(64, 96), **place)
    for call in both_ways(image, mask, tmp_path):
        assert np.array_equal(np.squeeze(call().masks[0]), noise(64, 96))


def test_other_images_and_downsampled_views_are_checked_too(tmp_path):
    ds = store([{"images": noise(64, 96, 3), "masks": scene(tmp_path / "a.tif", noise(64, 96))}], tmp_path / "store")
    shifted = scene(tmp_path / "b.tif", noise(64, 96, 3), transform=grid(5, 0))
    with pytest.raises(SourceError, match="lies elsewhere"):
        ds.update({"images": [shifted]}, progress=False)
    with pytest.raises(SourceError, match="lies elsewhere"):
        ds.downsample(2).update({"other_masks": [scene(tmp_path / "c.tif", noise(32, 48))]}, progress=False)
    fitting = scene(tmp_path / "d.tif", noise(32, 48), transform=grid(0, 0, 2))
    assert ds.downsample(2).update({"other_masks": [fitting]}, progress=False).other_masks.shapes[0, 0] in (32, 64)


@pytest.mark.parametrize(("factor", "size"), [(4, (50, 37)), (4, (51, 38)), (16, (12, 10)), (3, (67, 49))])
def test_a_mask_at_a_level_of_the_pyramid(factor, size, tmp_path):
    mask = noise(*size)
    expected = np.pad(mask.repeat(factor, 0).repeat(factor, 1), (0, factor), "edge")[:203, :149]
    for call in both_ways(noise(203, 149, 3), mask, tmp_path):
        assert np.array_equal(np.squeeze(call().masks[0]), expected)


@pytest.mark.parametrize("size", [(202, 149), (49, 37), (50, 74), (29, 21)])
def test_other_sizes_are_refused(size, tmp_path):
    with pytest.raises(SourceError, match="but its partner"):
        store([{"images": noise(203, 149, 3), "masks": noise(*size)}], tmp_path / "store")


def test_a_level_that_gdal_has_stretched_over_the_scene(tmp_path):
    image, mask = scene(tmp_path / "a.tif", noise(203, 149, 3)), noise(51, 38)
    path = scene(tmp_path / "b.tif", mask, transform=grid(0, 0, 149 / 38, 203 / 51))
    with rasterio.open(path) as dataset:
        expected = dataset.read(1, out_shape=(203, 149))
    ds = store([{"images": image, "masks": path}], tmp_path / "store")
    assert np.array_equal(np.squeeze(ds.masks[0]), expected) and ds.masks.info(0)["transform"] == tuple(grid(0, 0))[:6]


def test_an_update_of_slides_of_which_only_some_divide_evenly(tmp_path):
    ds = store([noise(64, 96, 3), noise(66, 99, 3)], tmp_path / "store")
    ds = ds.update({"masks": [noise(16, 24), noise(16, 24)]}, progress=False)
    ds = ds[:1].update({"masks": [noise(32, 48)]}, progress=False)
    assert ds.masks.shapes[:, :2].tolist() == [[64, 96], [66, 99]]


@pytest.mark.parametrize("form", ["folders", "list"])
def test_an_ingest_of_slides_of_which_only_some_divide_evenly(form, tmp_path):
    sizes, mask = [(64, 96), (66, 99), (128, 192)], noise(16, 24)
    items = [{"images": noise(*size, 3), "masks": mask} for size in sizes]
    folders = {name: tmp_path / name for name in ("images", "masks")}
    for name, folder in folders.items():
        folder.mkdir()
        for number, item in enumerate(items):
            Image.fromarray(item[name]).save(folder / f"{number}.png")
    for _ in range(2):
        ds = store(folders if form == "folders" else items, tmp_path / "store")
        assert ds.masks.shapes[:, :2].tolist() == list(map(list, sizes))
    assert np.array_equal(np.squeeze(ds.masks[0])[::4, ::4], mask)
    assert len(list((tmp_path / "store").glob("tiles-*"))) == 1
    with pytest.raises(SourceError, match="one size relative"):
        store(iter(items), tmp_path / "once")


def test_partners_of_an_image_without_a_place_must_agree_with_each_other(tmp_path):
    other = scene(tmp_path / "b.tif", noise(20, 20))
    mask = scene(tmp_path / "m.tif", noise(20, 20), transform=grid(3, 0))
    with pytest.raises(SourceError, match="lies elsewhere on the map"):
        store([{"images": noise(40, 40, 3), "b_images": other, "masks": mask}], tmp_path / "store")


@pytest.mark.parametrize("marking", ["nodata", "mask"])
def test_pixels_of_a_mask_that_are_not_valid_are_no_class(marking, tmp_path):
    ids = np.arange(4, dtype=np.int32).repeat(2500).reshape(100, 100)
    given = {"nodata": 2**31 - 1} if marking == "nodata" else {"mask": ids < 3}
    mask = scene(tmp_path / "m.tif", np.where(ids < 3, ids, given.get("nodata", 1)).astype(np.int32), **given)
    ds = store([{"images": noise(100, 100), "masks": mask}], tmp_path / "store")
    assert ds.masks.counts(progress=False).tolist() == [[2500] * 3]
    if marking == "nodata":
        assert len(ds.grid(25, on="masks")) == 8
