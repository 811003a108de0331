import io
import os

import numpy as np
import tifffile
from PIL import Image

from tilestream._ingest.readers import decode
from tilestream._ingest.readers.files import File, Folder


def noise(*shape, dtype="uint8"):
    top = 2 if dtype == "bool" else 256 if dtype == "uint8" else 30_000
    return np.random.default_rng(0).integers(0, top, shape).astype(dtype)


def encoded(image, kind, **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(stream, kind, **options)
    return stream.getvalue()


def tiff(pixels, **options):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, **options)
    return stream.getvalue()


def opened(item, *, mask=False, channels=None, colours=None):
    if isinstance(item, str | os.PathLike):
        item = File(Folder(), os.fspath(item))
    return decode(item, name="item 7", mask=mask, channels=channels, colours=colours)


def read(item, **options):
    raster = opened(item, **options).pixels()
    pixels = raster[0 : raster.shape[0], 0 : raster.shape[1]]
    assert (pixels.shape, pixels.dtype) == (raster.shape, raster.dtype)
    assert pixels.ndim == 3 and pixels.dtype.isnative
    return pixels


def assert_same(pixels, expected):
    expected = np.atleast_3d(expected)
    assert pixels.dtype == expected.dtype
    np.testing.assert_array_equal(pixels, expected, strict=True)
