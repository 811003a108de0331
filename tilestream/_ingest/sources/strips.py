"""Images that come strip by strip, as stitched predictions do. A large one waits in a temporary file, compressed."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np

from tilestream._dataset.view import View
from tilestream._format import chunks
from tilestream._format.manifest import is_mask
from tilestream._ingest.decoding.rasters import bounds
from tilestream._ingest.records import Picture, Raster
from tilestream._ingest.sources.items import LARGE
from tilestream._stitch.stitch import Stitched, Strips
from tilestream.errors import SourceError

_BLOCK_WIDTH = 1024


def pictures(field: str, stitched: Stitched, view: View) -> Iterator[Picture]:
    """For the samples of a view, which have to be the stitched ones if they lie in the same store."""
    images = stitched._images
    if all(member.origin.is_at(view.catalog.members[0].origin) for member in images.catalog.members):
        samples = images.samples(np.arange(len(images)))
        samples = samples - images.catalog.starts[images.catalog.member_of(samples)]
        if not np.array_equal(samples, view.samples(np.arange(len(view)))):
            raise SourceError(
                f"{field!r} is stitched for other samples than those to be updated, or in another order; "
                "call update on the dataset that the grid was made from"
            )
    for position, image in enumerate(stitched._in_strips):
        height, width, channels = shape = (*image.shape, 1)[:3]
        if is_mask(field) and channels > 1:
            raise SourceError(f"{field!r} holds class ids, but is given {channels} scores a pixel; pass argmax=True")
        small = height * width * channels * image.dtype.itemsize <= LARGE
        raster: Raster = image.whole().reshape(shape) if small else _Spooled(image)
        yield Picture(f"{field!r} of sample {position}", partial(_same, raster), bands=channels not in (1, 3))


def _same(raster: Raster) -> Raster:
    """In place of a lambda, which could not be sent to another process."""
    return raster


class _Spooled:
    def __init__(self, image: Strips) -> None:
        self.shape, self.dtype = (*image.shape, 1)[:3], image.dtype
        descriptor, self._path = tempfile.mkstemp(prefix="tilestream-")
        weakref.finalize(self, _remove, self._path, os.getpid())
        tops, ends = [0], [0]
        with open(descriptor, "wb") as file:
            for strip in image.strips:
                tops.append(tops[-1] + len(strip))
                for left in range(0, self.shape[1], _BLOCK_WIDTH):
                    ends.append(ends[-1] + file.write(chunks.compress(strip[:, left : left + _BLOCK_WIDTH])))
        self._tops, self._ends = np.array(tops), np.array(ends)

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        top, bottom, left, right = bounds(window, self.shape)
        out, across = (
            np.empty((bottom - top, right - left, self.shape[2]), self.dtype),
            math.ceil(self.shape[1] / _BLOCK_WIDTH),
        )
        with open(self._path, "rb") as file:
            for strip in range(self._tops.searchsorted(top, "right") - 1, self._tops.searchsorted(bottom)):
                y, y_end = self._tops[strip : strip + 2].tolist()
                for x in range(left - left % _BLOCK_WIDTH, right, _BLOCK_WIDTH):
                    start, end = self._ends[strip * across + x // _BLOCK_WIDTH :][:2].tolist()
                    shape = (y_end - y, min(_BLOCK_WIDTH, self.shape[1] - x), self.shape[2])
                    (block,) = chunks.decompress([os.pread(file.fileno(), end - start, start)], shape, self.dtype)
                    inside = block[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                    out[max(y - top, 0) : y_end - top, max(x - left, 0) : x + shape[1] - left] = inside
        return out


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a loader's worker that was forked meanwhile
        os.unlink(path)
