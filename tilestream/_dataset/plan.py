"""How some boxes are to be read: at which resolution, from which tiles, and what is done to them afterwards."""

from dataclasses import dataclass

import numpy as np

from tilestream._dataset.locate import Tiles
from tilestream._format import orientation
from tilestream._format.manifest import HEIGHT, ORIENTATION, WIDTH

OVERSAMPLING = 1.1
"""A resized box is read with at least this many pixels for each that it yields."""
MASK_OVERSAMPLING = 2  # masks are not filtered
_SMALLEST_DRAWN_IN = 24  # a box loses about one delivered pixel, which must not change the distribution of its size

DIRECT, FROM_CACHE, INTO_CACHE = range(3)
"""The routes that pixels take."""

SAMPLE, ARRAY, ROUTE = range(3)
SIZE, WINDOW = slice(5, 7), slice(7, 11)
"""Some columns of `Plan.steps`."""


@dataclass(frozen=True)
class Plan:
    """It pickles small."""

    steps: np.ndarray
    """A row for each box: sample, array, route, orientation, shrink, the image's height and width in that array, the
    window (y0, x0, y1, x1) in it, and the height and width to resize to before turning upright, or zeros."""
    boxes: np.ndarray
    """The box inside each decoded window."""
    tiles: Tiles

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, boxes: slice) -> "Plan":
        start, stop, _ = boxes.indices(len(self))
        return Plan(self.steps[boxes], self.boxes[boxes], self.tiles.windows(start, stop))


def count_halvings(extents: np.ndarray, sizes: np.ndarray, oversampling: float) -> np.ndarray:
    """How often the resolution can be halved before boxes are resized to `sizes`."""
    return np.log2(np.maximum((extents / np.maximum(sizes, 1)).min(axis=1) / oversampling, 1)).astype(np.int64)


def on_reduced_pixels(corners: np.ndarray, sizes: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Upright boxes, drawn in to whole pixels of the resolution that they will be read at to be resized to `sizes`."""
    step = 1 << count_halvings(corners[:, 2:] - corners[:, :2], sizes, OVERSAMPLING)[:, None]
    step = np.where(sizes.min(axis=1, keepdims=True) < _SMALLEST_DRAWN_IN, 1, step)
    origin = orientation.stored_origin(layout[:, [HEIGHT, WIDTH]], layout[:, ORIENTATION])
    low, high = corners[:, :2] + (origin - corners[:, :2]) % step, corners[:, 2:] - (corners[:, 2:] - origin) % step
    return np.where((high > low).all(axis=1, keepdims=True), np.hstack([low, high]), corners)
