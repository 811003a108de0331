"""Which of torch's operations leave a lazy tensor unread.

A rule gives the operation's result, a `Result` to make a new lazy tensor of, or NotImplemented if it does not apply.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from tilestream._read.filters import UNFILTERED
from tilestream._transforms.lazy import operands
from tilestream._transforms.lazy.image import Call, Lazy, arithmetic
from tilestream._transforms.lazy.keys import split
from tilestream._transforms.lazy.operands import Effect, Operand, Result
from tilestream._transforms.lazy.resize import Resizing
from tilestream._transforms.lazy.tensor_view import TENSOR_TYPES, Step, TensorView

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ELEMENTWISE = {
    *_OPERATORS, *(f"r{name}" for name in _OPERATORS), "subtract", "multiply", "divide", "true_divide", "floor_divide",
    "remainder", "neg", "invert", "abs", "clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum", "round",
    "floor", "ceil", "sqrt", "square", "exp", "log", "log1p", "log10", "log2", "sigmoid", "tanh", "reciprocal",
    "nan_to_num", "isnan", "eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "logical_and", "logical_or",
    "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift",
    "bitwise_right_shift",
    # Over channels. Over rows or columns, the probe's result is no image.
    "mean", "sum", "amax", "amin", "argmax", "any", "all",
}  # fmt: skip
_IN_PLACE_OPERATORS = {f"__i{name}__": name for name in _OPERATORS}
_COPYING = {
    "clone", "to", "type", "type_as", "cpu", "float", "double", "half", "long", "int", "short", "byte", "bool", "stack",
    "cat", "concat", "concatenate", "repeat", "repeat_interleave",
}  # fmt: skip
_MOVING = {"flip", "fliplr", "flipud", "rot90"}
_VIEWING = {
    "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT", "unsqueeze", "select",
    "detach", "data",
}  # fmt: skip
_PADDING = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
_UNFILTERED = {"nearest": "nearest-floor", "nearest-exact": "nearest", "bilinear": UNFILTERED, "area": "bicubic"}


def in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def apply(name: str, call: Call) -> Any:
    if not all(isinstance(image, torch.Tensor) for image in call.images) or call.kwargs.get("out") is not None:
        return NotImplemented
    first = call.args[0] if call.args else None
    alone = len(call.images) == 1 and first is call.images[0] and call.args[0]._view
    if alone and name in _OWN_RULES:
        return _OWN_RULES[name](call, *call.args, **call.kwargs)
    if alone and name in _VIEWING:
        return _viewed(call.args[0], call.of_images())
    if name == "__setitem__":  # as in mask[mask == 255] = 0
        fills = isinstance(call.args[1], Lazy) and isinstance(call.args[2], int | float)
        return None if fills and _change(call, Effect.CHANGES) is not NotImplemented else NotImplemented
    if name == "__getitem__":  # as in table[mask]
        return NotImplemented if isinstance(first, Lazy) else _computed(call, Effect.CHANGES)
    if (plain := _IN_PLACE_OPERATORS.get(name, name.strip("_"))) in _ELEMENTWISE:
        return (_change if in_place(name) else _computed)(call, arithmetic(plain, call))
    if name in _COPYING or name in _MOVING:
        return _computed(call, Effect.COPIES if name in _COPYING else Effect.MOVES)
    return NotImplemented


def _typed(function: Callable[..., Any], images: list[Any]) -> Callable[..., Any]:
    """torchvision's classes decide which class a result has."""
    types = [image.real_type for image in images]
    if all(kind is torch.Tensor for kind in types):
        return function
    return lambda *tensors: function(*map(torch.Tensor.as_subclass, tensors, types))


def _tensor(result: Result | None) -> Any:
    return result if result and type(result.probe) in TENSOR_TYPES else NotImplemented


def _computed(call: Call, effect: Effect) -> Any:
    inputs = call.operands()
    if not inputs or not (function := call.of_images()):
        return NotImplemented
    if effect is Effect.COPIES and len(inputs) == 1:  # such as `float` of floats, which gives the tensor itself
        probe = inputs[0].spec.wrap(inputs[0].spec.probe())
        if (found := operands.tried(function, probe)) and found[0] is probe:
            return call.images[0]
    return _tensor(operands.per_pixel(_typed(function, call.images), inputs, effect))


