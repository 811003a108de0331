"""Images that were made for a downsampled view, at the size of the stored images that they belong to."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilestream._dataset.view import View
from tilestream._format.info import NO_INFO
from tilestream._ingest.records import Downsampled, Picture, Raster, bounds, same


def downsampled(view: View, positions: np.ndarray) -> list[Downsampled | None]:
    """For a view of whole images."""
    catalog, samples = view.catalog, view.samples(positions)
    if not catalog.downsampled:
        return [None] * len(positions)
    shown, full = (View(own, samples).sizes(catalog.first_field).tolist() for own in (catalog, catalog.full_size))
    return list(map(Downsampled, catalog.factors(samples).tolist(), map(tuple, shown), map(tuple, full)))


def enlarged(picture: Picture, shown: Downsampled | None) -> Picture:
    """Each pixel repeated over its area, if the picture has the view's size."""
    if shown is None or shown.factor == 1 or picture.orientation != 1:
        return picture
    raster = picture.pixels()
    if raster.shape[:2] != shown.size:
        return replace(picture, pixels=partial(same, raster))
    info = NO_INFO._replace(nodata=picture.info.nodata, channel_names=picture.info.channel_names)
    pixels = partial(same, _Enlarged(raster, shown.factor, (*shown.full_size, raster.shape[2]), raster.dtype))
    return Picture(
        picture.name, pixels, bands=picture.bands, notes=[*picture.notes, "enlarged to full size"], info=info
    )


@dataclass
class _Enlarged:
    raster: Raster
    factor: float
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        top, bottom, left, right = bounds(window, self.shape)
        rows, columns = (
            ((np.arange(start, stop) + 0.5) / self.factor).astype(np.intp).clip(0, length - 1)
            for start, stop, length in ((top, bottom, self.raster.shape[0]), (left, right, self.raster.shape[1]))
        )
        pixels = self.raster[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return pixels[:, columns - columns[0]][rows - rows[0]]
