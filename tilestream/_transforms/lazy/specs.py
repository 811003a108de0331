"""An image's spec is all but its size and pixels: its class, dtype and axes. It converts to (height, width, ...)."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image

from tilestream._transforms.lazy.graph import Size

PROBE = (43, 47)
"""The size of the stand-in on which an operation is tried. Sides of this length in its result are the image's."""


class ImageSpec(ABC):
    dtype: np.dtype
    rest: tuple[int, ...]
    """The axes other than height and width."""

    @abstractmethod
    def wrap(self, pixels: np.ndarray) -> Any: ...

    @abstractmethod
    def unwrap(self, image: Any, size: Size | None = None) -> np.ndarray: ...

    def arranged(self, pixels: np.ndarray) -> np.ndarray:
        """The pixels, laid out in memory as the real operations would have left them."""
        return pixels

    def probe(self, value: int = 1) -> np.ndarray:
        return np.full((*PROBE, *self.rest), value, self.dtype)


class ArraySpec(ImageSpec):
    """`axes` are those of height and width, and `order` has all axes from the outermost in memory to the innermost."""

    def __init__(self, rest: tuple[int, ...], axes: tuple[int, int], dtype: np.dtype, order: tuple[int, ...]) -> None:
        self.rest, self.axes, self.dtype = rest, axes, dtype
        self._inward = [*axes, *(axis for axis in range(len(order)) if axis not in axes)]
        self._outward = np.argsort(self._inward).tolist()
        self._to_memory = [self._outward[axis] for axis in order]
        self._from_memory = np.argsort(self._to_memory).tolist()

    def shape(self, size: Size) -> tuple[int, ...]:
        sides = (*size, *self.rest)
        return tuple(sides[axis] for axis in self._outward)

    def wrap(self, pixels: np.ndarray) -> Any:
        return pixels.transpose(self._outward)

    def unwrap(self, image: Any, size: Size | None = None) -> np.ndarray:
        """`size` restores a side of one pixel that was squeezed away."""
        return (image if size is None else image.reshape(self.shape(size))).transpose(self._inward)

    def probe(self, value: int = 1) -> np.ndarray:
        sides = (*PROBE, *self.rest)
        return np.full([sides[axis] for axis in self._to_memory], value, self.dtype).transpose(self._from_memory)

    def arranged(self, pixels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(pixels.transpose(self._to_memory)).transpose(self._from_memory)


class TensorSpec(ArraySpec):
    @cached_property
    def torch_dtype(self) -> torch.dtype:
        return torch.from_numpy(np.empty(0, self.dtype)).dtype

    def wrap(self, pixels: np.ndarray) -> Any:
        return torch.from_numpy((pixels.copy() if min(pixels.strides) < 0 else pixels).transpose(self._outward))

    def unwrap(self, image: Any, size: Size | None = None) -> np.ndarray:
        return super().unwrap(image.numpy(), size)

    def meta_tensor(self, size: Size) -> torch.Tensor:
        """A tensor with the real one's shape and strides, and no memory."""
        sides = (*size, *self.rest)
        inner = [sides[axis] for axis in self._to_memory]
        strides = [math.prod(inner[self._from_memory[axis] + 1 :]) for axis in self._outward]
        return torch.empty_strided(self.shape(size), strides, dtype=self.torch_dtype, device="meta")


class PictureSpec(ImageSpec):
    """PIL images with the mode, palette and `info` of `like`."""

    def __init__(self, like: Image.Image) -> None:
        self.mode, self.info = like.mode, dict(like.info)
        self._palette = like.palette and (like.getpalette(None), like.palette.mode)
        self.dtype, self.rest = _layout(like.mode)

    def wrap(self, pixels: np.ndarray) -> Image.Image:
        data: Any = np.ascontiguousarray(pixels)
        image = Image.fromarray(data) if self.mode == "1" else Image.frombytes(self.mode, data.shape[1::-1], data.data)
        if self._palette:
            image.putpalette(*self._palette)  # type: ignore[arg-type]
        image.info = dict(self.info)
        return image

    def unwrap(self, image: Any, size: Size | None = None) -> np.ndarray:
        return np.array(image) if self.mode != "1" else np.asarray(image).view(np.uint8) > 0  # its True is 255


@lru_cache
def _layout(mode: str) -> tuple[np.dtype, tuple[int, ...]]:
    pixels = np.asarray(Image.new(mode, (1, 1)))
    return pixels.dtype, pixels.shape[2:]


def spec_of(result: Any) -> tuple[ImageSpec, bool] | None:
    """The spec of what an operation made of a probe, and if height and width are swapped. None if it is no image."""
    if isinstance(result, Image.Image):
        return (PictureSpec(result), result.size == PROBE) if sorted(result.size) == sorted(PROBE) else None
    kind: type[ArraySpec] = ArraySpec
    if isinstance(result, torch.Tensor):
        with suppress(TypeError, RuntimeError), torch._C.DisableTorchFunctionSubclass():  # what NumPy cannot hold
            kind, result = TensorSpec, result.numpy()
    if type(result) is not np.ndarray or result.dtype.kind not in "biufc" or not result.size:
        return None
    return _array_spec(kind, result.shape, result.strides, result.dtype)


@lru_cache(1024)
def _array_spec(
    kind: type[ArraySpec], shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> tuple[ImageSpec, bool] | None:
    if any(shape.count(side) != 1 for side in PROBE):
        return None
    rows, columns = map(shape.index, PROBE)
    order = tuple(sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]) or -math.inf))
    rest = tuple(side for side in shape if side not in PROBE)
    return kind(rest, (min(rows, columns), max(rows, columns)), dtype, order), rows > columns
