"""What a real image's memory would be: a node, and the patches of it that were read so far."""

import math
from collections.abc import Sequence

import numpy as np

from tilestream._schema.box import Box
from tilestream._transforms.lazy.graph import Node
from tilestream._transforms.lazy.resize import SMALL
from tilestream._transforms.lazy.specs import ImageSpec

_MOST_PATCHES = 256
_LARGEST_MERGED = 1 << 26


class Canvas:
    """A box inside a patch is a view of it, so changes in place are seen as on a real tensor.

    While users' code runs, patches never overlap: a box that overlaps some replaces them with one that covers all.
    """

    def __init__(self, node: Node, spec: ImageSpec, shared: bool = False) -> None:
        """`shared` says that users' code gets views of the patches, and so can change them."""
        self.node, self.spec, self._shared = node, spec, shared
        self.patches: dict[Box, np.ndarray] = {}
        self._as_read: dict[Box, np.ndarray] = {}

    def missing(self, boxes: Sequence[Box], final: bool) -> list[Box]:
        """The patches to read, so that each of these boxes lies in one. `final` is as for `keep`."""
        boxes = [box for box in boxes if not any(_holds(patch, box) for patch in self.patches)]
        if boxes and len(self.patches) >= _MOST_PATCHES and math.prod(self.node.size) <= _LARGEST_MERGED:
            return [self.node.box]
        wanted: list[Box] = []
        for box in boxes:
            while touching := [p for p in (*self.patches, *wanted) if _overlap(p, box) and not _holds(box, p)]:
                box = _hull(box, touching[0])
            if box not in self.patches:
                wanted = [*(other for other in wanted if not _overlap(other, box)), box]
        return min(wanted, list(dict.fromkeys(boxes)), key=_area) if final and not self.patches else wanted

    def keep(self, box: Box, pixels: np.ndarray, final: bool) -> None:
        """`final` says that no users' code will run on it any more, so that patches may overlap."""
        pixels = self.spec.arranged(pixels)
        if self._shared and not final and math.prod(pixels.shape[:2]) <= SMALL:
            self._as_read[box] = pixels.copy(order="K")
        for patch in [patch for patch in self.patches if _holds(box, patch)]:
            _cut(pixels, box, patch)[...] = self.patches.pop(patch)
            self._as_read.pop(patch, None)
        self.patches[box] = pixels

    def pixels(self, box: Box) -> np.ndarray:
        """Of a box that is not `missing`."""
        return next(_cut(pixels, patch, box) for patch, pixels in self.patches.items() if _holds(patch, box))

    def unread(self, box: Box) -> bool:
        """Whether a box is worth deferring and still is what the node gives."""
        for patch, pixels in self.patches.items():
            if _overlap(patch, box):
                as_read = self._as_read.get(patch)
                if _holds(patch, box) or as_read is None or not np.array_equal(pixels, as_read):
                    return False
        return True


def _area(boxes: list[Box]) -> int:
    return sum(math.prod(box.size) for box in boxes)


def _overlap(a: Box, b: Box) -> bool:
    return a.y0 < b.y1 and b.y0 < a.y1 and a.x0 < b.x1 and b.x0 < a.x1


def _holds(outer: Box, inner: Box) -> bool:
    return outer.y0 <= inner.y0 and outer.x0 <= inner.x0 and inner.y1 <= outer.y1 and inner.x1 <= outer.x1


def _hull(a: Box, b: Box) -> Box:
    return Box(min(a.y0, b.y0), min(a.x0, b.x0), max(a.y1, b.y1), max(a.x1, b.x1))


def _cut(pixels: np.ndarray, patch: Box, box: Box) -> np.ndarray:
    return pixels[box.y0 - patch.y0 : box.y1 - patch.y0, box.x0 - patch.x0 : box.x1 - patch.x0]
