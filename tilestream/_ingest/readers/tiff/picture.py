"""What the pixels of a TIFF mean: picture or bands, palette, CMYK, orientation and mask."""

from collections.abc import Callable
from functools import partial
from typing import IO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffFile, TiffPage

from tilestream._ingest.readers import exif, gdal, jpeg2000, slides
from tilestream._ingest.readers.faults import decoding
from tilestream._ingest.readers.pillow import to_rgb
from tilestream._ingest.readers.rasters import Convert, Wanted, converted
from tilestream._ingest.readers.tiff import info as tiff_info
from tilestream._ingest.readers.tiff import series as tiff_series
from tilestream._ingest.readers.tiff.jpeg import TiffTiles, can_recut
from tilestream._ingest.readers.tiff.raster import OpenTiff, TiffImage
from tilestream._ingest.records import Picture, Raster
from tilestream._schema import nodata

_GLASS = 255
_JPEG2000_HEAD = 1024
_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_COLOUR_CHANNELS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
}


def from_stream(open_stream: Callable[[], IO[bytes]], path: str | None, name: str, wanted: Wanted) -> Picture:
    """`path` is where the same file lies on this machine, if it does."""
    tiff = OpenTiff(open_stream(), name, path)
    if vendor := _for_openslide(tiff.file):
        return slides.from_file(open_stream, path, name, vendor)
    if tiff.file.pages and _for_gdal(tiff.file.pages.first):
        return gdal.from_file(open_stream, path, name, wanted, tiff=True)
    selection = tiff_series.select(tiff.file, name, wanted.mask, wanted.channels)
    first, page = selection.planes[0].page, selection.planes[0].page.keyframe
    assert page is not None
    image, several = TiffImage(tiff, selection), len(selection.planes) > 1
    convert, notes = (None, []) if several else _conversion(page, wanted.mask)  # a palette only shows a channel
    info = tiff_info.read(tiff.file, selection.planes, page, image.shape[2])

    def pixels() -> Raster:
        with decoding(name):
            return converted(image.pixels(), convert) if convert else image.pixels()

    picture = Picture(
        name,
        pixels,
        exif.valid(page.tags.valueof(exif.ORIENTATION)),
        bands=several or (convert is None and _has_bands(page)),
        notes=notes + selection.notes,
        tiles=TiffTiles(tiff, page) if first is page and not several and can_recut(page) else None,
        info=info,
        valid=_own_mask(tiff, page),
        palette=_palette(page) if wanted.mask and not several else None,
        lossy=page.compression in _JPEG,
    )
    if path and gdal.has_sidecar(path, "TIFF"):
        picture = gdal.described(picture, "TIFF", path)
    else:
        if picture.bands and not (several or picture.valid or info.nodata) and _ends_in_alpha(page):
            picture.valid = lambda: converted(image.pixels(), lambda own: own[:, :, 3:] != 0)
        if tags := gdal.geo_tags(page):
            picture = gdal.placed(picture, tags)
    # GDAL sees only the first page.
    picture.info, picture.bands = picture.info.of_channels(image.shape[2]), picture.bands or several
    # What tiles that the file leaves out are read as: GDAL's value, or glass.
    missing = nodata.value(picture.info.nodata, page.dtype or "bool")
    page.nodata = missing.item() if missing is not None else _GLASS if tiff.file.is_svs or tiff.file.is_philips else 0
    if convert:  # the no-data value is one of the file's own, such as an index into its palette
        if missing is not None and not picture.valid:
            picture.valid = lambda: converted(image.pixels(), lambda own: (own != missing).any(axis=2, keepdims=True))
        picture.info = picture.info._replace(nodata=None, channel_names=None, scale=None, offset=None)
    return picture


