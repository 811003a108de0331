"""The value that stands for a missing one. As in GDAL, each channel of a pixel is missing or not by itself."""

import math
from typing import Any

import numpy as np

NoData = Any
"""A NumPy scalar of the pixels' dtype, or None."""

_FLOAT32_LIMIT = float(np.finfo(np.float32).max)
_TOLERANCE = 2 * float(np.finfo(np.float32).eps)  # of GDAL's ARE_REAL_EQUAL, for double precision too


def number(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def value(text: str | None, dtype: np.dtype | str) -> NoData:
    """None also if no pixel of this dtype could have it."""
    if text is None:
        return None
    own, dtype = number(text), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return dtype.type(int(own)) if limits.min <= own <= limits.max else None  # GDAL cuts a fraction off
    if dtype == np.float32 and math.isclose(abs(own), _FLOAT32_LIMIT, rel_tol=1e-6):  # often written with few digits
        return np.float32(math.copysign(_FLOAT32_LIMIT, own))
    return dtype.type(own) if dtype.kind == "f" and not float(np.finfo(dtype).max) < abs(own) < math.inf else None


def _is_rounded(nodata: NoData) -> bool:
    return nodata.dtype in (np.float32, np.float64) and 0 < abs(nodata) < math.inf


def _matches(pixels: np.ndarray, nodata: NoData) -> np.ndarray:
    """Floats need only be near. At the dtype's limit the sum overflows, so that any huge value is, as in GDAL."""
    if not _is_rounded(nodata):
        return pixels == nodata
    with np.errstate(over="ignore", invalid="ignore"):
        return (pixels == nodata) | (np.abs(pixels - nodata) < _TOLERANCE * np.abs(pixels + nodata))


def missing(pixels: np.ndarray, nodata: NoData) -> np.ndarray:
    """Where pixels are `nodata` or NaN."""
    found = np.isnan(pixels) if pixels.dtype.kind in "fc" else np.zeros_like(pixels, bool)
    return found if nodata is None else found | _matches(pixels, nodata)


def marked(pixels: np.ndarray, gaps: np.ndarray | bool, nodata: NoData) -> np.ndarray:
    """Computed pixels, with `nodata` in the gaps and nowhere else: one that came out as that moves by a step."""
    if _is_rounded(nodata):
        beside = nodata * (1 - 4 * _TOLERANCE)
    elif pixels.dtype.kind == "f":
        beside = np.nextafter(nodata, pixels.dtype.type(-1 if nodata > 0 else 1))
    else:
        beside = nodata - 1 if nodata > 0 else nodata + 1
    return np.where(gaps, nodata, np.where(_matches(pixels, nodata), beside, pixels))
