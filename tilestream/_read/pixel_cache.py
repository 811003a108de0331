"""Decoded images in memory that worker processes share.

Each image has a fixed place, and a flag that is set after its pixels are written. Whoever writes an image writes the
same bytes, so there is no lock, and a writer that is killed leaves only an unset flag.
"""

from functools import cached_property
from typing import Any

import numpy as np

from tilestream._storage.shared_memory import SharedFile


class PixelCache:
    """Holds (height, width, channels) images in their stored orientation, with the field's channels and dtype."""

    def __init__(self, sizes: np.ndarray, channels: int, dtype: np.dtype) -> None:
        self._sizes, self._channels, self._dtype = sizes, channels, dtype
        self._starts = np.append(0, sizes.prod(axis=1).cumsum() * channels)
        self.nbytes = int(self._starts[-1]) * dtype.itemsize
        self.uniform = bool((sizes == sizes[0]).all())
        self._file = SharedFile(self.nbytes + len(sizes))

    @cached_property
    def _memory(self) -> np.ndarray:
        return np.frombuffer(self._file.map(), np.uint8)

    @property
    def held(self) -> np.ndarray:
        """Whether each image is there."""
        return self._memory[self.nbytes :].view(bool)

    def image(self, sample: int) -> np.ndarray:
        values = self._memory[: self.nbytes].view(self._dtype)[self._starts[sample] : self._starts[sample + 1]]
        return values.reshape(*self._sizes[sample], self._channels)

    def stack(self) -> np.ndarray:
        """All images as one array, if `uniform`."""
        return self._memory[: self.nbytes].view(self._dtype).reshape(-1, *self._sizes[0], self._channels)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memory"}
