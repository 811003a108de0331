"""The lazy array of ``image_type="lazy"``. As in h5py and Zarr, a slice of it is a real array, and a copy."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilestream._schema.box import Box
from tilestream._transforms.lazy.canvas import Canvas
from tilestream._transforms.lazy.graph import cropped
from tilestream._transforms.lazy.image import Call, Lazy, arithmetic
from tilestream._transforms.lazy.keys import split
from tilestream._transforms.lazy.operands import Effect, Operand, Result
from tilestream._transforms.lazy.specs import ArraySpec

_EFFECTS = {
    **dict.fromkeys(("flip", "fliplr", "flipud", "rot90"), Effect.MOVES),
    **dict.fromkeys(("astype", "copy", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims"), Effect.COPIES),
    **dict.fromkeys(("stack", "dstack", "concatenate", "atleast_3d", "repeat"), Effect.COPIES),
    **dict.fromkeys(("mean", "sum"), Effect.SCALES),
    **dict.fromkeys(("clip", "round", "where", "nan_to_num", "max", "min", "argmax", "any", "all"), Effect.CHANGES),
}


class LazyArray(Lazy, np.lib.mixins.NDArrayOperatorsMixin):
    """It passes `isinstance` as an ndarray, which libraries check before they slice. Compiled code is not deceived."""

    __class__ = np.ndarray  # type: ignore[assignment]

    def __init__(self, result: Result, slices_wait: bool = False) -> None:
        self._canvas, self._array = Canvas(result.node, result.spec), None
        self._slices_wait = slices_wait
        """Whether its slices are lazy too, as inside albumentations."""
        self._next_row: int | None = None

    def _place(self) -> tuple[Canvas, Box] | None:
        return (self._canvas, self._canvas.node.box) if self._array is None else None

    def _operand(self) -> Operand | None:
        return Operand(self._canvas.node, self._canvas.spec) if self._array is None else None

    def _settled(self) -> Any:
        if self._array is None:
            self._array = self._canvas.spec.wrap(self._canvas.pixels(self._canvas.node.box))
        return self._array

    def _with_slices(self, waiting: bool) -> "LazyArray":
        twin = LazyArray(Result(self._canvas.node, self._canvas.spec, None), waiting)
        twin._array = self._array
        return twin

    def _derived(self, result: Result) -> "LazyArray":
        return LazyArray(result, self._slices_wait)

    def _applied(self, call: Call, name: str, effect: Effect | None) -> Any:
        copies = call.kwargs.get("out") is None and not (name == "nan_to_num" and call.kwargs.get("copy") is False)
        result = call.deferred(effect) if effect and copies else None
        return self._derived(result) if result and type(result.spec) is ArraySpec else call.real(name)

    @property
    def shape(self) -> tuple[int, ...]:
        spec: Any = self._canvas.spec
        return spec.shape(self._canvas.node.size)

    @property
    def dtype(self) -> np.dtype:
        return self._canvas.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<lazy array: {self.shape} {self.dtype}>"

    def __getitem__(self, key: Any) -> Any:
        spec: Any = self._canvas.spec
        if type(key) is int and spec.axes[0] == 0:
            if key == self._next_row:  # as torch.as_tensor does, which would read each tile again for every row
                self._real("iteration")
            self._next_row = key + 1
        if self._array is not None or not (index := split(key, self.shape, spec.axes)):
            return np.array(Call(operator.getitem, (self, key), {}).real("indexing"))[()]
        window = self._derived(Result(cropped(self._canvas.node, index.box), spec, None))
        if self._slices_wait and index.only_crops:
            return window
        call = Call(operator.getitem, (window, index.rest), {})
        # A flip or a choice of channels waits for the crop. `image[:]` asks for the array.
        waits = self._slices_wait or (index.box == self._canvas.node.box and not index.only_crops)
        if waits and index.keeps_pixels and (result := call.deferred(Effect.MOVES)):
            return self._derived(result)
        found = call.real("indexing")
        return np.ascontiguousarray(found) if np.ndim(found) else found

    def __setitem__(self, key: Any, value: Any) -> None:
        fills = isinstance(key, LazyArray) and np.isscalar(value)  # as in mask[mask == 255] = 0
        if not (fills and self._changed(Call(_assigned, (self, key, value), {}), Effect.CHANGES)):
            Call(operator.setitem, (self, key, value), {}).real("assignment")

    def _changed(self, call: Call, effect: Effect) -> bool:
        if result := call.deferred(effect):
            self._canvas = Canvas(result.node, result.spec)
        return bool(result)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *args: Any, **kwargs: Any) -> Any:
        call, name = Call(getattr(ufunc, method), args, kwargs), ufunc.__name__
        if method != "__call__" or ufunc.signature or "where" in kwargs:
            return call.real(name)
        if "out" not in kwargs:
            return self._applied(call, name, arithmetic(name, call))
        if len(kwargs) > 1 or kwargs["out"][0] is not self or args[0] is not self:
            return call.real(name)
        in_place = Call(lambda first, *others: ufunc(first, *others, out=first), args, {})
        if not self._changed(in_place, arithmetic(name, in_place)):
            in_place.real(name)
        return self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, call = function.__name__, Call(function, args, kwargs)
        if name in ("shape", "ndim", "size") and len(args) == 1 and not kwargs:
            return getattr(self, name)
        if not call.images:  # they are in a container of another kind
            return function._implementation(*args, **kwargs)
        return self._applied(call, name, _EFFECTS.get(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'ndarray' object has no attribute {name!r}", name=name, obj=self)
        if name not in _EFFECTS:
            return getattr(self._real(name), name)
        method, effect = getattr(np.ndarray, name), _EFFECTS[name]
        return lambda *args, **kwargs: self._applied(Call(method, (self, *args), kwargs), name, effect)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._real("its conversion to an array"), dtype, copy=copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._real("its conversion to an array").__array_interface__

    def __iter__(self) -> Iterator[Any]:
        return iter(self._real("iteration"))

    def __contains__(self, value: Any) -> bool:
        return value in self._real("in")

    def __bool__(self) -> bool:
        return bool(self._real("bool"))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real("pickling").__reduce_ex__(protocol)


def _assigned(array: np.ndarray, key: np.ndarray, value: Any) -> np.ndarray:
    array[key] = value
    return array
