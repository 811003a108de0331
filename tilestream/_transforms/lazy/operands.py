"""Deferring a library's own function. It is tried on a small probe, which shows the spec of its result and its errors.

Each function here returns None if the operation cannot wait. It then runs on real pixels, to its own result or error.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilestream._transforms.lazy.graph import Map, Node, Pad, Size, Turn
from tilestream._transforms.lazy.resize import ResizeNode, Resizing
from tilestream._transforms.lazy.specs import PROBE, ImageSpec, spec_of


class Effect(Enum):
    """What an operation does to each pixel. Overviews can stand in for a reduction after all but the last."""

    MOVES = "flips or turns the image"
    COPIES = "keeps values, though perhaps in another dtype, order of axes or choice of channels"
    SCALES = "adds, or multiplies by a constant"
    CHANGES = "anything else"


class Operand(NamedTuple):
    node: Node
    spec: ImageSpec


class Result(NamedTuple):
    node: Node
    spec: ImageSpec
    probe: Any
    """What the operation made of the probe."""


def tried(function: Callable[..., Any], *probes: Any) -> tuple[Any, ImageSpec, bool] | None:
    """The function's result, its spec, and whether height and width are swapped."""
    try:
        with np.errstate(all="ignore"):
            result = function(*probes)
    except Exception:
        return None
    found = spec_of(result)
    return found and (result, *found)


def per_pixel(function: Callable[..., Any], operands: Sequence[Operand], effect: Effect) -> Result | None:
    """`function` takes an image for each operand, and must treat all pixels alike, whatever the images' size."""
    size, specs = operands[0].node.size, [operand.spec for operand in operands]
    if min(size) == 1 or any(operand.node.size != size for operand in operands):  # a side of one is broadcast
        return None
    probes = [spec.probe(effect is not Effect.MOVES) for spec in specs]
    probes[0][0, 0] = 1
    if not (found := tried(function, *(spec.wrap(probe) for spec, probe in zip(specs, probes, strict=True)))):
        return None
    result, spec, swaps = found
    turn = Turn(swaps=swaps)
    if effect is Effect.MOVES:  # the one pixel that is set shows how
        moved = spec.unwrap(result)
        moved = moved.swapaxes(0, 1) if swaps else moved
        turn = Turn(not moved[0].any(), not moved[:, 0].any(), swaps)

    def on_arrays(*arrays: np.ndarray) -> np.ndarray:
        height, width = arrays[0].shape[:2]
        image = function(*(own.wrap(array) for own, array in zip(specs, arrays, strict=True)))
        return spec.unwrap(image, (width, height) if swaps else (height, width))

    lossless = effect is not Effect.SCALES and all(np.can_cast(own.dtype, spec.dtype) for own in specs)
    linear = effect is not Effect.CHANGES and (lossless or spec.dtype.kind == "f")
    return Result(Map(on_arrays, [operand.node for operand in operands], turn, linear), spec, result)


Resizer = Callable[[Any, Size], Any]


def resized(function: Resizer, operand: Operand, resizing: Resizing, fitted: Resizer | None = None) -> Result | None:
    """`function` gives any image a size. `fitted` is the user's call, if its arguments suit only this one."""
    old, resize = operand.spec, fitted or function
    if min(resizing.size) < 1 or not (found := tried(function, old.wrap(old.arranged(old.probe()[:4, :4])), PROBE)):
        return None
    probe, new, _ = found
    node: Node = ResizeNode(operand.node, lambda array, size: old.unwrap(resize(old.wrap(array), size), size), resizing)
    if new.rest != old.rest:  # OpenCV drops a single channel's axis
        node = Map(lambda pixels: pixels.reshape(*pixels.shape[:2], *new.rest), [node], Turn())
    return Result(node, new, probe)


def padded(function: Callable[[Any, int], Any], operand: Operand, sides: Sequence[int], mode: Any) -> Result | None:
    """`function` pads an image by a width on all sides. `sides` are top, bottom, left and right, and `mode` NumPy's."""
    height, width = operand.node.size
    if min(sides) < 0 or (mode != "constant" and (max(sides[:2]) >= height or max(sides[2:]) >= width)):
        return None
    unpadded = per_pixel(lambda image: function(image, 0), [operand], Effect.COPIES)
    if unpadded is None or not any(sides):
        return unpadded
    if not (found := tried(function, operand.spec.wrap(operand.spec.probe()[2:, 2:]), 1)):
        return None
    pad = partial(np.pad, mode=mode, **({"constant_values": -1} if mode == "constant" else {}))
    rows, columns = pad(np.arange(height), tuple(sides[:2])), pad(np.arange(width), tuple(sides[2:]))
    return Result(Pad(unpadded.node, rows, columns, found[1].unwrap(found[0])[0, 0]), found[1], found[0])
