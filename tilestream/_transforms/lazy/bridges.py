"""Functions of other libraries that need real pixels and have no hook, such as those between PIL images and tensors.

While users' code runs, each is replaced by one that keeps a lazy image lazy, and passes anything else straight on.
Code that reaches the original, through a name of its own, gets the same result from pixels that are read.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilestream._transforms.lazy import array_rules, operands, picture
from tilestream._transforms.lazy.array import LazyArray
from tilestream._transforms.lazy.base import Call, lazy
from tilestream._transforms.lazy.operands import Effect, Result
from tilestream._transforms.lazy.tensor import LazyTensor

Rule = Callable[..., Any]
"""Takes the call and its arguments. It gives the result, a `Result`, or None to have the call run on real images."""


def _per_pixel(effect: Effect) -> Rule:
    return lambda call, *args, **kwargs: call.deferred(effect)


def _to_picture(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Floats are cut down to whole numbers on the way."""
    operand = call.images[0]._operand()
    return operand and call.deferred(Effect.CHANGES if operand.form.dtype.kind == "f" else Effect.COPIES)


def _to_image(call: Call, inpt: Any) -> Any:
    return call.function(inpt) if isinstance(inpt, LazyTensor) else call.deferred(Effect.COPIES)


def _expand(call: Call, image: Any, border: Any = 0, fill: Any = 0) -> Any:
    return picture.expand(image, border, fill) if isinstance(image, picture.LazyPicture) else None


def _exif_transpose(call: Call, image: Any, *, in_place: bool = False) -> Any:
    """Stored images are upright."""
    return (
        image.copy() if not in_place and isinstance(image, picture.LazyPicture) and not image.info.get("exif") else None
    )


def _pad_picture(call: Call, img: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Any:
    if padding_mode == "constant":  # which goes through `ImageOps.expand`
        return call.function(img, padding, fill, padding_mode)
    sides, pad = (padding,) if isinstance(padding, int) else padding, call.function
    if not isinstance(sides, list | tuple) or len(sides) not in (1, 2, 4) or {*map(type, sides)} != {int}:
        return None
    left, top, right, bottom = (sides * 4)[:4]
    return operands.padded(
        lambda real, width: pad(real, width, fill, padding_mode),
        img._operand(),
        (top, bottom, left, right),
        padding_mode,
    )


class _Bridge(NamedTuple):
    module: str
    name: str
    rule: Rule


_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"
_ON_PIL = "torchvision.transforms._functional_pil"
_BRIDGES = (
    _Bridge(_V1, "to_pil_image", _to_picture),
    _Bridge(_V2, "to_pil_image", _to_picture),
    _Bridge(_V1, "to_tensor", _per_pixel(Effect.COPIES)),
    _Bridge(_V1, "pil_to_tensor", _per_pixel(Effect.COPIES)),
    _Bridge(_V2, "pil_to_tensor", _per_pixel(Effect.COPIES)),
    _Bridge(_V2, "to_image", _to_image),
    _Bridge(_ON_PIL, "to_grayscale", _per_pixel(Effect.COPIES)),
    _Bridge(_ON_PIL, "pad", _pad_picture),
    _Bridge("PIL.Image", "fromarray", _to_picture),
    _Bridge("PIL.ImageOps", "expand", _expand),
    _Bridge("PIL.ImageOps", "exif_transpose", _exif_transpose),
    _Bridge("cv2", "flip", array_rules.cv2_flip),
    _Bridge("cv2", "cvtColor", array_rules.cv2_convert),
    _Bridge("cv2", "resize", array_rules.cv2_resize),
    _Bridge("cv2", "copyMakeBorder", array_rules.cv2_border),
    _Bridge("albumentations", "BasicTransform.__call__", array_rules.albumentations_step),
    _Bridge("albumentations", "Compose.__call__", array_rules.albumentations_compose),
    _Bridge("albumentations", "BasicTransform.apply_with_params", array_rules.albumentations_apply),
    _Bridge("albumentations.core.transforms_interface", "ensure_contiguous_output", lambda call, arg: arg),
)


def _bridged(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    @functools.wraps(function)
    def bridge(*args: Any, **kwargs: Any) -> Any:
        call = Call(function, args, kwargs)
        if not call.images:
            return function(*args, **kwargs)
        result = rule(call, *args, **kwargs)
        if not isinstance(result, Result):
            return call.real(function.__name__) if result is None else result
        first = call.images[0]
        return first._derived(result) if isinstance(first, LazyArray) else lazy(result)

    bridge.bridged = True  # type: ignore[attr-defined]
    return bridge


@contextmanager
def installed() -> Iterator[None]:
    """For the libraries that the program has imported. Nested uses leave it to the outermost."""
    replaced = []
    try:
        for module, path, rule in _BRIDGES:
            *inside, name = path.split(".")
            owner = functools.reduce(lambda outer, part: getattr(outer, part, None), inside, sys.modules.get(module))
            function = getattr(owner, "__dict__", {}).get(name)
            if function is not None and not hasattr(function, "bridged"):
                replaced.append((owner, name, function))
                setattr(owner, name, _bridged(function, rule))
        yield
    finally:
        for owner, name, function in replaced:
            setattr(owner, name, function)
