"""A user's `transform`: how it is called, and in what form it gets its images."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from tilestream._common import one_of
from tilestream._loader.batch import as_tensor
from tilestream._loader.transforms import adapters
from tilestream._sampling.crops import Chain

IMAGE_TYPES = ("tensor", "pil", "numpy")


@dataclass
class _Steps:
    """What remains of a Compose."""

    steps: list[Any]

    def __call__(self, value: Any) -> Any:
        for step in self.steps:
            value = step(value)
        return value


class Transform:
    """A function of a whole sample or batch, or one for each of some fields."""

    def __init__(self, argument: str, given: Any, keys: Sequence[str], masks: Mapping[str, bool]) -> None:
        """`masks` says of each image field whether it is one."""
        self.image_fields = image_fields = list(masks)
        self.masks = [name for name in masks if masks[name]]
        self.pictures = [name for name in masks if not masks[name]]
        self.whole: Callable[[Any], Any] | None = None
        self.per_field: dict[str, Callable[[Any], Any]] = {}
        if isinstance(given, Mapping):
            self.per_field = {name: function for name, function in given.items() if function is not None}
            if unknown := [name for name in given if name not in keys]:
                raise ValueError(f"{argument} names {unknown[0]!r}, but the fields are {list(keys)}")
        elif adapters.takes_one_image(given):
            if len(image_fields) != 1:
                raise ValueError(
                    f"this {argument} takes one image, so {list(image_fields)} would not stay aligned; "
                    f"use torchvision.transforms.v2, or {argument}={{field: pipeline}}"
                )
            self.per_field = {image_fields[0]: given}
        else:
            self.whole = given
        if not all(map(callable, self.functions)):
            raise TypeError(f"{argument} must be a function, or a dict from fields to functions, not {given!r}")

    @property
    def functions(self) -> list[Any]:
        return [self.whole] if self.whole is not None else list(self.per_field.values())

    def sees(self, field: str) -> bool:
        return self.whole is not None or field in self.per_field

    def tagged(self, field: str, tensor: torch.Tensor) -> torch.Tensor:
        """Mark a tensor for torchvision v2, which would otherwise transform only the first one that it finds."""
        if field in self.masks:
            return tensor.as_subclass(tv_tensors.Mask)
        return tensor.as_subclass(tv_tensors.Image) if self.whole is not None and len(self.pictures) > 1 else tensor

    def __call__(self, sample: dict[str, Any]) -> Any:
        if self.whole is None:
            return {**sample, **{name: self._on_field(name, sample[name]) for name in self.per_field}}
        result = self._albumentations(sample) if adapters.is_albumentations(self.whole) else self.whole(sample)
        if result is None:
            raise TypeError("the transform returned None; it must return the sample")
        return result

    def _on_field(self, name: str, value: Any) -> Any:
        function = self.per_field[name]
        if adapters.is_albumentations(function):
            return function(image=value)["image"]  # type: ignore[call-arg]
        return function(value)

    def _albumentations(self, sample: dict[str, Any]) -> dict[str, Any]:
        pipeline: Any = self.whole
        names = {**dict(zip(self.pictures, ["image"], strict=False)), **dict(zip(self.masks, ["mask"], strict=False))}
        names.update(
            {name: name for name in sample if name in getattr(pipeline, "available_keys", ()) and name not in names}
        )
        if left_out := [name for name in self.image_fields if name not in names]:
            raise ValueError(f"albumentations would leave {left_out} behind; name them in its additional_targets")
        result = pipeline(**{target: sample[name] for name, target in names.items()})
        return {**sample, **{name: result[target] for name, target in names.items()}}


class SampleTransform(Transform):
    def __init__(self, given: Any, image_type: str, keys: Sequence[str], masks: Mapping[str, bool]) -> None:
        super().__init__("transform", given, keys, masks)
        self.image_type = one_of("image_type", image_type, IMAGE_TYPES)
        for function in self.functions:
            first = next(iter(adapters.steps_of(function)), None)
            if adapters.is_albumentations(function) and image_type != "numpy":
                raise TypeError("albumentations works on NumPy arrays: pass image_type='numpy'")
            converts = adapters.is_torchvision(first, "ToImage", "ToTensor", "ToPILImage", "Lambda")
            if image_type == "numpy" and adapters.is_v2(first) and not converts:
                raise TypeError("torchvision v2 passes NumPy arrays through untouched: pass image_type='tensor'")

    def take_crop(self) -> Chain | None:
        """Remove the crops that a pipeline starts with, if they act on every image field, and return them."""
        if self.whole is not None and (peeled := adapters.peel(self.whole, bool(self.masks))):
            self.whole = _Steps(peeled[1])
            return peeled[0]
        name = self.image_fields[0] if len(self.image_fields) == 1 else None
        if name in self.per_field and (peeled := adapters.peel(self.per_field[name], bool(self.masks))):
            self.per_field[name] = _Steps(peeled[1])
            return peeled[0]
        return None

    @cached_property
    def _inside(self) -> list[Any]:
        return list({id(thing): thing for thing in adapters.reachable(self.functions)}.values())

    @cached_property
    def own_generators(self) -> list[Any]:
        """albumentations keeps random generators of its own, which every worker would otherwise replay."""
        return [t for t in self._inside if adapters.is_albumentations(t) and hasattr(t, "set_random_seed")]

    @cached_property
    def _uses_v2(self) -> bool:
        return any(map(adapters.is_v2, self._inside))

    def present(self, field: str, pixels: np.ndarray, image_type: str) -> Any:
        """(height, width, channels) pixels in the form that the transform takes."""
        mask = field in self.masks
        if image_type == "numpy":
            return np.ascontiguousarray(pixels[..., 0] if mask else pixels)
        if image_type == "tensor" or (mask and self._uses_v2):
            return self.tagged(field, as_tensor(pixels, mask).contiguous())
        if pixels.shape[2] > 4 or (pixels.shape[2] > 1 and pixels.dtype != np.uint8):
            raise TypeError(f"Pillow has no mode for {pixels.shape[2]} channels of {pixels.dtype}")
        image = Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        if mask and image.mode == "L":
            image = image.convert("P")  # Pillow never interpolates palette indices
        image.info["tilestream_mask"] = mask
        return image