def _for_openslide(file: TiffFile) -> str | None:
    """The kind of a slide whose picture is not simply that of a page."""
    first = file.pages.first if file.pages else None
    if first is None:
        return None
    if file.is_scn or file.is_bif:  # their regions or tiles have to be stitched
        return "Leica SCN" if file.is_scn else "Ventana BIF"
    if first.software.startswith("MedScan") and "OverlapsXY" in first.description:
        return "Trestle"
    if first.compression == COMPRESSION.APERIO_JP2000_YCBC and file.is_svs:
        # Without OpenSlide, the decoder turns YCbCr into RGB only if it can tell by the subsampled chroma.
        return "YCbCr JPEG 2000" if slides.installed() or not _has_subsampled_chroma(first) else None
    return None


def _for_gdal(page: TiffPage) -> bool:
    """Whether it is one of the rasters that GDAL writes and tifffile reads wrongly, or not at all."""
    if "NODATA_VALUES" in str(page.tags.valueof(tiff_info.GDAL_METADATA)):  # a colour that stands for no data
        return True
    if page.compression == COMPRESSION.LERC:  # NaN and alpha lie in a mask, which tifffile drops
        masked = page.sampleformat == SAMPLEFORMAT.IEEEFP or bool(page.extrasamples)
        return masked and (page.is_geotiff or (page.is_gdal and gdal.installed()))
    as_bands = page.planarconfig == PLANARCONFIG.SEPARATE or page.photometric == PHOTOMETRIC.MINISBLACK
    jpeg_bands = page.compression == COMPRESSION.JPEG and page.samplesperpixel > 1 and as_bands
    return page.is_geotiff and (jpeg_bands or not any(page.databytecounts))


def _has_subsampled_chroma(page: TiffPage) -> bool:
    handle = page.parent.filehandle
    handle.seek(next(offset for offset, count in zip(page.dataoffsets, page.databytecounts, strict=True) if count))
    return jpeg2000.header(handle.read(_JPEG2000_HEAD)).subsampled


def _own_mask(tiff: OpenTiff, page: TiffPage) -> Callable[[], Raster] | None:
    """GDAL's mask of the whole dataset."""
    others = tiff.file.series[1:] if len(tiff.file.pages) > 1 else ()
    masks = (series.keyframe for series in others if series.keyframe.is_mask)
    mask = next((own for own in masks if own.shaped[2:4] == page.shaped[2:4] and own is not page), None)
    if mask is None or not any(mask.databytecounts):
        return None
    return TiffImage(tiff, tiff_series.Selection([tiff_series.Plane(mask)])).pixels


def _palette(page: TiffPage) -> np.ndarray | None:
    if page.photometric == PHOTOMETRIC.MINISWHITE and page.dtype in (np.uint8, np.bool_):
        return np.linspace([255] * 3, 0, 2**page.bitspersample).round().astype(np.uint8)
    if page.photometric != PHOTOMETRIC.PALETTE or page.samplesperpixel > 1 or page.colormap is None:
        return None
    # Entries have 16 bits, but some writers put 8-bit values there.
    return (page.colormap >> 8 if page.colormap.max() > 255 else page.colormap).astype(np.uint8).T


def _conversion(page: TiffPage, indices: bool) -> tuple[Convert | None, list[str]]:
    kind, count = page.photometric, page.samplesperpixel
    if kind == PHOTOMETRIC.PALETTE and not indices and (palette := _palette(page)) is not None:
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


def _ends_in_alpha(page: TiffPage) -> bool:
    """Of three bands that are no colours. GDAL takes it for their mask all the same."""
    last = page.extrasamples[-1] if page.samplesperpixel == 4 and page.extrasamples else None
    return last in _ALPHA and page.dtype in (np.uint8, np.uint16)


def _has_bands(page: TiffPage) -> bool:
    colours = _COLOUR_CHANNELS.get(page.photometric)
    if colours is None:
        return page.samplesperpixel > 1
    if page.samplesperpixel == colours + 1:
        declared = page.extrasamples[0] if page.extrasamples else None
        return not (declared in _ALPHA or (declared, colours) == (None, 3))
    return page.samplesperpixel != colours
