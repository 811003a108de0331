"""A tensor that knows its shape, stays unread when it is sliced or flipped, and reads its window on any other use.

This is the only module that leans on torch's private `_make_wrapper_subclass` and dispatch switches. Such a tensor has
no storage, so an operation that slipped past both hooks would fail and could not see wrong pixels.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision import tv_tensors

Window = tuple[int, int, int, int]
"""y0, x0, y1, x1."""

Read = Callable[[Sequence[tuple[Any, Window]]], list[torch.Tensor]]
"""Reads windows of images, each named by a token, as (channels, height, width) tensors."""


@dataclass(eq=False)
class Canvas:
    """What a real tensor's storage would be: a window of an image, perhaps flipped, and the patches read so far.

    Patches never overlap, and windows inside one are views of it, so changes in place are seen as on a real tensor.
    A window that overlaps patches replaces them with one that covers all.
    """

    read: Read
    token: Any
    dtype: torch.dtype
    extent: Window
    flips: tuple[bool, bool] = (False, False)
    patches: dict[Window, torch.Tensor] = field(default_factory=dict)

    def in_image(self, window: Window) -> Window:
        y0, x0, y1, x1 = window
        top, left, bottom, right = self.extent
        y0, y1 = (bottom - y1, bottom - y0) if self.flips[0] else (top + y0, top + y1)
        x0, x1 = (right - x1, right - x0) if self.flips[1] else (left + x0, left + x1)
        return y0, x0, y1, x1

    def keep(self, window: Window, pixels: torch.Tensor) -> None:
        flipped = [dim for dim in (-2, -1) if self.flips[dim]]
        self.patches[window] = pixels.flip(flipped) if flipped else pixels

    def pixels(self, window: Window) -> torch.Tensor:
        grown = window
        while touching := [p for p in self.patches if _overlap(p, grown) and _hull(p, grown) != grown]:
            grown = _hull(grown, touching[0])
        if grown not in self.patches:
            inside = {patch: self.patches.pop(patch) for patch in list(self.patches) if _overlap(patch, grown)}
            self.keep(grown, self.read([(self.token, self.in_image(grown))])[0])
            for patch, pixels in inside.items():
                _cut(self.patches[grown], grown, patch).copy_(pixels)
        return _cut(self.patches[grown], grown, window)


def _overlap(a: Window, b: Window) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def _hull(a: Window, b: Window) -> Window:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def _cut(pixels: torch.Tensor, patch: Window, window: Window) -> torch.Tensor:
    return pixels[:, window[0] - patch[0] : window[2] - patch[0], window[1] - patch[1] : window[3] - patch[1]]


@dataclass(frozen=True)
class Unread:
    canvas: Canvas
    window: Window
    lead: tuple[int, ...]
    """The dimensions before height and width: the channels, and any of size one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lead, self.window[2] - self.window[0], self.window[3] - self.window[1])


class _StandIn(type(torch.Tensor)):  # type: ignore[misc]
    """Makes a lazy class equal to the class that it stands for.

    torchvision looks options up by exact type, as in ``fill={tv_tensors.Mask: 255}``.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is getattr(cls, "real_type", cls)

    def __hash__(cls) -> int:
        return type.__hash__(getattr(cls, "real_type", cls))


class LazyTensor(torch.Tensor, metaclass=_StandIn):
    """It stands for no class itself: torchvision looks along a mask's bases, and would find a picture's kernels."""

    real_type: type[torch.Tensor]
    unread: Unread | None = None
    """None in an ordinary result that torchvision gave the class of a lazy input."""

    def __new__(cls, unread: Unread) -> "LazyTensor":
        make: Any = torch.Tensor._make_wrapper_subclass
        tensor = make(cls, unread.shape, dtype=unread.canvas.dtype, device="cpu")
        tensor.unread = unread
        return tensor

    def __init__(self, unread: Unread) -> None:
        pass

    def load(self) -> torch.Tensor:
        if self.unread is None:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
                return torch.Tensor.as_subclass(self, self.real_type)
        pixels = self.unread.canvas.pixels(self.unread.window).view(self.unread.shape)
        return pixels if self.real_type is torch.Tensor else pixels.as_subclass(self.real_type)

    def as_subclass(self, cls: Any) -> Any:
        if self.unread is not None and cls in _LAZY_TYPES:
            return _LAZY_TYPES[cls](self.unread)
        return self.load().as_subclass(getattr(cls, "real_type", cls))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.load())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _DESCRIBING or (name == "__get__" and func.__self__.__name__ in _DESCRIBING):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _STAYING_LAZY and args and isinstance(args[0], LazyTensor) and args[0].unread is not None:
            try:
                unread = _STAYING_LAZY[name](args[0].unread, *args[1:], **kwargs)
            except (TypeError, ValueError, IndexError):
                unread = None  # the real operation gives the result, or torch's own error
            if unread is not None:
                return (type(args[0]) if name in _KEEPING_TYPE else LazyPlain)(unread)
        result = func(*loaded(args), **loaded(kwargs))
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        return args[0] if in_place and args and isinstance(args[0], LazyTensor) else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, lambda t: t.load().as_subclass(torch.Tensor), (args, kwargs or {}))
        return func(*args, **kwargs)


class LazyPlain(LazyTensor, metaclass=_StandIn):
    real_type = torch.Tensor


class LazyImage(LazyTensor, tv_tensors.Image):
    real_type = tv_tensors.Image


class LazyMask(LazyTensor, tv_tensors.Mask):
    real_type = tv_tensors.Mask


_LAZY_TYPES: dict[Any, type[LazyTensor]] = {cls.real_type: cls for cls in (LazyPlain, LazyImage, LazyMask)}


def loaded(tree: Any) -> Any:
    """A nest of containers, with its lazy tensors read."""
    return tree_map_only(LazyTensor, LazyTensor.load, tree)


def load_together(tree: Any) -> None:
    """Read a nest's lazy tensors in one call, so that their requests are in flight at once."""
    wanted: dict[Canvas, list[Window]] = {}
    for leaf in tree_leaves(tree):
        if isinstance(leaf, LazyTensor) and leaf.unread and not leaf.unread.canvas.patches:
            windows = wanted.setdefault(leaf.unread.canvas, [])
            if not any(_overlap(window, leaf.unread.window) for window in windows):
                windows.append(leaf.unread.window)
    pairs = [(canvas, window) for canvas, windows in wanted.items() for window in windows]
    if pairs:
        results = pairs[0][0].read([(canvas.token, canvas.in_image(window)) for canvas, window in pairs])
        for (canvas, window), pixels in zip(pairs, results, strict=True):
            canvas.keep(window, pixels)


