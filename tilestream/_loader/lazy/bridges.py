"""Functions of other libraries that need real pixels and have no hook, such as those between PIL images and tensors.

While users' code runs, each is replaced by one that keeps a lazy image lazy, and passes anything else straight on.
Code that reaches the original, through a name of its own, gets the same result from pixels that are read.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tilestream._loader.lazy import operands, picture
from tilestream._loader.lazy.array import LazyArray
from tilestream._loader.lazy.base import Call, lazy, loaded
from tilestream._loader.lazy.causes import Cause
from tilestream._loader.lazy.operands import Effect, Result
from tilestream._loader.lazy.resize import Resizing
from tilestream._loader.lazy.tensor import LazyTensor
from tilestream._read.resize import UNFILTERED

Rule = Callable[..., Any]
"""Takes the call and its arguments. It gives the result, a `Result`, or None to have the call run on real images."""

# OpenCV's constants
_INTERPOLATIONS = {0: "nearest-floor", 1: UNFILTERED, 3: "bicubic", 5: UNFILTERED, 6: "nearest"}
_BORDERS = {0: "constant", 1: "edge", 2: "symmetric", 4: "reflect"}
_LINEAR_CONVERSIONS = range(12)  # between RGB, BGR and grey, with and without alpha

_PER_PIXEL_STEPS = ("ToFloat", "Normalize", "ToTensorV2")
_LAZY_STEPS = frozenset((
    "RandomCrop", "CenterCrop", "Crop", "RandomCropFromBorders", "RandomCropNearBBox", "BBoxSafeRandomCrop",
    "AtLeastOneBBoxRandomCrop", "CropNonEmptyMaskIfExists", "RandomSizedCrop", "RandomResizedCrop",
    "RandomSizedBBoxSafeCrop", "Resize", "RandomScale", "SmallestMaxSize", "LongestMaxSize", "HorizontalFlip",
    "VerticalFlip", "Transpose", "RandomRotate90", "D4", "SquareSymmetry", "Pad", "PadIfNeeded", "NoOp",
    *_PER_PIXEL_STEPS,
))  # fmt: skip
"""The steps of albumentations that use only NumPy and the functions below. Others get real arrays."""
_STACKED = ("images", "masks", "volume", "volumes", "mask3d", "masks3d")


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


def _cv2_flip(call: Call, src: Any, flipCode: int, dst: Any = None) -> Any:
    return call.deferred(Effect.MOVES) if dst is None and _rows_first(src) else None


def _cv2_convert(call: Call, src: Any, code: int, *args: Any, **kwargs: Any) -> Any:
    plain = code in _LINEAR_CONVERSIONS and not args and not kwargs
    return call.deferred(Effect.COPIES) if plain and _rows_first(src) else None


def _cv2_resize(
    call: Call, src: Any, dsize: Any = None, dst: Any = None, fx: float = 0, fy: float = 0, interpolation: int = 1
) -> Any:
    if dst is not None or not _rows_first(src):
        return None
    resize, method = functools.partial(call.function, interpolation=interpolation), _INTERPOLATIONS.get(interpolation)

    def to_size(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        return resize(array, size[::-1])

    if dsize is not None and tuple(dsize) != (0, 0):
        size = operator.index(dsize[1]), operator.index(dsize[0])
        return operands.resized(to_size, src._operand(), Resizing(size, method, separable=interpolation == 0))
    height, width = round(src.shape[0] * fy), round(src.shape[1] * fx)
    if min(height, width) < 1:
        return None
    box = (0, 0, min(height / fy, src.shape[0]), min(width / fx, src.shape[1]))
    resizing = Resizing((height, width), method, False, box)
    return operands.resized(to_size, src._operand(), resizing, lambda array, _: resize(array, None, fx=fx, fy=fy))


def _cv2_border(
    call: Call, src: Any, top: int, bottom: int, left: int, right: int, borderType: int, dst: Any = None, value: Any = 0
) -> Any:
    if dst is not None or borderType not in _BORDERS or not _rows_first(src):
        return None
    border, value = call.function, np.asarray(value).tolist()
    sides = (top, bottom, left, right)
    return operands.padded(
        lambda array, width: border(array, *[width] * 4, borderType, value=value),
        src._operand(),
        sides,
        _BORDERS[borderType],
    )


def _rows_first(array: Any) -> bool:
    operand = isinstance(array, LazyArray) and array._operand()
    return bool(operand) and operand.form.axes == (0, 1)  # type: ignore[union-attr]


def _albumentations_step(call: Call, step: Any, *args: Any, **data: Any) -> Any:
    name, own = type(step).__name__, type(step).__module__.startswith("albumentations")
    if not own or name not in _LAZY_STEPS or getattr(step, "normalization", "standard") != "standard":
        return call.function(step, *args, **loaded(data, Cause(name)))

    def with_slices(values: dict[str, Any], waiting: bool) -> dict[str, Any]:
        return {key: v._with_slices(waiting) if isinstance(v, LazyArray) else v for key, v in values.items()}

    # Several images or masks under one key are stacked, which the lazy steps do not expect.
    data |= loaded({key: value for key, value in data.items() if key in _STACKED}, Cause(name))
    return with_slices(call.function(step, *args, **with_slices(data, True)), False)


def _albumentations_apply(call: Call, step: Any, params: Any, **data: Any) -> Any:
    apply, deferred = call.function, {}

    def on_real(key: str, array: np.ndarray) -> Any:
        return apply(step, params, **{key: array})[key]

    for key, value in data.items():
        if type(step).__name__ in _PER_PIXEL_STEPS and isinstance(value, LazyArray):
            own = Call(functools.partial(on_real, key), (value,), {})
            result = own.deferred(Effect.COPIES)
            deferred[key] = lazy(result) if result else own.real(type(step).__name__)
    others = apply(step, params, **{key: value for key, value in data.items() if key not in deferred})
    return data | others | deferred


class _Bridge(NamedTuple):
    module: str
    name: str
    rule: Rule


_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"
_BRIDGES = (
    _Bridge(_V1, "to_pil_image", _to_picture),
    _Bridge(_V2, "to_pil_image", _to_picture),
    _Bridge(_V1, "to_tensor", _per_pixel(Effect.COPIES)),
    _Bridge(_V1, "pil_to_tensor", _per_pixel(Effect.COPIES)),
    _Bridge(_V2, "pil_to_tensor", _per_pixel(Effect.COPIES)),
    _Bridge(_V2, "to_image", _to_image),
    _Bridge("PIL.Image", "fromarray", _to_picture),
    _Bridge("PIL.ImageOps", "expand", _expand),
    _Bridge("PIL.ImageOps", "exif_transpose", _exif_transpose),
    _Bridge("cv2", "flip", _cv2_flip),
    _Bridge("cv2", "cvtColor", _cv2_convert),
    _Bridge("cv2", "resize", _cv2_resize),
    _Bridge("cv2", "copyMakeBorder", _cv2_border),
    _Bridge("albumentations", "BasicTransform.__call__", _albumentations_step),
    _Bridge("albumentations", "BasicTransform.apply_with_params", _albumentations_apply),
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
