"""Images keep their own channels in the store; this decides what a field has, and brings an image to it."""

from collections.abc import Iterable

import numpy as np

from tilestream._format.manifest import is_mask

NAMES = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}


def common_channels(counts: Iterable[int], bands: bool, forced: int | None) -> int | None:
    """Colour if any image has it, alpha only if all have it. None if the counts cannot be joined."""
    distinct = set(counts)
    if bands or not distinct <= NAMES.keys():
        return distinct.pop() if len(distinct) == 1 and forced in (None, *distinct) else None
    return forced or (3 if max(distinct) > 2 else 1) + all(count % 2 == 0 for count in distinct)


def common_dtype(field: str, dtypes: Iterable[str]) -> np.dtype | None:
    """Class ids widen, and black-and-white pictures join 8-bit ones. None for any other mix."""
    distinct = set(dtypes)
    if len(distinct) == 1 or distinct == {"bool", "uint8"} or is_mask(field):
        dtype = np.result_type(*distinct)
        return dtype if len(distinct) == 1 or dtype.kind != "f" else None
    return None


def conform(pixels: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
    """Pixels (..., own channels) as a field's channels and dtype."""
    if pixels.dtype != dtype:
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels.astype(dtype)
    own = pixels.shape[-1]
    if own == channels:
        return pixels
    colours = 3 if channels > 2 else 1
    result = np.empty((*pixels.shape[:-1], channels), dtype)
    result[..., :colours] = pixels[..., : 3 if own > 2 else 1]
    if channels > colours:
        opaque = np.iinfo(dtype).max if dtype.kind in "iu" else 1
        result[..., -1] = pixels[..., -1] if own % 2 == 0 else opaque
    return result
