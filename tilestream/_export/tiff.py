"""Writing a TIFF tile by tile, so that the image need not fit in memory."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile

from tilestream._common import MB
from tilestream._dataset.jpeg_files import tiles_under
from tilestream._format.info import Info
from tilestream._format.jpeg import markers
from tilestream._format.manifest import HEIGHT, ORIENTATION, PART, WIDTH
from tilestream._ingest.decoding import exif, gdal
from tilestream._ingest.decoding.tiff_info import GDAL_METADATA, GDAL_NODATA
from tilestream._read.field import Field

_STRETCH_BYTES = 16 * MB
_BIG = 1 << 31


def write_pixels(
    file: BinaryIO, read: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype, bands: bool, info: Info
) -> None:
    height, width, channels = shape
    pixel_size = channels * dtype.itemsize
    tile = min(256 if pixel_size <= 256 else 32, -(-max(height, width) // 16) * 16)
    stretch = tile * max(_STRETCH_BYTES // (tile * tile * pixel_size), 1)
    planar = dtype.kind == "b" and channels > 1  # tifffile packs bits wrongly where the channels are interleaved

    def tiles(plane: int | slice) -> Iterator[np.ndarray]:
        for y in range(0, height, tile):
            for x in range(0, width, stretch):
                pixels = read(y, x, min(y + tile, height), min(x + stretch, width))
                yield from (pixels[:, left : left + tile, plane] for left in range(0, pixels.shape[1], tile))

    tifffile.imwrite(
        file,
        (piece for plane in range(channels) for piece in tiles(plane)) if planar else tiles(slice(None)),
        shape=(channels, height, width) if planar else shape if channels > 1 else shape[:2],
        dtype=dtype,
        tile=(tile, tile),
        photometric="rgb" if channels > 2 and not bands else "minisblack",
        planarconfig="separate" if planar else "contig" if channels > 1 else None,
        extrasamples=["unassalpha"] if channels % 2 == 0 and not bands else None,
        compression="zlib",
        compressionargs={"level": 3},
        bigtiff=height * width * pixel_size > _BIG,
        maxworkers=1,
        **_tags(info),
    )


def write_jpeg_tiles(file: BinaryIO, field: Field, layout: np.ndarray, info: Info) -> None:
    """A whole image of independent tiles, which go into the file as they are."""
    part, (height, width, turn) = field.part(layout[0, PART]), layout[0, [HEIGHT, WIDTH, ORIENTATION]].tolist()
    rows = (tiles_under(field, layout, (y, 0, y + 1, width)) for y in range(0, height, part.tile))
    first = next(rows)
    found = list(markers.walk(first[0]))
    colour: dict[str, Any] = {"photometric": "minisblack"}
    if part.channels == 3:
        rgb = any(marker.is_adobe for marker in found)
        sampling = divmod(next(marker for marker in found if marker.code in markers.FRAMES).body[7], 16)
        space = "rgb" if rgb else "ycbcr"
        colour = {"photometric": space, "subsampling": sampling, "compressionargs": {"outcolorspace": space}}
    tags = _tags(info)
    tags["extratags"] += [(exif.ORIENTATION, "H", 1, turn, True)] * (turn != 1)
    tifffile.imwrite(
        file,
        chain(first, chain.from_iterable(rows)),
        shape=(height, width, 3)[: 3 if part.channels == 3 else 2],
        dtype=np.uint8,
        tile=(part.tile, part.tile),
        compression="jpeg",
        bigtiff=height * width * part.channels > _BIG,
        **colour,
        **tags,
    )


def _tags(info: Info) -> dict[str, Any]:
    """tifffile's arguments for all but the georeference."""
    tags: list[tuple[Any, ...]] = [(GDAL_NODATA, "s", 0, info.nodata, True)] if info.nodata else []
    if info.channel_names:
        root = ElementTree.Element("GDALMetadata")
        for number, name in enumerate(info.channel_names):
            ElementTree.SubElement(root, "Item", name="DESCRIPTION", sample=str(number), role="description").text = name
        tags.append((GDAL_METADATA, "s", 0, ElementTree.tostring(root, "unicode").encode(), True))
    scale = {"resolution": (1e4 / info.mpp,) * 2, "resolutionunit": "centimeter"} if info.mpp else {}
    return {"metadata": None, "extratags": tags, **scale}


def georeference(path: Path, info: Info) -> None:
    from rasterio import Affine

    with gdal.open_dataset(str(path.absolute()), ["GTiff"], "r+") as dataset:
        if info.crs:
            dataset.crs = info.crs
        if info.transform:
            dataset.transform = Affine(*info.transform)
