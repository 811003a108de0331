"""Finding an image's foreground while it is encoded."""

from typing import Any

import numpy as np

from tilestream._format import foreground, nodata
from tilestream._ingest.prepare import Prepared
from tilestream._ingest.records import Picture

_LARGE = 1 << 26
"""Pixels from which an image is surveyed whatever it is. A photo is looked at only once a crop aims at it."""


class Survey:
    """It needs either the full-size blocks, or the mean colour of each `cell`."""

    def __init__(self, picture: Picture, image: Prepared) -> None:
        self._size, self._bands, self._valid = image.shape[:2], picture.bands, picture.valid and picture.valid()
        self._nodata = nodata.value(image.content.nodata, image.content.dtype)
        self.cell = 0
        self._cells: foreground.Cells | None = None
        self._patches: np.ndarray | None = None
        self._needs_pixels = False
        scene = picture.scene or self._nodata is not None or self._valid is not None
        if image.mask or not (scene or picture.info.mpp or picture.tiles or self._size[0] * self._size[1] > _LARGE):
            return
        if not scene and foreground.may_be_slide(image.content.dtype, picture.bands):
            self.cell = foreground.cell_side(*self._size)
            return
        gaps = foreground.may_have_gaps(image.content.dtype, image.shape[2], picture.bands)
        self._needs_pixels = gaps or self._nodata is not None
        if self._needs_pixels or self._valid is not None:
            self._cells = foreground.Cells(image.shape[0], image.shape[1], fine=self._valid is not None)
        else:
            self._patches = foreground.everything(*self._size)

    def look(self, window: tuple[slice, slice], pixels: np.ndarray | None) -> Any:
        """At a block, in any thread. The result is for `add`."""
        if self._cells is None:
            return None
        valid: Any = True if self._valid is None else self._valid[window][..., 0] != 0
        if pixels is not None and self._needs_pixels:
            valid = valid & foreground.valid_pixels(pixels, self._nodata, self._bands)
        return self._cells.survey(valid, window[0].start, window[1].start)

    def add(self, seen: Any) -> None:
        if self._cells:
            self._cells.add(*seen)

    def add_means(self, means: np.ndarray) -> None:
        self._patches = foreground.tissue(means, *self._size)

    def patches(self) -> np.ndarray | None:
        return self._cells.patches() if self._cells else self._patches
