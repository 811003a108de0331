"""Which pixels a lazy tensor stands for: a box of a canvas, seen through view operations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision import tv_tensors

from tilestream._schema.box import Box
from tilestream._transforms.lazy.canvas import Canvas
from tilestream._transforms.lazy.graph import Map, Size, Turn, cropped, shifted, transposed
from tilestream._transforms.lazy.operands import Operand
from tilestream._transforms.lazy.specs import TensorSpec

TENSOR_TYPES = (torch.Tensor, tv_tensors.Image, tv_tensors.Mask)
"""Those that a lazy tensor can stand for."""
Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class TensorView:
    canvas: Canvas
    box: Box
    spec: TensorSpec
    steps: tuple[Step, ...] = ()
    """Operations that share memory with their input and take every pixel, such as `permute`."""
    swapped: bool = False
    """Whether those make the canvas's rows its columns."""

    @property
    def size(self) -> Size:
        return self.box.size[::-1] if self.swapped else self.box.size

    def cropped(self, box: Box) -> "TensorView":
        return replace(self, box=shifted(transposed(box) if self.swapped else box, self.box.y0, self.box.x0))

    def seen(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its steps, applied to a tensor in the canvas's spec."""
        for step in self.steps:
            tensor = step(tensor)
        return tensor

    def meta_tensor(self) -> torch.Tensor:
        """A tensor with the real one's shape and strides, and no memory."""
        spec: Any = self.canvas.spec
        key = [slice(None)] * (spec.axes[1] + 1)
        key[spec.axes[0]], key[spec.axes[1]] = slice(*self.box[::2]), slice(*self.box[1::2])
        return self.seen(spec.meta_tensor(self.canvas.node.size)[tuple(key)])

    def operand(self) -> Operand | None:
        if not self.canvas.unread(self.box):
            return None
        node, inner = cropped(self.canvas.node, self.box), self.canvas.spec
        if self.steps:
            node = Map(lambda pixels: self.spec.unwrap(self.seen(inner.wrap(pixels))), [node], Turn(swaps=self.swapped))
        return Operand(node, self.spec)
