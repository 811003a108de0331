"""Images that were made for a downsampled view or a level of a pyramid, at the size of those that they belong to."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tilestream._dataset.view import View
from tilestream._ingest.records import Downsampled, LazyRaster, Picture, Raster, same
from tilestream._schema.box import Box


def downsampled(view: View, positions: np.ndarray) -> list[Downsampled | None]:
    """For a view of whole images."""
    catalog, samples = view.catalog, view.samples(positions)
    if not catalog.downsampled:
        return [None] * len(positions)
    shown, full = (View(own, samples).sizes(catalog.first_field).tolist() for own in (catalog, catalog.full_size))
    return list(map(Downsampled, catalog.factors(samples).tolist(), map(tuple, shown), map(tuple, full)))


def enlarged(picture: Picture, shown: Downsampled | None) -> Picture:
    """At full size, if it has the view's."""
    if shown is None or shown.factor == 1 or picture.pixels().shape[:2] != shown.size:
        return picture
    return repeated(picture, (shown.factor, shown.factor), shown.full_size)


def repeated(picture: Picture, steps: tuple[float, float], size: tuple[int, int]) -> Picture:
    """Each pixel repeated over the rows and columns that it covers. It then has its partner's scale and place."""

    def grown(raster: Raster) -> Callable[[], Raster]:
        return partial(same, LazyRaster((*size, raster.shape[2]), raster.dtype, partial(_grown, raster, steps, size)))

    return replace(
        picture,
        pixels=grown(picture.pixels()),
        valid=picture.valid and grown(picture.valid()),
        jpeg=None,
        tiles=None,
        notes=[*picture.notes, "enlarged to full size"],
        info=picture.info._replace(mpp=None, crs=None, transform=None),
    )


def _grown(
    raster: Raster, steps: tuple[float, float], size: tuple[int, int], window: tuple[slice, slice]
) -> np.ndarray:
    top, left, bottom, right = Box.of(window, size)
    rows = ((np.arange(top, bottom) + 0.5) / steps[0]).astype(np.intp).clip(0, raster.shape[0] - 1)
    columns = ((np.arange(left, right) + 0.5) / steps[1]).astype(np.intp).clip(0, raster.shape[1] - 1)
    pixels = raster[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return pixels[:, columns - columns[0]][rows - rows[0]]
