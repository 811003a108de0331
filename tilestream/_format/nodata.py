"""The value that stands for a missing one. As in GDAL, each channel of a pixel is missing or not by itself."""

import math
from typing import Any

import numpy as np

NoData = Any
"""A NumPy scalar of the pixels' dtype, or None."""

_FLOAT32_LIMIT = float(np.finfo(np.float32).max)


def number(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def value(text: str | None, dtype: np.dtype | str) -> NoData:
    """None also if no pixel of this dtype could have it."""
    if text is None:
        return None
    own, dtype = number(text), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return dtype.type(own) if limits.min <= own <= limits.max and own == int(own) else None
    if dtype == np.float32 and math.isclose(abs(own), _FLOAT32_LIMIT, rel_tol=1e-6):  # often written with few digits
        return np.float32(math.copysign(_FLOAT32_LIMIT, own))
    return dtype.type(own) if dtype.kind == "f" and not float(np.finfo(dtype).max) < abs(own) < math.inf else None


def missing(pixels: np.ndarray, nodata: NoData) -> np.ndarray:
    """Where pixels are `nodata` or NaN."""
    found = np.isnan(pixels) if pixels.dtype.kind in "fc" else np.zeros(pixels.shape, bool)
    return found if nodata is None else found | (pixels == nodata)


def marked(pixels: np.ndarray, gaps: np.ndarray, nodata: NoData) -> np.ndarray:
    """Computed pixels, with `nodata` in the gaps and nowhere else: one that came out as that moves by a step."""
    if pixels.dtype.kind == "f":
        beside = np.nextafter(nodata, pixels.dtype.type(-1 if nodata > 0 else 1))
    else:
        beside = nodata - 1 if nodata > 0 else nodata + 1
    return np.where(gaps, nodata, np.where(pixels == nodata, beside, pixels))
