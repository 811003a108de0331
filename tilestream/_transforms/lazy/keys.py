"""Splitting an index into the box that it touches, and the index that picks the same from just that box."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from tilestream._schema.box import Box
from tilestream._transforms.lazy.image import Lazy

_ALL = slice(None)


class Split(NamedTuple):
    box: Box
    rest: tuple[Any, ...]
    keeps_pixels: bool
    """Whether `rest` takes every pixel of the box, whatever its size."""

    @property
    def only_crops(self) -> bool:
        return all(isinstance(item, slice) and item == _ALL for item in self.rest)

    @property
    def gives_view(self) -> bool:
        return all(item is None or isinstance(item, slice | int) for item in self.rest)


def split(key: Any, shape: tuple[int, ...], axes: tuple[int, int]) -> Split | None:
    """None if the key is wrong, or picks rows or columns by an array."""
    try:
        return _split(list(map(_plain, key if isinstance(key, tuple) else (key,))), shape, axes)
    except (TypeError, ValueError, IndexError):
        return None


def _plain(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, Lazy):
        raise TypeError
    values = item.numpy(force=True) if isinstance(item, torch.Tensor) else np.asarray(item)
    bytes_as_mask = isinstance(item, torch.Tensor) and values.dtype == np.uint8
    if values.dtype.kind not in "iu" or values.ndim > 1 or bytes_as_mask:
        raise TypeError
    return item if values.ndim else operator.index(item)


def _split(items: list[Any], shape: tuple[int, ...], axes: tuple[int, int]) -> Split:
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    unnamed = len(shape) - sum(item is not None for item in items) + len(ellipses)
    if len(ellipses) > 1 or unnamed < 0:
        raise IndexError
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [_ALL] * unnamed
    places = [place for place, item in enumerate(items) if item is not None]
    spans, keeps_pixels = [], True
    for axis in axes:
        item = items[places[axis]]
        chosen = range(shape[axis])[item]
        if isinstance(chosen, int):
            span, rest = (chosen, chosen + 1), 0
        elif not chosen:
            span, rest = (0, 1), slice(0, 0, chosen.step)  # type: ignore[assignment]
        else:
            span = min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1
            rest = _ALL if chosen.step == 1 else slice(None, None, chosen.step)  # type: ignore[assignment]
        keeps_pixels &= isinstance(chosen, range) and bool(chosen) and abs(chosen.step) == 1
        items[places[axis]] = rest
        spans.append(span)
    (y0, y1), (x0, x1) = spans
    return Split(Box(y0, x0, y1, x1), tuple(items), keeps_pixels)
