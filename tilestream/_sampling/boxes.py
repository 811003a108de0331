"""What a chain of crops and resizes leaves of some images, as geometry alone."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from tilestream._common import whole_number


def as_size(name: str, size: Any) -> tuple[int, int]:
    """(height, width) from one number or two."""
    sides = list(size) if isinstance(size, tuple | list | np.ndarray) else [size]
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be one number or (height, width), not {size!r}")
    return whole_number(name, sides[0], 1), whole_number(name, sides[-1], 1)


@dataclass(frozen=True)
class Boxes:
    """For each image, a box of it and the size that the box is delivered at."""

    corners: np.ndarray
    """Rows of (y0, x0, y1, x1), which may lie between pixels, or outside where a crop pads."""
    sizes: np.ndarray
    limits: np.ndarray
    """Corners outside which there is padding: the image's, narrowed by every crop so far."""
    method: str = "bilinear"
    fill: float = 0
    mask_fill: int = 0

    @classmethod
    def whole(cls, sizes: np.ndarray) -> "Boxes":
        corners = np.hstack([np.zeros_like(sizes), sizes]).astype(float)
        return cls(corners, sizes, corners)

    @property
    def pitch(self) -> np.ndarray:
        """Source pixels to a delivered pixel, down and across."""
        return (self.corners[:, 2:] - self.corners[:, :2]) / self.sizes

    def cropped(self, offsets: np.ndarray, sizes: np.ndarray | tuple[int, int], snap: int) -> "Boxes":
        """Crop what would be delivered. A box that is not resized moves to a multiple of `snap`."""
        pitch, sizes = self.pitch, np.broadcast_to(sizes, self.sizes.shape)
        start = self.corners[:, :2] + np.where(pitch == 1, offsets // snap * snap, offsets * pitch)
        corners = np.hstack([start, start + sizes * pitch]).round(9)
        low, high = np.tile(self.limits[:, :2], 2), np.tile(self.limits[:, 2:], 2)
        return replace(self, corners=corners, sizes=sizes, limits=corners.clip(low, high))

    def resized(self, sizes: np.ndarray | tuple[int, int], method: str) -> "Boxes":
        return replace(self, sizes=np.broadcast_to(sizes, self.sizes.shape), method=method)

    def scaled(self, scale: Fraction) -> "Boxes":
        """The same boxes in a field of another size."""
        if scale == 1:
            return self
        up, down = scale.as_integer_ratio()
        sizes = np.maximum(self.sizes * up // down, 1)
        return replace(self, corners=self.corners * up / down, sizes=sizes, limits=self.limits * up / down)

    def content(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the part that is not padding lies in the delivered box, and its size there."""
        pitch = np.tile(self.pitch, 2)
        inside = np.rint((self.limits - np.tile(self.corners[:, :2], 2)) / pitch).astype(np.int64)
        inside = inside.clip(0, np.tile(self.sizes, 2))
        return inside[:, :2], inside[:, 2:] - inside[:, :2]

    def reported(self) -> np.ndarray:
        """Rows of (top, left, height, width) in whole pixels."""
        corners = np.rint(self.corners).astype(np.int64)
        return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
