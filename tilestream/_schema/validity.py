"""Which pixels are valid. As in GDAL, an image's own mask decides, else its no-data value, else its alpha."""

from typing import NamedTuple

import numpy as np

from tilestream._schema import nodata


def has_alpha(dtype: np.dtype | str, channels: int, bands: bool) -> bool:
    """Whether the last channel is an alpha that GDAL would take for a mask."""
    return not bands and channels in (2, 4) and np.dtype(dtype) in (np.uint8, np.uint16)


class Validity(NamedTuple):
    """What tells the valid ones among some (height, width, channels) pixels."""

    missing: nodata.NoData = None
    """The no-data value, unless the image has a mask of its own."""
    alpha: bool = False
    mask: np.ndarray | None = None
    """For one channel or each: whether a pixel is valid, or which share of it is."""

    @property
    def trivial(self) -> bool:
        return self.missing is None and not self.alpha and self.mask is None

    def shares(self, pixels: np.ndarray) -> np.ndarray | None:
        """GDAL's mask of each band, or one for all. None if every pixel is valid. Alpha does not hide itself."""
        if self.mask is not None:
            shares = self.mask * ~np.isnan(pixels) if pixels.dtype.kind in "fc" else self.mask
        elif self.missing is not None:
            shares = ~nodata.missing(pixels, self.missing)
        elif self.alpha and not pixels[..., -1].all():
            shares = np.ones_like(pixels, bool)
            shares[..., :-1] = pixels[..., -1:] != 0
        else:
            return None
        return None if shares.min(initial=1) == 1 else shares

    def of_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(height, width): where some band is valid and a number, as in GDAL's mask of a dataset."""
        shares = self.shares(pixels)
        if shares is None and pixels.dtype.kind in "fc":
            shares = ~np.isnan(pixels)
        if shares is None:
            return np.ones(pixels.shape[:2], bool)
        planes = np.moveaxis(shares[..., : pixels.shape[2] - self.alpha], 2, 0)
        return np.logical_or.reduce(planes.copy())  # NumPy is slow along a short last axis

    def marked(self, pixels: np.ndarray, gaps: np.ndarray | bool = False) -> np.ndarray:
        """Computed pixels, which have the no-data value in the gaps and nowhere else."""
        return pixels if self.missing is None else nodata.marked(pixels, gaps, self.missing)


ALL_VALID = Validity()
OF_MASKS = Validity(np.uint8(0))
"""A stored mask is reduced as an image whose no-data value is 0, so it stays in step with its image."""
