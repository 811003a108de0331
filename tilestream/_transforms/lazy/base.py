"""What all lazy images share: being read, alone or together, and standing among a function's arguments."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tilestream._transforms.lazy.canvas import Canvas
from tilestream._transforms.lazy.causes import Cause
from tilestream._transforms.lazy.forms import PROBE, ImageForm
from tilestream._transforms.lazy.graph import Box, Region, evaluate, size_of
from tilestream._transforms.lazy.operands import Effect, Operand, Result, per_pixel

_LARGEST_CONSTANT = 1 << 16
_PLAIN = (int, float, complex, str, slice, type, type(None), type(...), np.generic, np.dtype)
_NO_HOLDERS = (*_PLAIN, np.ndarray, torch.Tensor, Image.Image, ModuleType)
_DEEPEST_OBJECT = 4
_TORCH_OPTIONS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


class Lazy:
    """Its names are private and unusual, since they stand beside those of the class that it imitates."""

    _faces: ClassVar[dict[type[ImageForm], Callable[[Result], "Lazy"]]] = {}
    """How a lazy image is made for each form."""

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


def lazy(result: Result | None) -> Any:
    return result and Lazy._faces[type(result.form)](result)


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


def loaded(tree: Any, cause: Cause | None = None, most_pixels: float = math.inf) -> Any:
    """A nest of containers, with real images in place of the lazy ones that are no larger than that."""

    def wanted(leaf: Any) -> bool:
        return isinstance(leaf, Lazy) and not ((place := leaf._place()) and math.prod(size_of(place[1])) > most_pixels)

    leaves, structure = tree_flatten(tree, lambda item: type(item) is torch.Size)  # which would become a tuple
    if not (images := list(filter(wanted, leaves))):
        return tree
    read_together(images, cause)
    return tree_unflatten([leaf._settled() if wanted(leaf) else leaf for leaf in leaves], structure)


def delivered(result: Any) -> Any:
    """What users' code returned, with real images in its containers and in its own objects, such as dataclasses."""
    holders: dict[int, tuple[Any, dict[str, Any]]] = {}
    leaves = level = tree_leaves(result)
    for _ in range(_DEEPEST_OBJECT):
        found = {id(leaf): leaf for leaf in level if not isinstance(leaf, _NO_HOLDERS) and id(leaf) not in holders}
        holders |= {key: (leaf, _attributes(leaf)) for key, leaf in found.items()}
        level = tree_leaves([holders[key][1] for key in found])
        leaves = leaves + level
    read_together([leaf for leaf in leaves if isinstance(leaf, Lazy)], None, final=True)
    for holder, attributes in holders.values():
        for name, value in attributes.items():
            if (real := loaded(value)) is not value:
                object.__setattr__(holder, name, real)
    return loaded(result)


def _attributes(thing: Any) -> dict[str, Any]:
    slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(thing, name, None) for name in slots} | dict(getattr(thing, "__dict__", {}))


class Call:
    """A function's arguments, among which are lazy images."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.images: list[Lazy] = []
        self._each((args, kwargs), self.images.append, lambda constant: constant)

    def _each(self, item: Any, on_image: Callable[[Lazy], Any], on_constant: Callable[[Any], Any]) -> Any:
        if isinstance(item, Lazy):
            return on_image(item)
        if type(item) in (list, tuple):
            return type(item)([self._each(inner, on_image, on_constant) for inner in item])
        if type(item) is dict:
            return {key: self._each(inner, on_image, on_constant) for key, inner in item.items()}
        return on_constant(item)

    def real(self, operation: str) -> Any:
        """The call's result on real images."""
        read_together(self.images, Cause(operation))
        args, kwargs = self._each((self.args, self.kwargs), lambda image: image._settled(), lambda constant: constant)
        return self.function(*args, **kwargs)

    def of_images(self) -> Callable[..., Any] | None:
        """The call as a function of its images, with the other arguments as they are now, if those can be kept."""
        try:
            kept = self._each((self.args, self.kwargs), lambda _: _SLOT, _constant)
        except _NotConstant:
            return None
        function = self.function

        def call(*images: Any) -> Any:
            args, kwargs = _filled(kept, iter(images))
            return function(*args, **kwargs)

        return call

    def operands(self) -> list[Operand] | None:
        operands = [operand for image in self.images if (operand := image._operand())]
        return operands if operands and len(operands) == len(self.images) else None

    def deferred(self, effect: Effect) -> Result | None:
        """For a function that takes each pixel by itself."""
        operands = self.operands()
        return per_pixel(function, operands, effect) if operands and (function := self.of_images()) else None


_SLOT = object()


def _filled(item: Any, images: Iterator[Any]) -> Any:
    if type(item) in (list, tuple):
        return type(item)([_filled(inner, images) for inner in item])
    if type(item) is dict:
        return {key: _filled(inner, images) for key, inner in item.items()}
    return next(images) if item is _SLOT else item


class _NotConstant(Exception):
    pass


def _constant(item: Any) -> Any:
    """A copy, since the caller may change it later. One that varies from pixel to pixel will not fit the probe."""
    if isinstance(item, _PLAIN + _TORCH_OPTIONS) or type(item) is torch.Size:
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
    return (
        Effect.SCALES if scales and len(call.images) == 1 and not call.kwargs.get("rounding_mode") else Effect.CHANGES
    )
