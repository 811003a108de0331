import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile

from tests.decoding.support import encoded, noise, opened, read, tiff
from tilestream.errors import SourceError

KINDS = ["JPEG", "PNG", "GIF", "BMP", "WEBP", "AVIF", "JPEG2000", "PPM", "TIFF"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("kept", [0.004, 0.5, 0.9])
def test_a_truncated_file_is_an_error(kind, lenient, kept, monkeypatch):
    data = encoded(noise(64, 64, 3), kind)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    with pytest.raises(SourceError, match="item 7"):
        read(data[: int(len(data) * kept)])


def test_a_truncated_jpeg_with_an_end_marker_is_an_error():
    data = encoded(noise(64, 64, 3), "JPEG")
    with pytest.raises(SourceError, match="truncated"):
        read(data[: len(data) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("kind", KINDS)
def test_damage_raises_nothing_but_source_errors(kind):
    rng = random.Random(0)
    data = encoded(noise(16, 16, 3), kind)
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        with contextlib.suppress(SourceError):
            read(bytes(damaged))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (b"", "is empty"),
        (b"<html>", "not an image.*html"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (np.zeros((2, 3, 4, 5)), r"shape \(2, 3, 4, 5\)"),
        (np.zeros((0, 3)), "no pixels"),
        (np.array([["a"]]), "dtype"),
    ],
)
def test_what_is_no_image_says_so(item, message):
    with pytest.raises(SourceError, match=f"item 7.*{message}"):
        opened(item)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SourceError, match=r"gone\.png does not exist"):
        opened(tmp_path / "gone.png")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_pillows_size_limit_neither_applies_nor_changes(kind, monkeypatch):
    data = encoded(noise(64, 64, 3), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read(data).shape == (64, 64, 3)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_flat_13400_pixel_square(kind):
    data = encoded(Image.new("L" if kind == "JPEG" else "1", (13_400, 13_400)), kind, optimize=kind == "JPEG")
    assert opened(data).pixels().shape == (13_400, 13_400, 1)


@pytest.mark.parametrize(("side", "limit"), [(60_000, "1,073,741,824"), (30_000, "pixels a byte")])
def test_absurd_png_and_jpeg_headers(side, limit):
    png = encoded(noise(8, 8), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    jpeg = encoded(noise(8, 8), "JPEG")
    at = jpeg.index(b"\xff\xc0") + 5
    for data in (
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
        jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :],
    ):
        with pytest.raises(SourceError, match=f"claims {side:,} x {side:,}.*{limit}"):
            opened(data)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 2_000_000_000}, "1,000,000 pixels a side"),
        ({"SamplesPerPixel": 60_000}, "4,096 channels"),
        ({"TileWidth": 1 << 20, "TileLength": 1 << 20}, "claims tiles of 1,048,576"),
        ({"ImageWidth": 900_000, "ImageLength": 900_000}, "pixels a byte"),
        ({"ImageWidth": 4000}, "needs 500 tiles"),
    ],
)
def test_absurd_tiff_headers(tags, message):
    stream = io.BytesIO(tiff(noise(32, 32), tile=(16, 16), compression="zlib", metadata=None))
    with tifffile.TiffFile(stream) as file:
        for name, value in tags.items():
            file.pages.first.tags[name].overwrite(value)
    with pytest.raises(SourceError, match=message):
        opened(stream.getvalue())
