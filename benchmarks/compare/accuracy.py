"""How far a delivered batch is from Pillow's decode of the sources."""

import os

import numpy as np
from PIL import Image

from .sources import Sources


class Reference:
    """Keeps what it decodes: the copies of a photo are links to one file."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._decoded: dict[int, Image.Image] = {}

    def error(self, images: np.ndarray, places: np.ndarray) -> dict[str, float]:
        """The mean and the greatest difference, in levels of 255. Resized crops are held to Pillow's bilinear."""
        size = images.shape[3], images.shape[2]
        expected = [
            self._source(index).crop((left, top, left + width, top + height)).resize(size, Image.Resampling.BILINEAR)
            for index, top, left, height, width in places.tolist()
        ]
        difference = np.abs(np.stack(expected).astype(np.int16) - images.transpose(0, 2, 3, 1))
        return {"mean_error": float(difference.mean()), "max_error": int(difference.max())}

    def _source(self, index: int) -> Image.Image:
        key = os.stat(self._sources.path(index)).st_ino
        if key not in self._decoded:
            self._decoded[key] = Image.fromarray(self._sources.pixels(index))
        return self._decoded[key]
