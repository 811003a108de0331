"""Generated slides and scenes, and their fields' own readers."""

import warnings

import imagecodecs
import numpy as np
import openslide
import rasterio
import tifffile
from PIL import Image

from tests.support.pictures import photo

UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000)}
CODINGS = {
    "420": {"subsampling": (2, 2)},
    "422": {"subsampling": (2, 1)},
    "444": {"subsampling": (1, 1)},
    "rgb": {"compressionargs": {"outcolorspace": "rgb", "level": 80}},
}


def jpeg_tiff(path, pixels, tile=256, coding="420", **options):
    colour = {"photometric": "rgb", **CODINGS[coding]} if pixels.ndim == 3 else {}
    tifffile.imwrite(path, pixels, tile=(tile, tile), compression="jpeg", metadata=None, **colour, **options)
    return path


def aperio(mpp):
    return {"description": f"Aperio Image Library v12\r\n0x0 JPEG/RGB Q=80|AppMag = 20|MPP = {mpp}"}


def coded_tiff(path, pixels, tile, encode, compression="jpeg", photometric="ycbcr", **options):
    """`encode` takes a tile's number and pixels, and gives its bytes."""
    height, width, _ = pixels.shape
    padded = np.pad(pixels, [(0, -height % tile), (0, -width % tile), (0, 0)], "edge")
    pieces = [padded[y : y + tile, x : x + tile] for y in range(0, height, tile) for x in range(0, width, tile)]
    tiles = (encode(number, np.ascontiguousarray(piece)) for number, piece in enumerate(pieces))
    shape = {"shape": pixels.shape, "dtype": "uint8", "tile": (tile, tile), "metadata": None}
    tifffile.imwrite(path, tiles, compression=compression, photometric=photometric, **shape, **options)
    return path


def tile_jpeg(pixels, **options):
    return bytes(imagecodecs.jpeg8_encode(pixels, **{"level": 80, "subsampling": "420", **options}))


def stained(height, width, seed=0):
    """Glass with an ellipse of tissue, and where that is."""
    y, x = np.ogrid[:height, :width]
    tissue = ((y - 0.4 * height) / (0.25 * height)) ** 2 + ((x - 0.6 * width) / (0.2 * width)) ** 2 < 1
    texture = photo(height, width, seed).astype(np.int16) // 3 + [150, 70, 140]
    glass = np.random.default_rng(seed).integers(238, 244, (height, width, 1)) - [0, 3, 1]
    return np.where(tissue[..., None], texture, glass).astype(np.uint8), tissue


def by_openslide(path):
    """Laid over white, as in its thumbnails."""
    with openslide.OpenSlide(path) as slide:
        region = slide.read_region((0, 0), 0, slide.dimensions)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region).convert("RGB"))


def scene(path, pixels, mask=None, names=None, driver="GTiff", **options):
    pixels = np.atleast_3d(pixels)
    shape = dict(zip(("height", "width", "count"), pixels.shape, strict=True))
    with rasterio.open(path, "w", driver=driver, dtype=pixels.dtype, **shape, **UTM | options) as dataset:
        dataset.write(np.moveaxis(pixels, 2, 0))
        if mask is not None:
            dataset.write_mask(mask)
        if names:
            dataset.descriptions = names
    return path


def by_gdal(path):
    """The pixels, the mask, and the open dataset's facts."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path) as dataset:
            facts = dataset.meta | {"names": dataset.descriptions}
            return np.moveaxis(dataset.read(), 0, 2), dataset.dataset_mask() > 0, facts


def area_means(pixels, factor, size):
    """In double precision, by weights for every pair of pixels."""

    def weights(length, count):
        edges = np.minimum(np.arange(count + 1) * factor, length)
        cells = np.arange(length)
        shares = (np.minimum(cells + 1, edges[1:, None]) - np.maximum(cells, edges[:-1, None])).clip(0)
        return shares / shares.sum(axis=1, keepdims=True)

    rows = np.tensordot(weights(pixels.shape[0], size[0]), pixels.astype(float), 1)
    return np.moveaxis(np.tensordot(weights(pixels.shape[1], size[1]), rows, (1, 1)), 0, 1)


def folder_size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
