"""How the functions of OpenCV and albumentations wait on a lazy array. Each is a rule of `bridges`."""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tilestream._read.filters import UNFILTERED
from tilestream._transforms.lazy import operands
from tilestream._transforms.lazy.array import LazyArray
from tilestream._transforms.lazy.boundary import lazy, loaded
from tilestream._transforms.lazy.causes import Cause
from tilestream._transforms.lazy.image import Call
from tilestream._transforms.lazy.operands import Effect
from tilestream._transforms.lazy.resize import SMALL, Resizing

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
_INSIDE = ContextVar("inside albumentations", default=False)


def _handed_back(call: Call, results: dict[str, Any], operation: str) -> dict[str, Any]:
    """Users' code gets a library's crop or reduction as a real array, to edit or to pass to compiled code."""
    given = [image._canvas.node.size for image in call.images if isinstance(image, LazyArray)]
    if _INSIDE.get() or not given:
        return results
    arrays = {key: value for key, value in results.items() if isinstance(value, LazyArray)}
    return results | loaded(arrays, Cause(operation), max(SMALL, max(map(math.prod, given)) // 4))


def cv2_resize(call: Call, *args: Any, **kwargs: Any) -> Any:
    result = _resized(call, *args, **kwargs)
    return result and _handed_back(call, {"": call.images[0]._derived(result)}, "resize")[""]  # type: ignore[attr-defined]


def cv2_flip(call: Call, src: Any, flipCode: int, dst: Any = None) -> Any:
    return call.deferred(Effect.MOVES) if dst is None and _rows_first(src) else None


def cv2_convert(call: Call, src: Any, code: int, *args: Any, **kwargs: Any) -> Any:
    plain = code in _LINEAR_CONVERSIONS and not args and not kwargs
    return call.deferred(Effect.COPIES) if plain and _rows_first(src) else None


def _resized(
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


def cv2_border(
    call: Call, src: Any, top: int, bottom: int, left: int, right: int, borderType: int, dst: Any = None, value: Any = 0
) -> Any:
    if dst is not None or borderType not in _BORDERS or not _rows_first(src):
        return None
    border, value = call.function, np.asarray(value).tolist()
    sides, mode = (top, bottom, left, right), _BORDERS[borderType]
    return operands.padded(lambda real, n: border(real, *[n] * 4, borderType, value=value), src._operand(), sides, mode)


def _rows_first(array: Any) -> bool:
    operand = isinstance(array, LazyArray) and array._operand()
    return bool(operand) and operand.spec.axes == (0, 1)  # type: ignore[union-attr]


@contextmanager
def inside_albumentations() -> Iterator[None]:
    token = _INSIDE.set(True)
    try:
        yield
    finally:
        _INSIDE.reset(token)


def albumentations_compose(call: Call, pipeline: Any, *args: Any, **data: Any) -> Any:
    with inside_albumentations():
        results = call.function(pipeline, *args, **data)
    return _handed_back(call, results, type(pipeline).__name__)


def albumentations_step(call: Call, step: Any, *args: Any, **data: Any) -> Any:
    with inside_albumentations():
        results = _stepped(call, step, *args, **data)
    return _handed_back(call, results, type(step).__name__)


def _stepped(call: Call, step: Any, *args: Any, force_apply: bool = False, **data: Any) -> Any:
    name, own = type(step).__name__, type(step).__module__.startswith("albumentations")
    if not own or name not in _LAZY_STEPS or getattr(step, "normalization", "standard") != "standard":
        if own and hasattr(step, "should_apply") and not (args or step.replay_mode):
            if not step.should_apply(force_apply):  # its own first draw, so that nothing is read for a skipped step
                step.params = {}
                return data
            force_apply = True
        return call.function(step, *args, force_apply=force_apply, **loaded(data, Cause(name)))

    def with_slices(values: dict[str, Any], waiting: bool) -> dict[str, Any]:
        return {key: v._with_slices(waiting) if isinstance(v, LazyArray) else v for key, v in values.items()}

    # Several images or masks under one key are stacked, which the lazy steps do not expect.
    data |= loaded({key: value for key, value in data.items() if key in _STACKED}, Cause(name))
    return with_slices(call.function(step, *args, force_apply=force_apply, **with_slices(data, True)), False)


def albumentations_apply(call: Call, step: Any, params: Any, **data: Any) -> Any:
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
