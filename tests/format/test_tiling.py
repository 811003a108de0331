"""The tiles and bands that an image gets, and what a crop then fetches."""

import numpy as np

import tilestream as ts
from tests.support.pictures import jpeg, noise, reference, store
from tilestream._read.plan import Windows, merge, plan


def tilings(ds):
    return [[(level.tile, level.band) for level in part.levels] for part in ds._view.catalog.parts("images")]


def test_only_large_detailed_photos_get_small_tiles_in_short_bands(tmp_path):
    pictures = [noise(600, 1100, 3), np.zeros((600, 1100, 3), np.uint8), noise(375, 500, 3)]
    files = [jpeg(pixels) for pixels in pictures]
    ds = store(files, tmp_path / "store")
    assert tilings(ds) == [[(128, 4), (256, 3), (256, 3)], [(256, 3)] * 3, [(256, 3)]]
    assert tilings(store(ds[::-1], tmp_path / "copy")) == tilings(ds)[::-1]
    for image, file in zip(ts.open(tmp_path / "store").images, files, strict=True):
        assert np.array_equal(image, reference(file))


def test_blosc_tiles_and_bands_are_smaller_where_a_pixel_has_more_bytes(tmp_path):
    for channels, dtype, expected in [(1, np.uint8, (128, 6)), (3, np.uint8, (64, 4)), (4, np.uint16, (64, 1))]:
        assert tilings(store([np.zeros((400, 400, channels), dtype)], tmp_path / str(channels))) == [[expected]]


def test_a_crop_of_a_large_photo_takes_80_kb_in_under_one_and_a_half_requests(shared, tmp_path):

    catalog = store([shared / "photos/aerial/9354.jpg"], tmp_path / "store")._view.catalog
    corners, samples = np.random.default_rng(0).integers([2777, 3777], size=(1000, 2)), np.zeros(1000, int)
    windows = Windows(samples, catalog.layout("images", samples), np.hstack([corners, corners + 224]))
    ranges = merge([plan(catalog.images["images"], windows)], rows_together=1).ranges
    assert len(ranges) <= 1500 and sum(length for *_, length in ranges) <= 80_000_000
