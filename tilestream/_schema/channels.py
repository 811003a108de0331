"""Images keep their own channels in the store; this decides what a field has."""

from collections.abc import Iterable

import numpy as np

NAMES = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}


def common_channels(counts: Iterable[int], bands: bool, forced: int | None) -> int | None:
    """Colour if any image has it, alpha only if all have it. None if the counts cannot be joined."""
    distinct = set(counts)
    if bands or not distinct <= NAMES.keys():
        return distinct.pop() if len(distinct) == 1 and forced in (None, *distinct) else None
    return forced or (3 if max(distinct) > 2 else 1) + all(count % 2 == 0 for count in distinct)


def common_dtype(mask: bool, dtypes: Iterable[str]) -> np.dtype | None:
    """Class ids widen, and black-and-white pictures join 8-bit ones. None for any other mix."""
    distinct = set(dtypes)
    if len(distinct) == 1 or distinct == {"bool", "uint8"} or mask:
        dtype = np.result_type(*distinct)
        return dtype if len(distinct) == 1 or dtype.kind != "f" else None
    return None
