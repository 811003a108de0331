"""Functions of other libraries that need real pixels and have no hook, such as those between PIL images and tensors.

Where it is needed, each is replaced by one that keeps a lazy image lazy, and passes anything else straight on.
Code that reaches the original, through a name of its own, gets the same result from pixels that are read.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tilestream._transforms.lazy import array_rules, operands
from tilestream._transforms.lazy.array import LazyArray
from tilestream._transforms.lazy.boundary import lazy
from tilestream._transforms.lazy.image import Call
from tilestream._transforms.lazy.operands import Effect, Result
from tilestream._transforms.lazy.picture import LazyPicture
from tilestream._transforms.lazy.tensor import LazyTensor
from tilestream._transforms.patches import patched

Rule = Callable[..., Any]
"""Takes the call and its arguments. It gives the result, a `Result`, or None to have the call run on real images."""


def copying(call: Call, *args: Any, **kwargs: Any) -> Any:
    return call.deferred(Effect.COPIES)


def to_picture(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Floats are cut down to whole numbers on the way."""
    operand = call.images[0]._operand()
    return operand and call.deferred(Effect.CHANGES if operand.spec.dtype.kind == "f" else Effect.COPIES)


def to_tensor_unless_one(call: Call, inpt: Any, *args: Any) -> Any:
    return call.function(inpt, *args) if isinstance(inpt, LazyTensor) else call.deferred(Effect.COPIES)


def _exif_transpose(call: Call, image: Any, *, in_place: bool = False) -> Any:
    """Stored images are upright."""
    return image.copy() if not in_place and isinstance(image, LazyPicture) and not image.info.get("exif") else None


def _expand(call: Call, image: Any, border: Any = 0, fill: Any = 0) -> Any:
    expand = call.function
    fits = isinstance(image, LazyPicture) and not isinstance(border, list)
    return _padded(lambda real, width: expand(real, width, fill), image, border, "constant") if fits else None


def _pad_picture(call: Call, img: Any, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Any:
    pad = call.function
    if padding_mode == "constant":  # which goes through `ImageOps.expand`
        return pad(img, padding, fill, padding_mode)
    return _padded(lambda real, width: pad(real, width, fill, padding_mode), img, padding, padding_mode)


def _padded(pad: Callable[[Any, int], Any], image: Any, padding: Any, mode: str) -> Result | None:
    """`padding` is as in Pillow: one width, those across and down, or those of all four sides."""
    sides = padding if isinstance(padding, list | tuple) else (padding,)
    if len(sides) not in (1, 2, 4) or {*map(type, sides)} != {int}:
        return None
    left, top, right, bottom = (sides * 4)[:4]
    return operands.padded(pad, image._operand(), (top, bottom, left, right), mode)


_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"
_ON_PIL = "torchvision.transforms._functional_pil"
_BRIDGES = (
    (_V1, "to_pil_image", to_picture),
    (_V2, "to_pil_image", to_picture),
    (_V1, "to_tensor", copying),
    (_V1, "pil_to_tensor", copying),
    (_V2, "pil_to_tensor", copying),
    (_V2, "to_image", to_tensor_unless_one),
    (_ON_PIL, "to_grayscale", copying),
    (_ON_PIL, "pad", _pad_picture),
    ("PIL.Image", "fromarray", to_picture),
    ("PIL.ImageOps", "expand", _expand),
    ("PIL.ImageOps", "exif_transpose", _exif_transpose),
    ("cv2", "flip", array_rules.cv2_flip),
    ("cv2", "cvtColor", array_rules.cv2_convert),
    ("cv2", "resize", array_rules.cv2_resize),
    ("cv2", "copyMakeBorder", array_rules.cv2_border),
    ("albumentations", "BasicTransform.__call__", array_rules.albumentations_step),
    ("albumentations", "Compose.__call__", array_rules.albumentations_compose),
    ("albumentations", "BasicTransform.apply_with_params", array_rules.albumentations_apply),
    ("albumentations.core.transforms_interface", "ensure_contiguous_output", lambda call, arg: arg),
)


def bridged(function: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    def bridge(*args: Any, **kwargs: Any) -> Any:
        call = Call(function, args, kwargs)
        if not call.images:
            return function(*args, **kwargs)
        result = rule(call, *args, **kwargs)
        if not isinstance(result, Result):
            return call.real(function.__name__) if result is None else result
        first = call.images[0]
        arrays = isinstance(first, LazyArray) and type(result.probe) is np.ndarray
        return first._derived(result) if arrays else lazy(result)  # type: ignore[attr-defined]

    return functools.wraps(function)(bridge)


def installed() -> AbstractContextManager[None]:
    """For the libraries that the program has imported."""
    patches = []
    for module, path, rule in _BRIDGES:
        *inside, name = path.split(".")
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), inside, sys.modules.get(module))
        if name in getattr(owner, "__dict__", ()):
            patches.append((owner, name, functools.partial(bridged, rule=rule)))
    return patched(patches)
