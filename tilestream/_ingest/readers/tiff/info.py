"""What a TIFF says of its pixels' size and its channels' names. What cannot be understood is not known."""

import html
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile, TiffPage

from tilestream._ingest.readers.tiff.series import Plane
from tilestream._schema import nodata
from tilestream._schema.info import Info

GDAL_METADATA, GDAL_NODATA, _X_RESOLUTION, _Y_RESOLUTION = 42112, 42113, 282, 283

_MICROMETRES = {"m": 1e6, "cm": 1e4, "mm": 1e3, "µm": 1, "um": 1, "micron": 1, "microns": 1, "\\u00B5m": 1, "nm": 1e-3}
_RESOLUTION_UNITS: dict[int, float] = {
    RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 1e4, RESUNIT.MILLIMETER: 1e3, RESUNIT.MICROMETER: 1,
}  # fmt: skip
_COARSEST_MICROSCOPE = 20
"""Micrometres a pixel. Any program writes a resolution, such as 72 or 300 dots an inch, which is meant for paper.
In inches, a fifth of it, since flatbed scanners reach 4,800."""
_ENTITY = re.compile(r"&(lt|gt|amp|quot|apos|#\d+|#x[\da-f]+);", re.IGNORECASE)
_MALFORMED = (ElementTree.ParseError, ValueError, LookupError, TypeError, ZeroDivisionError)


def read(file: TiffFile, planes: Sequence[Plane], page: TiffPage, channels: int) -> Info:
    mpp, names, missing, scale, offset = None, None, None, None, None
    with suppress(*_MALFORMED):
        mpp = _mpp(file, page)
    with suppress(*_MALFORMED):
        names = _channel_names(file, planes, page, channels)
    with suppress(*_MALFORMED):
        missing = nodata_text(page.tags[GDAL_NODATA].value.strip().replace(",", "."))
    with suppress(*_MALFORMED):
        scale = unless_all([float(own or 1) for own in _of_bands(page, "scale", channels)], 1)
        offset = unless_all([float(own or 0) for own in _of_bands(page, "offset", channels)], 0)
    known = tuple(names) if names and len(names) == channels and any(names) else None
    return Info(mpp if mpp and 0 < mpp < math.inf else None, None, None, missing, known, scale, offset)


def unless_all(values: Sequence[float], default: float) -> tuple[float, ...] | None:
    return None if set(values) == {default} else tuple(values)


def one_mpp(*sides: float) -> float | None:
    """Of pixels that are about square."""
    return sum(sides) / len(sides) if 0 < max(sides) < 1.05 * min(sides) else None


def nodata_text(text: str) -> str:
    """One spelling for each value."""
    value = nodata.number(text)
    return str(int(value) if abs(value) < 2**63 and value == int(value) else value)


def _ome_pixels(file: TiffFile, page: TiffPage) -> ElementTree.Element:
    size = str(page.imagelength), str(page.imagewidth)
    every = ElementTree.fromstring(file.ome_metadata or "").iterfind(".//{*}Pixels")
    return [pixels for pixels in every if (pixels.get("SizeY"), pixels.get("SizeX")) == size][0]  # noqa: RUF015


def _mpp(file: TiffFile, page: TiffPage) -> float | None:
    if file.pages.first.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", page.description)):
        return float(match[1].replace(",", "."))
    if file.is_philips:
        spacings = re.findall(r'"DICOM_PIXEL_SPACING"[^>]*>[^\d<]*([\d.]+(?:e-?\d+)?)', file.philips_metadata or "")
        return 1e3 * min(map(float, spacings))
    if file.is_ome and "PhysicalSizeX" in (pixels := _ome_pixels(file, page)).attrib:
        keys = [key for key in ("PhysicalSizeX", "PhysicalSizeY") if key in pixels.attrib]
        return one_mpp(*(float(pixels.attrib[key]) * _MICROMETRES[pixels.get(f"{key}Unit", "µm")] for key in keys))
    sizes = [units / count for count, units in (page.tags[code].value for code in (_X_RESOLUTION, _Y_RESOLUTION))]
    if file.is_imagej and (unit := (file.imagej_metadata or {}).get("unit")) in _MICROMETRES:
        return one_mpp(*(_MICROMETRES[unit] * size for size in sizes))
    mpp = one_mpp(*(_RESOLUTION_UNITS[page.resolutionunit] * size for size in sizes))
    return mpp if mpp and mpp <= _COARSEST_MICROSCOPE / (5 if page.resolutionunit == RESUNIT.INCH else 1) else None


def _channel_names(file: TiffFile, planes: Sequence[Plane], page: TiffPage, channels: int) -> list[str | None] | None:
    if file.is_ome:
        return [channel.get("Name") for channel in _ome_pixels(file, page).iterfind("{*}Channel")]
    if file.is_qpi:
        descriptions = (ElementTree.fromstring(plane.page.aspage().description) for plane in planes)
        return [own.findtext("Biomarker") or own.findtext("Name") for own in descriptions]
    if file.is_imagej and channels > 1:
        return list(map(str, (file.imagej_metadata or {})["Labels"][:channels]))
    return _of_bands(page, "description", channels)


def _of_bands(page: TiffPage, role: str, channels: int) -> list[str | None]:
    """From GDAL's metadata, whose texts are escaped once more than XML needs."""
    items = ElementTree.fromstring(page.tags[GDAL_METADATA].value).iterfind(f"Item[@role='{role}']")
    texts = {int(own.attrib["sample"]): _ENTITY.sub(lambda m: html.unescape(m[0]), own.text or "") for own in items}
    return [texts.get(channel) or None for channel in range(channels)]
