"""Boxes. Inside the package each is (y0, x0, y1, x1), ends excluded: one `Box`, or an array with a row for each.

Users and stores have two other orders, which are converted here: a window's (top, left, height, width), and an
object's (x0, y0, x1, y1). A *size* is (height, width), and a *point* is (y, x).
"""

from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    y0: int
    x0: int
    y1: int
    x1: int

    @classmethod
    def of(cls, window: tuple[slice, slice], shape: tuple[int, ...]) -> "Box":
        """What `array[window]` takes of an array of this shape."""
        (y0, y1, _), (x0, x1, _) = window[0].indices(shape[0]), window[1].indices(shape[1])
        return cls(y0, x0, max(y0, y1), max(x0, x1))

    @property
    def size(self) -> tuple[int, int]:
        return self.y1 - self.y0, self.x1 - self.x0


def starts(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., :2]


def ends(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:]


def sizes(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]


def at(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([starts + np.zeros_like(sizes), starts + sizes], axis=-1)


def moved(boxes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return boxes + np.tile(offsets, 2)


def clipped(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(starts(limits), 2), np.tile(ends(limits), 2))


def rounded_out(boxes: np.ndarray) -> np.ndarray:
    """The whole pixels that they touch, as floats."""
    return np.concatenate([np.floor(starts(boxes)), np.ceil(ends(boxes))], axis=-1)


def as_windows(boxes: np.ndarray) -> np.ndarray:
    """As users get them: (top, left, height, width)."""
    return np.concatenate([starts(boxes), sizes(boxes)], axis=-1)


def swapped(boxes: np.ndarray) -> np.ndarray:
    """To an object's (x0, y0, x1, y1), or back."""
    return boxes[..., [1, 0, 3, 2]]
