"""`Dataset.stitch`: pairing a grid's windows with outputs, image by image."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from tilestream._common import counted, warn
from tilestream._dataset.readings import Reading
from tilestream._dataset.view import View
from tilestream._sampling import hashing
from tilestream._sampling.boxes import Boxes
from tilestream._sampling.crops import Chain, Draw
from tilestream._stitch.blend import Band, id_dtype
from tilestream._stitch.detections import Detections, merged
from tilestream._stitch.extents import Extents
from tilestream._stitch.outputs import each_output, resized

_PROBES = 8
_BYTES_AHEAD = 256 << 20
_RANDOM_CROPS = "the grid's loader crops its windows at random, so outputs cannot be put back; leave crop= out"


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


class Stitched(Iterator[np.ndarray | Detections]):
    """Yields each image once its windows have come. `Dataset.update` takes them strip by strip instead."""

    def __init__(self, view: View, outputs: Any, argmax: bool) -> None:
        self._view, self._argmax = view, argmax
        self._images, self._bounds = _by_image(view)
        self._outputs = each_output(outputs)
        self._in_strips = self._each_image()

    def __next__(self) -> np.ndarray | Detections:
        return image if isinstance(image := next(self._in_strips), dict) else image.whole()

    def _each_image(self) -> Iterator[Strips | Detections]:
        earlier = self._view.passes.started
        ahead = list(islice(self._outputs, 1))  # which starts the loader, unless the outputs are made already
        reading, channels = self._reading(earlier), len(ahead[0]) if ahead else 1
        if ahead and isinstance(ahead[0], dict):
            self._outputs = chain(ahead, self._outputs)
            yield from self._detections(reading.crop, ahead[0])
            return
        if self._argmax and ahead and channels == 1:
            raise ValueError(
                "argmax=True needs a channel for each class; for one logit, pass torch.cat([-x, x], dim=1)"
            )
        if reading.crop is None:
            raise ValueError(_RANDOM_CROPS)
        extents = self._extents(reading.crop, reading.transformed, ahead)
        self._outputs = chain(ahead, self._outputs)
        del ahead
        if not len(self._view):
            self._check_spent()
        for number, (start, stop) in enumerate(pairwise(self._bounds.tolist())):
            frame = self._images.frames(self._view.catalog.first_field, np.array([number]))[0]
            size = tuple(frame[2:].tolist())
            strips = self._strips(np.arange(start, stop), frame, channels, reading.crop, extents)
            if self._argmax:
                yield Strips(size, id_dtype(channels), strips)
            else:
                yield Strips((*size, channels), np.dtype(np.float32), strips)

    def _detections(self, crop: Chain | None, like: Detections) -> Iterator[Detections]:
        if self._argmax:
            raise ValueError("argmax=True is for scores of pixels, but the outputs are detections")
        if crop is None:
            raise ValueError(_RANDOM_CROPS)
        if not len(self._view):
            self._check_spent()
        field = self._view.catalog.first_field
        for number, (start, stop) in enumerate(pairwise(self._bounds.tolist())):
            positions, frame = np.arange(start, stop), self._images.frames(field, np.array([number]))[0]
            frames = self._view.frames(field, positions)
            visible, origins, pitches = (
                _cropped(crop, positions, frames[:, 2:]).moved(frames[:, :2] - frame[:2]).mapping()
            )
            windows, found = visible[:, [1, 0, 3, 2]], []
            for position, window, origin, pitch in zip(positions.tolist(), windows, origins, pitches, strict=True):
                own = self._next_output(position, None)
                boxes = own["boxes"] * np.tile(pitch[::-1], 2) + np.tile(origin[::-1], 2)
                boxes = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
                kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)  # the others lie in padding
                found.append({key: values[kept] for key, values in (own | {"boxes": boxes}).items()})
            yield merged(found, windows, pitches[:, ::-1], frame[:1:-1], like)

    def _reading(self, earlier: Reading | None) -> Reading:
        """The pass that the outputs come from: surely one that has just started, and else probably the last."""
        passes = self._view.passes
        sure = passes.started is not earlier
        reading = passes.started if sure else passes.finished or passes.started
        if reading and not reading.in_order:
            message = "stitch takes outputs in the grid's order, but its loader has another; pass shuffle=False to that"
            if sure:
                raise ValueError(message)
            warn(message)
        # If the outputs are right, they are not those of a shuffled pass, whose crop then says nothing about them.
        return reading if reading and reading.in_order else Reading(True, Chain(), False)

    def _extents(self, crop: Chain, transformed: bool, ahead: list[np.ndarray]) -> Extents:
        """Draws outputs into `ahead` up to that of the first full window, unless that is far off."""
        view = self._view
        if crop.steps or not ahead or not len(view):  # then the windows that the loader delivers are the full ones
            full = crop._size() or (1, 1)
        else:
            full = view.tiling.size if view.tiling else (int(view.size_range()[1][0]), int(view.size_range()[1][1]))
        extents = Extents(full, transformed)
        if ahead and not crop.steps:
            reach = min(len(view), _BYTES_AHEAD // (4 * len(ahead[0]) * full[0] * full[1]) + 1)
            sizes = view.frames(view.catalog.first_field, np.arange(reach))[:, 2:]
            for position in np.flatnonzero((sizes == full).all(axis=1))[:1].tolist():
                ahead += islice(self._outputs, position)
                extents.learn(ahead[-1].shape[1:])
        return extents

    def _strips(
        self, positions: np.ndarray, frame: np.ndarray, channels: int, crop: Chain, extents: Extents
    ) -> Iterator[np.ndarray]:
        windows = self._view.frames(self._view.catalog.first_field, positions) - [*frame[:2], 0, 0]
        finished = np.minimum.accumulate(windows[::-1, 0])[::-1]  # the rows that no later window reaches
        band = Band(channels, int((windows[:, 0] + windows[:, 2] - finished).max(initial=1)), int(frame[3]))
        table = np.column_stack([positions, finished, windows, *_seen(crop, positions, windows[:, 2:])])
        for position, above, top, left, height, width, y, x, *sizes in table.tolist():
            output, seen, delivered = self._next_output(position, channels), sizes[:2], (sizes[2], sizes[3])
            if delivered == extents.full:
                extents.learn(output.shape[1:])
            covered = extents.of(delivered, output.shape[1:], position)
            size = (covered[0] * seen[0] // delivered[0], covered[1] * seen[1] // delivered[1])
            rows, columns = slice(max(-y, 0), min(height - y, seen[0])), slice(max(-x, 0), min(width - x, seen[1]))
            yield from band.finish(above, self._argmax)
            band.add(resized(output, size, rows, columns), top + max(y, 0), left + max(x, 0))
        yield from band.finish(int(frame[2]), self._argmax)

    def _next_output(self, position: int, channels: int | None) -> Any:
        """Detections have no `channels`."""
        if (output := next(self._outputs, None)) is None:
            raise ValueError(
                f"stitch got {counted(position, 'output')} for {counted(len(self._view), 'window')}. It needs one "
                "whole pass over the grid: no drop_last, and on several ranks pass rank=0, world_size=1"
            )
        if isinstance(output, dict) != (channels is None):
            raise ValueError(f"the output for window {position} is of another kind than the first")
        if channels is not None and len(output) != channels:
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


def _seen(crop: Chain, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (top, left, height, width) of each window that a crop takes, padding included, and the size it delivers."""
    boxes = _cropped(crop, positions, sizes)
    return boxes.reported(), boxes.sizes


def _cropped(crop: Chain, positions: np.ndarray, sizes: np.ndarray) -> Boxes:
    keys = (hashing.mix(hashing.key("probe", n), positions) for n in range(_PROBES if crop.steps else 1))
    first, *others = (crop._apply(Boxes.whole(sizes), Draw(own, positions)) for own in keys)
    if any((other.corners != first.corners).any() for other in others):
        raise ValueError(_RANDOM_CROPS)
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
