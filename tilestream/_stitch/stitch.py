"""`Dataset.stitch`: pairing a grid's windows with outputs, image by image."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tilestream._common import counted, warn
from tilestream._dataset.view import View
from tilestream._sampling import hashing
from tilestream._sampling.boxes import Boxes
from tilestream._sampling.crops import Chain, Draw
from tilestream._stitch.blend import Band, id_dtype
from tilestream._stitch.outputs import Extents, each_output, resized

_PROBES = 8


class Reading(NamedTuple):
    """How a loader reads a grid, which its outputs do not show."""

    in_order: bool
    crop: Chain


class Strips(NamedTuple):
    """One image, whose strips have to be drawn from top to bottom before the next image is."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strips: Iterator[np.ndarray]

    def whole(self) -> np.ndarray:
        image, top = np.empty(self.shape, self.dtype), 0
        for strip in self.strips:
            image[top : (top := top + len(strip))] = strip
        return image


class Stitched(Iterator[np.ndarray]):
    """Yields each image once its windows have come. `Dataset.update` takes them strip by strip instead."""

    def __init__(self, view: View, outputs: Any, argmax: bool, readings: Sequence[Reading]) -> None:
        self._view, self._argmax, self._readings = view, argmax, readings
        self._images, self._bounds = _by_image(view)
        self._outputs = each_output(outputs)
        self._extents = Extents(view.tiling.size if view.tiling else tuple(view.size_range()[1].tolist()))
        self._in_strips = self._each_image()

    def __next__(self) -> np.ndarray:
        return next(self._in_strips).whole()

    def _each_image(self) -> Iterator[Strips]:
        first = next(self._outputs, None)  # by which time a generator has made its loader
        self._outputs = chain([] if first is None else [first], self._outputs)
        channels, crop = 1 if first is None else len(first), self._loaders_crop()
        if self._argmax and first is not None and channels == 1:
            raise ValueError(
                "argmax=True needs a channel for each class; for one logit, pass torch.cat([-x, x], dim=1)"
            )
        if not len(self._view):
            self._check_spent()
        field = self._view.catalog.first_field
        for number, (start, stop) in enumerate(pairwise(self._bounds.tolist())):
            frame = self._images.frames(field, np.array([number]))[0]
            size = tuple(frame[2:].tolist())
            strips = self._strips(np.arange(start, stop), frame, channels, crop)
            if self._argmax:
                yield Strips(size, id_dtype(channels), strips)
            else:
                yield Strips((*size, channels), np.dtype(np.float32), strips)

    def _strips(self, positions: np.ndarray, frame: np.ndarray, channels: int, crop: Chain) -> Iterator[np.ndarray]:
        windows = self._view.frames(self._view.catalog.first_field, positions) - [*frame[:2], 0, 0]
        seen = self._seen(crop, positions, windows[:, 2:]) if crop.steps and len(positions) else None
        finished = np.minimum.accumulate(windows[::-1, 0])[::-1]  # the rows that no later window reaches
        band = Band(channels, int((windows[:, 0] + windows[:, 2] - finished).max(initial=1)), int(frame[3]))
        for n, (position, (top, left, height, width)) in enumerate(
            zip(positions.tolist(), windows.tolist(), strict=True)
        ):
            output = self._next_output(position, channels)
            if seen is None:
                y, x, *size = 0, 0, *self._extents.of(output.shape[1:], (height, width), position)
            else:
                y, x, *size = seen[n].tolist()
            rows, columns = slice(max(-y, 0), height - y), slice(max(-x, 0), width - x)
            yield from band.finish(int(finished[n]), self._argmax)
            band.add(resized(output, (size[0], size[1]), rows, columns), top + max(y, 0), left + max(x, 0))
        yield from band.finish(int(frame[2]), self._argmax)

    def _next_output(self, position: int, channels: int) -> np.ndarray:
        if (output := next(self._outputs, None)) is None:
            raise ValueError(
                f"stitch got {counted(position, 'output')} for {counted(len(self._view), 'window')}. It needs one "
                "whole pass over the grid: no drop_last, and on several ranks pass rank=0, world_size=1"
            )
        if len(output) != channels:
            raise ValueError(
                f"the output for window {position} has {len(output)} channels, but the first has {channels}"
            )
        if position == len(self._view) - 1:  # now, since the caller need not ask for more than the last image
            self._check_spent()
        return output

    def _check_spent(self) -> None:
        if next(self._outputs, None) is not None:
            raise ValueError(
                f"stitch got more outputs than the {counted(len(self._view), 'window')} of the grid. It takes whole "
                "batches, (windows, channels, height, width), from one pass over this same grid"
            )

    def _loaders_crop(self) -> Chain:
        ordered = [reading for reading in self._readings if reading.in_order]
        if self._readings and not ordered:
            warn("stitch takes outputs in the grid's order, but the grid's loader shuffles; pass shuffle=False to it")
        return ordered[-1].crop if ordered else Chain()

    def _seen(self, crop: Chain, positions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The (top, left, height, width) of each window that the crop delivers, which padding takes outside it."""
        draws = (Draw(hashing.mix(hashing.key("probe", n), positions), positions) for n in range(_PROBES))
        first, *others = (crop._apply(Boxes.whole(sizes), draw).reported() for draw in draws)
        if any((other != first).any() for other in others):
            raise ValueError(
                "the grid's loader crops its windows at random, so outputs cannot be put back; leave crop= out"
            )
        return first


def _by_image(view: View) -> tuple[View, np.ndarray]:
    """The images to stitch, and where each one's windows start."""
    if view.windows is None:
        return view, np.arange(len(view) + 1)
    if view.tiling and view.tiling.every_image:
        return view.tiling.images, view.tiling.owners.searchsorted(np.arange(len(view.tiling.images) + 1))
    owners = view.tiling.owners if view.tiling else view.samples(np.arange(len(view)))
    starts = np.flatnonzero(np.append(True, owners[1:] != owners[:-1])[: len(owners)])
    if len(np.unique(owners[starts])) < len(starts):
        raise ValueError("stitch needs each image's windows one after another; sort the windows by image")
    images = view.tiling.images.select(owners[starts]) if view.tiling else View(view.catalog, owners[starts])
    return images, np.append(starts, len(view))
