"""What the pixels of a TIFF mean: picture or bands, palette, CMYK and orientation."""

import math
from collections.abc import Callable
from functools import partial
from typing import IO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from tilestream._ingest.decoding import exif, tiff_series
from tilestream._ingest.decoding.faults import decoding
from tilestream._ingest.decoding.pillow import to_rgb
from tilestream._ingest.decoding.rasters import Convert, Wanted, converted, doubted
from tilestream._ingest.decoding.tiff_raster import OpenTiff
from tilestream._ingest.records import Picture, Raster

_READ_WHOLE = 32 << 20
_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_COLOUR_CHANNELS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
}


def from_stream(open_stream: Callable[[], IO[bytes]], name: str, wanted: Wanted) -> Picture:
    def open_raster() -> tuple[Raster, tiff_series.Selection]:
        tiff = OpenTiff(open_stream(), name)
        selection = tiff_series.select(tiff.file, name, wanted.mask, wanted.channels)
        return tiff.raster(selection), selection

    # The first call of `pixels` takes this raster over, so that the file closes when its caller drops it.
    opened = [open_raster()]
    selection = opened[0][1]
    page = selection.planes[0].page.keyframe
    assert page is not None
    several = len(selection.planes) > 1  # A palette then only says how to show a channel.
    convert, notes = (None, []) if several else _conversion(page, wanted.indices)

    def pixels() -> Raster:
        with decoding(name):
            raster, _ = opened.pop() if opened else open_raster()
            if math.prod(raster.shape) * raster.dtype.itemsize <= _READ_WHOLE:
                raster = raster[:, :]
            return converted(raster, convert) if convert else raster

    orientation = exif.valid(page.tags.valueof(exif.ORIENTATION))
    bands = several or (convert is None and _has_bands(page))
    return doubted(Picture(name, pixels, orientation, bands=bands, notes=notes + selection.notes), selection.doubt)


def _conversion(page: TiffPage, indices: bool) -> tuple[Convert | None, list[str]]:
    kind, count = page.photometric, page.samplesperpixel
    if kind == PHOTOMETRIC.PALETTE and count == 1 and not indices and page.colormap is not None:
        # Entries have 16 bits, but some writers put 8-bit values there.
        palette = (page.colormap >> 8 if page.colormap.max() > 255 else page.colormap).astype(np.uint8).T
        return (lambda pixels: palette.take(pixels[:, :, 0], axis=0, mode="clip")), ["palette converted to RGB"]
    if kind == PHOTOMETRIC.SEPARATED and count == 4 and page.dtype == np.uint8:
        return partial(to_rgb, mode="CMYK"), ["CMYK converted to RGB"]
    if kind == PHOTOMETRIC.YCBCR and count == 3 and page.dtype == np.uint8 and not _decoded_to_rgb(page):
        return partial(to_rgb, mode="YCbCr"), ["YCbCr converted to RGB"]
    if kind == PHOTOMETRIC.MINISWHITE:
        return None, ["white-is-zero TIFF kept as stored, not inverted"]
    return None, []


def _decoded_to_rgb(page: TiffPage) -> bool:
    if page.compression in _JPEG:
        return page.planarconfig == 1
    return page.compression in (COMPRESSION.JPEG2000, COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.WEBP)


def _has_bands(page: TiffPage) -> bool:
    colours = _COLOUR_CHANNELS.get(page.photometric)
    if colours is None:
        return page.samplesperpixel > 1
    if page.samplesperpixel == colours + 1:
        declared = page.extrasamples[0] if page.extrasamples else None
        return not (declared in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA) or (declared, colours) == (None, 3))
    return page.samplesperpixel != colours