def _change(call: Call, effect: Effect) -> Any:
    """In place. That can wait if it is to all pixels of a canvas, of which every view then sees the new node."""
    tensor, inputs = call.args[0], call.operands()
    if not isinstance(tensor, Lazy) or not inputs or not (view := call.args[0]._view):
        return NotImplemented
    canvas, function = view.canvas, call.of_images()
    aliased = any(place[0] is canvas for image in call.images[1:] if (place := image._place()))
    if not function or aliased or view.swapped or canvas.patches or view.box != canvas.node.box:
        return NotImplemented

    def changed(whole: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        function(view.seen(whole), *others)
        return whole

    if not (result := operands.per_pixel(changed, [Operand(canvas.node, canvas.spec), *inputs[1:]], effect)):
        return NotImplemented
    canvas.node = result.node
    return tensor


def _viewed(tensor: Any, step: Step | None, view: TensorView | None = None) -> Any:
    view = view or tensor._view
    found = step and operands.tried(_typed(step, [tensor]), view.spec.wrap(view.spec.probe()))
    if not step or not found or type(found[0]) not in TENSOR_TYPES or min(view.size) == 1:
        return NotImplemented
    probe, spec, swaps = found
    view = replace(view, spec=spec, steps=(*view.steps, step), swapped=view.swapped != swaps)
    return tensor._showing(view, type(probe))


def _getitem(call: Call, tensor: Any, key: Any) -> Any:
    view = tensor._view
    if not (index := split(key, tensor.shape, view.spec.axes)):
        return NotImplemented
    view = view.cropped(index.box)
    if index.only_crops and tensor.real_type is torch.Tensor:
        return type(tensor)(view)
    inner, result = Call(operator.getitem, (type(tensor)(view), index.rest), {}), NotImplemented
    if index.keeps_pixels:
        result = _viewed(tensor, inner.of_images(), view) if index.gives_view else _computed(inner, Effect.COPIES)
    return inner.real("indexing") if result is NotImplemented else result


def _setitem(call: Call, tensor: Any, key: Any, value: Any) -> Any:
    if not (index := split(key, tensor.shape, tensor._view.spec.axes)):
        return NotImplemented
    type(tensor)(tensor._view.cropped(index.box))._real("assignment")[index.rest] = value
    return None


def _on_meta(call: Call) -> Any:
    """The call's result, or its error, for a tensor with no pixels."""
    return call.function(call.args[0]._view.meta_tensor(), *call.args[1:], **call.kwargs)


def _narrow(call: Call, tensor: Any, dim: int, start: int, length: int) -> Any:
    _on_meta(call)
    start = start + tensor.shape[dim] if start < 0 else start
    return tensor[(*[slice(None)] * (dim % tensor.ndim), slice(start, start + length))]


def _unbind(call: Call, tensor: Any, dim: int = 0) -> Any:
    if dim not in range(-tensor.ndim, tensor.ndim) or dim % tensor.ndim in tensor._view.spec.axes:
        return NotImplemented
    return tuple(tensor.select(dim, place) for place in range(tensor.shape[dim]))


def _split(call: Call, tensor: Any, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    dim = args[1] if len(args) > 1 else dim
    lengths = [piece.shape[dim] for piece in _on_meta(call)]
    return tuple(tensor.narrow(dim, *span) for span in zip(accumulate(lengths, initial=0), lengths, strict=False))


def _expand(call: Call, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Height and width are given as -1, so that it suits any box of the image."""
    sides = list(_on_meta(call).shape)
    for axis in tensor._view.spec.axes:
        sides[axis - tensor.ndim] = -1
    return _viewed(tensor, lambda real: real.expand(sides))


def _reshape(call: Call, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """It can wait if only axes of length one come or go."""
    old = tensor._view.meta_tensor()
    new = call.function(old, *args, **kwargs)

    def layout(meta: torch.Tensor) -> tuple[Any, ...]:
        sides = [pair for pair in zip(meta.shape, meta.stride(), strict=True) if pair[0] != 1]
        return meta.dtype, meta.storage_offset(), sides

    if new is not old and not new._is_view():  # a patch is contiguous where the real crop is not
        return call.real(call.function.__name__).clone()
    if layout(old) != layout(new):
        return NotImplemented
    drop = tuple(0 if side == 1 else slice(None) for side in old.shape)
    add = tuple(None if side == 1 else slice(None) for side in new.shape)
    return _viewed(tensor, lambda real: real[drop][add])


def _contiguous(call: Call, tensor: Any, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    if tensor._view.meta_tensor().is_contiguous(memory_format=memory_format):
        return tensor
    return _computed(Call(lambda real: real.clone(memory_format=memory_format).data, (tensor,), {}), Effect.COPIES)


def _interpolate(call: Call, tensor: Any, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    operand, mode = tensor._operand(), options["mode"]
    if not operand or tensor.ndim != 4 or operand.spec.axes != (2, 3) or (size is None) == (scale_factor is None):
        return NotImplemented
    try:
        given = torch.as_tensor(scale_factor if size is None else size, dtype=torch.float64).expand(2).tolist()
    except (TypeError, ValueError, RuntimeError):
        return NotImplemented
    antialias, recomputes = options.get("antialias"), options.pop("recompute_scale_factor", None)
    method = None if options.get("align_corners") else mode if antialias else _UNFILTERED.get(mode)
    resizing = Resizing((int(given[0]), int(given[1])), method, bool(antialias) or mode.startswith("nearest"))
    resize = partial(call.function, **options)
    if size is None:
        height, width = (int(side * factor) for side, factor in zip(operand.node.size, given, strict=True))
        resizing = resizing._replace(size=(height, width))
        if not recomputes and mode != "area":  # the factors then place the pixels, and the size only says how many
            box = (0, 0, height / given[0], width / given[1])
            resizing = resizing._replace(separable=False, box=box)
            return _tensor(operands.resized(resize, operand, resizing, lambda real, _: resize(real, None, given)))
    return _tensor(operands.resized(resize, operand, resizing))


def _pad(call: Call, tensor: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    operand = tensor._operand()
    if not operand or mode not in _PADDING or len(pad) != 4 or operand.spec.axes != (tensor.ndim - 2, tensor.ndim - 1):
        return NotImplemented
    (left, right, top, bottom), function = map(operator.index, pad), call.function
    sides, method = (top, bottom, left, right), _PADDING[mode]
    return _tensor(operands.padded(lambda real, n: function(real, [n] * 4, mode, value), operand, sides, method))


_OWN_RULES: dict[str, Callable[..., Any]] = {
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "narrow": _narrow,
    "unbind": _unbind,
    "split": _split,
    "chunk": _split,
    "expand": _expand,
    "contiguous": _contiguous,
    "interpolate": _interpolate,
    "pad": _pad,
    "requires_grad_": lambda call, tensor, requires_grad=True: NotImplemented if requires_grad else tensor,
    **dict.fromkeys(("reshape", "view", "flatten", "squeeze", "as_strided"), _reshape),
    **dict.fromkeys(("stride", "is_contiguous"), lambda call, *args, **kwargs: _on_meta(call)),
}
