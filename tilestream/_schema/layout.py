"""The layout of an image field: where each sample's image is stored, and how it is shown."""

from typing import Any

import numpy as np

from tilestream._schema import orientation

LAYOUT = np.dtype([
    ("part", np.int64),
    ("row", np.int64),  # in the part
    ("size", np.int64, 2),  # as it is stored, not yet turned upright
    ("orientation", np.int64),  # as in EXIF
    ("factor", float),  # by which it is downsampled
    ("shown", np.int64, 2),  # its `size` after that
])  # fmt: skip
_COLUMN = np.dtype([("part", np.uint32), ("row", np.uint32), ("size", np.uint32, 2), ("orientation", np.uint32)])


def from_column(rows: Any) -> np.ndarray:
    """From a store's five numbers an image. Each is shown at its full size."""
    stored = np.ascontiguousarray(rows, np.uint32).reshape(-1).view(_COLUMN)
    layout = np.empty(len(stored), LAYOUT)
    layout[["part", "row", "size", "orientation"]], layout["factor"], layout["shown"] = stored, 1, stored["size"]
    return layout


def to_column(layout: np.ndarray) -> np.ndarray:
    return np.column_stack([layout[name] for name in _COLUMN.names or ()]).astype(np.uint32)


def upright_sizes(layout: np.ndarray) -> np.ndarray:
    """As the images are shown."""
    sizes, turns = layout["shown"], layout["orientation"]
    return orientation.turned(sizes, turns) if (turns != 1).any() else sizes.copy()
