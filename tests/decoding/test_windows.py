import pickle
import subprocess
import sys

import imagecodecs
import numpy as np
import psutil
import pytest
import tifffile
import zarr

from tests.decoding.support import assert_same, noise, opened, read, tiff
from tilestream._ingest.readers import dispatch
from tilestream._ingest.readers.arrays import detached
from tilestream._ingest.readers.tiff import raster as tiff_raster
from tilestream.errors import SourceError


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(dispatch, "_READ_AT_ONCE", 0)
    monkeypatch.setattr(tiff_raster, "WHOLE_TILED", 0)
    monkeypatch.setattr(tiff_raster, "WHOLE_STRIPED", 0)
    monkeypatch.setattr(tiff_raster, "BAND_BYTES", 100)


def assert_windows(raster, expected):
    expected = np.atleast_3d(expected)
    assert not isinstance(raster, np.ndarray) and raster.shape == expected.shape
    for top in range(0, expected.shape[0], 23):
        for left in range(0, expected.shape[1], 29):
            window = np.s_[top : top + 23, left : left + 29]
            assert_same(raster[window], expected[window])
    assert_same(raster[3:60, 5:6], expected[3:60, 5:6])


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"rowsperstrip": 7}, {"rowsperstrip": 70}], ids=str)
@pytest.mark.parametrize("coding", [{}, {"byteorder": ">"}, {"compression": "zlib", "predictor": True}], ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("planar", [False, True])
def test_tiff_windows_equal_the_array(layout, coding, dtype, planar, tmp_path):
    pixels = noise(70, 90, 3, dtype=dtype)
    stored = np.moveaxis(pixels, 2, 0) if planar else pixels
    data = tiff(stored, photometric="rgb", planarconfig="separate" if planar else "contig", **layout, **coding)
    assert_windows(opened(data).pixels(), pixels)
    (tmp_path / "a.tif").write_bytes(data)
    assert_windows(opened(tmp_path / "a.tif").pixels(), pixels)


def test_packed_bits_and_conversions_by_window():
    bits = noise(70, 91, dtype="bool")
    assert_windows(opened(tiff(bits, rowsperstrip=70)).pixels(), bits)
    assert_windows(opened(tiff(bits, rowsperstrip=70), mask=True).pixels(), bits.astype(np.uint8))
    pixels = noise(70, 90, 3)
    assert_windows(opened(tiff(pixels, tile=(16, 16)), channels=1).pixels(), read(pixels, channels=1))


def test_tiles_left_out_are_no_data():
    tiles = iter([noise(16, 16), None])
    pixels = read(tiff(tiles, shape=(16, 32), dtype="uint8", tile=(16, 16), compression="zlib"))
    assert_same(pixels, np.hstack([noise(16, 16), np.zeros((16, 16), np.uint8)]))


def test_each_strip_is_decoded_once(monkeypatch):
    calls, inflate = [], imagecodecs.deflate_decode
    monkeypatch.setitem(
        tifffile.TIFF.DECOMPRESSORS._codecs, 8, lambda *given, **named: calls.append(1) or inflate(*given, **named)
    )
    raster = opened(tiff(noise(70, 90, 3), rowsperstrip=7, compression="zlib")).pixels()
    assert_windows(raster, noise(70, 90, 3))
    assert len(calls) == 10


def test_a_damaged_tile_names_the_file():
    data = tiff(noise(32, 32), tile=(16, 16), compression="zlib")
    raster = opened(data[:-50] + bytes(50)).pixels()
    raster[0:16, 0:16]
    with pytest.raises(SourceError, match="item 7 cannot be decoded"):
        raster[16:32, 16:32]


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, 5:], np.s_[:, :, 1], "transposed"], ids=str)
def test_a_memory_map_is_pickled_by_name_and_leaves_nothing_open(view, tmp_path):
    np.save(tmp_path / "a.npy", noise(70, 90, 3, dtype=">u2"))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    mapped = mapped.transpose(1, 0, 2) if view == "transposed" else mapped[view]
    sent = pickle.dumps(detached(mapped))
    descriptors = psutil.Process().num_fds()
    assert len(sent) < 1000
    assert_windows(opened(pickle.loads(sent)).pixels(), np.array(mapped, np.uint16))
    assert psutil.Process().num_fds() <= descriptors


def test_a_private_memory_map_keeps_its_changes(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 4), np.uint8))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="c")
    mapped[0, 0] = 9
    assert read(mapped)[0, 0] == 9


def test_zarr_windows(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=noise(70, 90), chunks=(32, 32))
    assert_windows(opened(array).pixels(), noise(70, 90))


MEASURE = """
import sys, numpy, psutil
from tilestream._ingest.readers import decode
from tilestream._ingest.sources import open_source
source = [numpy.load(sys.argv[1], mmap_mode="r")] if sys.argv[1].endswith("npy") else sys.argv[1]
before = peak = psutil.Process().memory_info().rss
(record,) = open_source(source, None).records
raster = decode(record.images["images"], name="large").pixels()
for top in range(0, 12_000, 800):
    for left in range(0, 12_000, 4000):
        raster[top : top + 800, left : left + 4000]
        peak = max(peak, psutil.Process().memory_info().rss)
print((peak - before) >> 20)
"""


@pytest.mark.parametrize("name", ["one-strip.tif", "map.npy"])
def test_memory_does_not_follow_the_image(name, tmp_path):
    path, shape = tmp_path / name, (12_000, 12_000, 3)  # 412 MB, as a sparse file.
    if name.endswith("npy"):
        np.lib.format.open_memmap(path, "w+", np.uint8, shape)
    else:
        tifffile.imwrite(path, shape=shape, dtype="uint8", photometric="rgb", rowsperstrip=shape[0])
    result = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 150
