"""The lazy tensor. `tensor_rules.py` says which operations leave it unread.

This is the only module that leans on torch's private `_make_wrapper_subclass` and dispatch switches. Such a tensor has
no storage, so an operation that slipped past both hooks would fail and could not see wrong pixels.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torchvision import tv_tensors

from tilestream._schema.box import Box
from tilestream._transforms.lazy import tensor_rules
from tilestream._transforms.lazy.canvas import Canvas
from tilestream._transforms.lazy.image import Call, Lazy, StandIn
from tilestream._transforms.lazy.operands import Operand, Result
from tilestream._transforms.lazy.tensor_view import TensorView


class _TensorStandIn(StandIn, type(torch.Tensor)):  # type: ignore[misc]
    pass


class LazyTensor(Lazy, torch.Tensor, metaclass=_TensorStandIn):  # type: ignore[metaclass]
    """It stands for no class itself: torchvision looks along a mask's bases, and would find a picture's kernels."""

    real_type: type[torch.Tensor]
    _view: TensorView | None = None
    """None after a change of shape in place, and in a real result that torchvision gave the class of a lazy input."""
    _own: torch.Tensor | None = None

    def __new__(cls, view: TensorView) -> "LazyTensor":
        make: Any = torch.Tensor._make_wrapper_subclass
        tensor = make(cls, view.spec.shape(view.size), dtype=view.spec.torch_dtype, device="cpu")
        tensor._view = view
        return tensor

    def __init__(self, view: TensorView) -> None:
        pass

    def _place(self) -> tuple[Canvas, Box] | None:
        return (self._view.canvas, self._view.box) if self._view else None

    def _operand(self) -> Operand | None:
        return self._view.operand() if self._view else None

    def _settled(self) -> torch.Tensor:
        if view := self._view:
            tensor = view.seen(view.canvas.spec.wrap(view.canvas.pixels(view.box)))
            return tensor if self.real_type is torch.Tensor else tensor.as_subclass(self.real_type)
        if self._own is None:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
                self._own = torch.Tensor.as_subclass(self, self.real_type)
        return self._own

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._view.spec.shape(self._view.size)) if self._view else self._settled().shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._view.spec.rest) + 2 if self._view else self._settled().ndim

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._view.spec.torch_dtype if self._view else self._settled().dtype

    @staticmethod
    def _showing(view: TensorView, real_type: type) -> "LazyTensor":
        return LAZY_TYPES[real_type](view)

    def as_subclass(self, cls: Any) -> Any:
        if self._view and cls in LAZY_TYPES:
            return LAZY_TYPES[cls](self._view)
        return self._real("as_subclass").as_subclass(getattr(cls, "real_type", cls))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._real("repr"))

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone() if self._view else self._settled().__deepcopy__(memo)

    def __iter__(self) -> Any:
        return iter(self.unbind(0))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name
        first = args[0] if args and isinstance(args[0], LazyTensor) else None
        if name == "__hash__" or (first is not None and first._view and attribute in _DESCRIBING and name != "__set__"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        call = Call(func, args, kwargs)
        if name != "__set__" and (result := tensor_rules.apply(attribute, call)) is not NotImplemented:
            return new_tensor(result) if isinstance(result, Result) else result
        if first is not None and (name == "__set__" or tensor_rules.in_place(name)):
            return first._changed_by(call, attribute)
        return call.real(attribute)

    def _changed_by(self, call: Call, operation: str) -> Any:
        """If the call changes more than pixels, this tensor is from then on the real one that it changed."""
        real = self._real(operation)
        before = _identity(real)
        result = Call(call.function, (real, *call.args[1:]), call.kwargs).real(operation)
        if _identity(real) != before or operation == "grad":
            self._view, self._own = None, real
        return self if result is real else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def plain(tensor: LazyTensor) -> torch.Tensor:
            return tensor._real(str(func)).as_subclass(torch.Tensor)

        args, kwargs = tree_map_only(LazyTensor, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


class LazyPlain(LazyTensor, metaclass=_TensorStandIn):
    real_type = torch.Tensor


class LazyImage(LazyTensor, tv_tensors.Image):
    real_type = tv_tensors.Image


class LazyMask(LazyTensor, tv_tensors.Mask):
    real_type = tv_tensors.Mask


LAZY_TYPES: dict[Any, type[LazyTensor]] = {cls.real_type: cls for cls in (LazyPlain, LazyImage, LazyMask)}


def new_tensor(result: Result) -> LazyTensor:
    view = TensorView(Canvas(result.node, result.spec, shared=True), result.node.box, result.spec)  # type: ignore[arg-type]
    return LAZY_TYPES[type(result.probe)](view)


_DESCRIBING = frozenset((
    "size", "dim", "ndimension", "numel", "nelement", "__len__", "element_size", "itemsize", "nbytes", "is_complex",
    "is_floating_point", "is_signed", "device", "is_cpu", "is_cuda", "is_mps", "is_meta", "layout", "is_sparse",
    "is_nested", "is_quantized", "requires_grad", "grad_fn", "is_leaf",
))  # fmt: skip
