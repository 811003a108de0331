"""How far a delivered batch is from the sources, as Pillow decodes them."""

import os

import numpy as np
from PIL import Image

from .sources import Sources


class Reference:
    """Keeps what it decodes: the copies of a photo are links to one file."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._decoded: dict[int, np.ndarray] = {}

    def error(self, images: np.ndarray, places: np.ndarray) -> dict[str, float]:
        """The mean and the greatest difference, in levels. Resized crops are held to Pillow's bilinear."""
        expected = [self._crop(*place, images.shape[2:]) for place in places.tolist()]
        difference = np.abs(np.stack(expected).astype(np.int32) - images.transpose(0, 2, 3, 1))
        return {"mean_error": float(difference.mean()), "max_error": int(difference.max())}

    def _crop(self, index: int, top: int, left: int, height: int, width: int, size: tuple[int, ...]) -> np.ndarray:
        key = os.stat(self._sources.path(index)).st_ino
        if key not in self._decoded:
            self._decoded[key] = self._sources.pixels(index)
        window = self._decoded[key][top : top + height, left : left + width]
        if (height, width) == size:
            return window
        return np.asarray(Image.fromarray(window).resize(size[::-1], Image.Resampling.BILINEAR))
