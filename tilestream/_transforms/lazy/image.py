"""What all lazy images share: being read, alone or together, and standing among a function's arguments."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilestream._schema.box import Box
from tilestream._transforms.lazy.canvas import Canvas
from tilestream._transforms.lazy.causes import Cause
from tilestream._transforms.lazy.graph import Region, evaluate
from tilestream._transforms.lazy.operands import Effect, Operand, Result, per_pixel
from tilestream._transforms.lazy.specs import PROBE
from tilestream._transforms.nested import leaves_of, map_nested

_LARGEST_CONSTANT = 1 << 16
PLAIN = (int, float, complex, str, slice, type, type(None), type(...), np.generic, np.dtype)
_SLOT = object()  # where an image stands among a call's arguments
_TORCH_OPTIONS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


class Lazy:
    """Its names are private and unusual, since they stand beside those of the class that it imitates."""

    def _place(self) -> tuple[Canvas, Box] | None:
        """Where its pixels are or will be. None once it holds them itself."""
        raise NotImplementedError

    def _operand(self) -> Operand | None:
        """Its pixels as they are now, unless they were read."""
        raise NotImplementedError

    def _settled(self) -> Any:
        """The real image, once `_place` has been read."""
        raise NotImplementedError

    def _real(self, operation: str) -> Any:
        read_together([self], Cause(operation))
        return self._settled()


class StandIn(type):
    """Makes a lazy class equal to its `real_type`, as torchvision looks options up by exact type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is getattr(cls, "real_type", cls)

    def __hash__(cls) -> int:
        return type.__hash__(getattr(cls, "real_type", cls))


def read_together(images: Iterable[Lazy], cause: Cause | None, final: bool = False) -> None:
    """Read some images in one go. With no `cause`, they are what the user's code returned."""
    boxes: dict[Canvas, list[Box]] = {}
    for image in images:
        if place := image._place():
            boxes.setdefault(place[0], []).append(place[1])
    if wanted := [(canvas, box) for canvas, own in boxes.items() for box in canvas.missing(own, final)]:
        found = evaluate([(canvas.node, Region(box)) for canvas, box in wanted], cause, midway=cause is not None)
        for (canvas, box), pixels in zip(wanted, found, strict=True):
            canvas.keep(box, pixels, final)


class Call:
    """A function's arguments, among which are lazy images."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.images: list[Lazy] = [item for item in leaves_of((args, kwargs)) if isinstance(item, Lazy)]

    def real(self, operation: str) -> Any:
        """The call's result on real images."""
        read_together(self.images, Cause(operation))
        args, kwargs = map_nested(lambda it: it._settled() if isinstance(it, Lazy) else it, (self.args, self.kwargs))
        return self.function(*args, **kwargs)

    def of_images(self) -> Callable[..., Any] | None:
        """The call as a function of its images, with the other arguments as they are now, if those can be kept."""
        try:
            kept = map_nested(_constant, (self.args, self.kwargs))
        except _NotConstant:
            return None
        function = self.function

        def call(*images: Any) -> Any:
            waiting = iter(images)
            args, kwargs = map_nested(lambda item: next(waiting) if item is _SLOT else item, kept)
            return function(*args, **kwargs)

        return call

    def operands(self) -> list[Operand] | None:
        operands = [operand for image in self.images if (operand := image._operand())]
        return operands if operands and len(operands) == len(self.images) else None

    def deferred(self, effect: Effect) -> Result | None:
        """For a function that takes each pixel by itself."""
        operands = self.operands()
        return per_pixel(function, operands, effect) if operands and (function := self.of_images()) else None


class _NotConstant(Exception):
    pass


def _constant(item: Any) -> Any:
    """A copy, since the caller may change it later. One that varies from pixel to pixel will not fit the probe."""
    if isinstance(item, Lazy):
        return _SLOT
    if isinstance(item, PLAIN + _TORCH_OPTIONS) or type(item) is torch.Size:
        return item
    plain = type(item) in (np.ndarray, torch.Tensor) and not getattr(item, "requires_grad", False)
    if plain and math.prod(item.shape) <= _LARGEST_CONSTANT and not set(item.shape) & set(PROBE):
        return item.copy() if isinstance(item, np.ndarray) else item.clone()
    raise _NotConstant


def arithmetic(name: str, call: Call) -> Effect:
    """The effect of an elementwise function, by its name in torch or NumPy."""
    name = name.strip("_")
    first = bool(call.args) and isinstance(call.args[0], Lazy)
    if name in ("add", "radd", "sub", "rsub", "subtract", "neg", "negative", "mean", "sum"):
        return Effect.SCALES
    scales = name in ("mul", "rmul", "multiply") or (name in ("div", "divide", "truediv", "true_divide") and first)
    by_constant = len(call.images) == 1 and not call.kwargs.get("rounding_mode")
    return Effect.SCALES if scales and by_constant else Effect.CHANGES