def _getitem(unread: Unread, key: Any) -> Unread | None:
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(item is Ellipsis or isinstance(item, slice) for item in items):
        return None
    shape = unread.shape
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    given = items[:at] + items[at + 1 :]
    items = [*given[:at], *[slice(None)] * (len(shape) - len(given)), *given[at:]]
    *lead, rows, columns = (range(size)[item] for size, item in zip(shape, items, strict=True))
    if lead != list(map(range, unread.lead)) or not (rows and columns) or rows.step != 1 or columns.step != 1:
        return None
    top, left = unread.window[:2]
    return replace(unread, window=(top + rows.start, left + columns.start, top + rows.stop, left + columns.stop))


def _narrow(unread: Unread, dim: int, start: int, length: int) -> Unread | None:
    if not 0 <= start <= start + length <= unread.shape[dim]:
        return None
    return _getitem(unread, (*[slice(None)] * (dim % len(unread.shape)), slice(start, start + length)))


def _flip(unread: Unread, *positional: Any, dims: Any = None) -> Unread | None:
    """A copy, as in torch. With no dimensions, that is `clone`."""
    dims = positional if dims is None else dims
    dims = dims[0] if len(dims) == 1 and isinstance(dims[0], list | tuple) else dims
    axes = [range(-len(unread.shape), 0)[operator.index(dim)] for dim in dims]
    old = unread.canvas
    if old.patches or len(set(axes)) < len(axes) or min(axes, default=-1) < -2:
        return None
    flips = (old.flips[0] != (-2 in axes), old.flips[1] != (-1 in axes))
    canvas = Canvas(old.read, old.token, old.dtype, old.in_image(unread.window), flips)
    return Unread(canvas, (0, 0, unread.shape[-2], unread.shape[-1]), unread.lead)


def _unsqueeze(unread: Unread, dim: int) -> Unread | None:
    return replace(unread, lead=(1, *unread.lead)) if dim == 0 else None


def _squeeze(unread: Unread, dim: int) -> Unread | None:
    return replace(unread, lead=unread.lead[1:]) if dim == 0 and unread.lead[:1] == (1,) else None


_DESCRIBING = (
    "shape", "size", "ndim", "dim", "numel", "__len__", "__hash__", "dtype", "element_size", "is_floating_point",
    "is_complex", "device", "is_cpu", "is_cuda", "layout", "is_sparse", "is_nested", "requires_grad",
)  # fmt: skip
_STAYING_LAZY: dict[str, Callable[..., Unread | None]] = {
    "__getitem__": _getitem,
    "narrow": _narrow,
    "flip": _flip,
    "clone": _flip,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "detach": lambda unread: unread,
    "requires_grad_": lambda unread, requires_grad=True: None if requires_grad else unread,
}
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "and", "or", "xor")}
_KEEPING_TYPE = ("clone", "detach", "requires_grad_")  # other results of a TVTensor are plain tensors
