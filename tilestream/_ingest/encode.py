"""From an opened picture to the tiles of its full-size level and of its overviews."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import simplejpeg
from PIL import Image

from tilestream._common import MB
from tilestream._format import tiles
from tilestream._format.jpeg.splice import one_window
from tilestream._format.manifest import DTYPES
from tilestream._format.part import FINEST_REDUCTION, Part, default_tile
from tilestream._ingest.options import Options
from tilestream._ingest.records import Picture, Raster
from tilestream._read.resize import cast
from tilestream.errors import SourceError

_OVERVIEW_QUALITY = 90
_NEGLIGIBLE_PIXELS = 64 * 64  # the room that so few take as zstd is not worth a note
_LOSSY_PIXELS = 1 << 28  # a JPEG is encoded whole

Block = tuple[Part, int, int, dict[tuple[int, int], bytes]]
"""A level, a shard's row and column in the image, and its tiles by row and column in that shard."""


@dataclass
class Prepared:
    """An image whose shape and codec are settled: JPEG tiles that are cut already, or pixels for zstd tiles."""

    shape: tuple[int, ...]
    dtype: str
    content: list[bytes] | Raster

    @property
    def codec(self) -> str:
        return "jpeg" if isinstance(self.content, list) else "zstd"


def prepare(picture: Picture, options: Options, mask: bool) -> Prepared:
    tile = options.tile or default_tile("jpeg")
    if picture.jpeg is not None and options.codec == "exact":
        from tilestream._format.jpeg import cut, parse  # numba takes a while to import, and only JPEGs need it

        try:
            shape, pieces = cut.cut(picture.jpeg, tile)
            return Prepared(shape, "uint8", pieces)
        except parse.Truncated:
            raise SourceError(f"{picture.name} is truncated or damaged: its JPEG data ends early") from None
        except parse.Unsupported:
            pass

    raster = picture.pixels()
    height, width, channels = raster.shape
    if picture.jpeg is not None and options.codec == "exact" and height * width > _NEGLIGIBLE_PIXELS:
        picture.notes.append("JPEG of a kind that cannot be re-cut, stored as zstd")
    dtype = _dtype_name(raster.dtype)
    if dtype not in DTYPES:
        raise SourceError(f"{picture.name} has pixels of type {dtype}, which Zarr cannot store")
    if options.codec == "jpeg" and not mask:
        if dtype != "uint8" or channels not in (1, 3) or height * width > _LOSSY_PIXELS or max(height, width) > 65_000:
            raise SourceError(
                f"codec='jpeg' takes 8-bit grey or RGB images of up to {_LOSSY_PIXELS:,} pixels and 65,000 a side, but "
                f"{picture.name} is {height}x{width}x{channels} {dtype}; use codec='exact'"
            )
        return Prepared(raster.shape, dtype, _lossy_tiles(raster[:height, :width], options.quality, tile))
    return Prepared(raster.shape, dtype, raster)


@cache
def _dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out anew each time, in longer than it takes to compress a tiny image."""
    return dtype.name


def blocks(image: Prepared, part: Part, mask: bool) -> Iterator[Block]:
    """Every tile of the image, shard by shard, so that a raster is in memory only a shard at a time."""
    height, width, channels = image.shape
    if isinstance(image.content, list):
        yield from _jpeg_blocks(part, image.content, width)
        if not part.overviews:
            return
        first = one_window(image.content, part.tile, (0, 0, height, width), (height, width)).pixels(0, FINEST_REDUCTION)
    elif part.overviews:
        first = _scratch((-(-height // FINEST_REDUCTION), -(-width // FINEST_REDUCTION), channels), image.dtype)
        yield from _zstd_blocks(part, image.content, first, mask)
    else:
        yield from _zstd_blocks(part, image.content)
        return
    for level in part.overviews:
        pixels = reduce(first, level.reduction // FINEST_REDUCTION, mask)
        if level.codec == "jpeg":
            yield from _jpeg_blocks(level, _lossy_tiles(pixels, _OVERVIEW_QUALITY, level.tile), pixels.shape[1])
        else:
            yield from _zstd_blocks(level, pixels)


def _zstd_blocks(level: Part, raster: Raster, reduced: np.ndarray | None = None, mask: bool = False) -> Iterator[Block]:
    """Also fills `reduced` with the first overview, so that the raster is read once."""
    side = level.shard_side
    height, width, _ = raster.shape
    for y in range(0, height, side):
        for x in range(0, width, side):
            pixels = raster[y : min(y + side, height), x : min(x + side, width)]
            yield level, y // side, x // side, {(r, c): data for r, c, data in tiles.encode_zstd(pixels, level.tile)}
            if reduced is not None:
                small = reduce(pixels, FINEST_REDUCTION, mask)
                reduced[y // FINEST_REDUCTION :, x // FINEST_REDUCTION :][: len(small), : small.shape[1]] = small


def _jpeg_blocks(level: Part, pieces: list[bytes], width: int) -> Iterator[Block]:
    shards: dict[tuple[int, int], dict[tuple[int, int], bytes]] = {}
    for number, data in enumerate(pieces):
        (y_shard, y), (x_shard, x) = (divmod(n, level.shard_tiles) for n in divmod(number, -(-width // level.tile)))
        shards.setdefault((y_shard, x_shard), {})[y, x] = data
    return ((level, *at, inside) for at, inside in shards.items())


def _lossy_tiles(pixels: np.ndarray, quality: int, tile: int) -> list[bytes]:
    from tilestream._format.jpeg import cut

    grey = pixels.shape[2] == 1
    sampling = "Gray" if grey else "444" if quality >= 90 or pixels.shape[1] < 16 else "420"
    data = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, "GRAY" if grey else "RGB", sampling, False)
    return cut.cut(data, tile)[1]


def reduce(pixels: np.ndarray, factor: int, mask: bool) -> np.ndarray:
    """The mean of each square of pixels or, of class ids, the one at its centre."""
    if factor == 1:
        return pixels
    height, width, channels = pixels.shape
    ys, xs = np.arange(0, height, factor), np.arange(0, width, factor)
    if mask or pixels.dtype == bool:
        return pixels[np.ix_(np.minimum(ys + factor // 2, height - 1), np.minimum(xs + factor // 2, width - 1))]
    result = np.empty((len(ys), len(xs), channels), pixels.dtype)
    rows = max(16 * MB // pixels[:factor].nbytes, 1)  # of the result at a time, to bound the temporaries
    for start in range(0, len(ys), rows):
        result[start : start + rows] = _means(pixels[start * factor : (start + rows) * factor], factor)
    return result


def _means(pixels: np.ndarray, factor: int) -> np.ndarray:
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return np.atleast_3d(np.asarray(image.reduce(factor)))
    ys, xs = (np.arange(0, size, factor) for size in pixels.shape[:2])
    counts = np.outer(np.diff(ys, append=pixels.shape[0]), np.diff(xs, append=pixels.shape[1]))
    with np.errstate(invalid="ignore", over="ignore"):  # rasters mark missing data with NaN and infinities
        sums = np.add.reduceat(pixels, ys, axis=0, dtype=np.result_type(pixels.dtype, np.float64))
        return cast(np.add.reduceat(sums, xs, axis=1) / counts[..., None], pixels.dtype)


def _scratch(shape: tuple[int, int, int], dtype: str) -> np.ndarray:
    """An array that lies in a temporary file if it is large."""
    if np.prod(shape) * np.dtype(dtype).itemsize <= 512 * MB:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
