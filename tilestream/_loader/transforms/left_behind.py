"""Noticing that a transform has moved an image away from its boxes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from tilestream._dataset.catalog import Catalog

_NAMED_AS_BOXES = re.compile(r"(.*[_ ])?b?box(es)?", re.IGNORECASE)


def plain_boxes(catalog: Catalog, columns: Sequence[str]) -> list[str]:
    """The columns that look like boxes. They are never touched, only warned about."""

    def fits(name: str) -> bool:
        form = catalog.column(name).form
        return form.kind in ("json", "npy", "mixed") or form.shape[-1:] in ((4,), (5,), (6,))

    return [name for name in columns if _NAMED_AS_BOXES.fullmatch(name) and fits(name)]


def size_of(image: Any) -> tuple[int, ...]:
    """The height and width of a tensor, an array or a PIL image. Nothing for anything else."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    shape = tuple(getattr(image, "shape", ()))
    return shape[-2:] if isinstance(image, torch.Tensor) else shape[:2]


class Before:
    """A sample as it is before users' code runs, which may change it in place."""

    def __init__(self, sample: Mapping[str, Any], image: str, keys: Sequence[str]) -> None:
        self._image, self._size = image, size_of(_first(sample[image]))
        boxes = {key: _boxes(sample[key]) for key in keys}
        self._boxes = {key: (own, _content(own)) for key, own in boxes.items() if own is not None and len(own)}

    def left_behind(self, result: Any, moved: bool) -> list[str]:
        """The keys whose very boxes came back unchanged, although the image was `moved` or has shrunk."""
        if isinstance(result, Mapping):
            image, values = result.get(self._image), list(result.values())
        else:
            image, values = (result[0], list(result)) if isinstance(result, tuple | list) and result else (None, [])
        if not moved and not any(now < before for now, before in zip(size_of(_first(image)), self._size, strict=False)):
            return []
        found = list(map(_boxes, values))

        def is_same(boxes: Any, other: Any) -> bool:  # v2 makes lists anew
            return other is boxes or (
                isinstance(boxes, list) and isinstance(other, list) and repr(other) == repr(boxes)
            )

        return [
            key
            for key, (boxes, content) in self._boxes.items()
            if any(is_same(boxes, other) for other in found) and _content(boxes) == content
        ]


def _first(value: Any) -> Any:
    """Of a list of views."""
    return value[0] if isinstance(value, list) and value else value


def _boxes(value: Any) -> Any:
    value = _first(value) if isinstance(_first(value), Mapping) and "visibility" in _first(value) else value
    value = value.get("boxes") if isinstance(value, Mapping) else value
    return value if isinstance(value, list) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim) else None


def _content(boxes: Any) -> bytes | str:
    if isinstance(boxes, list):
        return repr(boxes)
    return (boxes.numpy(force=True) if isinstance(boxes, torch.Tensor) else boxes).tobytes()


def message(argument: str, field: str, objects: bool) -> str:
    if objects:
        return (
            f"{argument} moves the images, but leaves the boxes in {field!r} where they were. Give a torchvision v2 or "
            f"albumentations pipeline the whole sample, move sample[{field!r}]['boxes'] too, or leave it out of fields="
        )
    return (
        f"{argument} moves the images, but {field!r} is a plain column, so its boxes stay where they were. To have "
        "them follow, store them as ts.Objects(boxes, labels); else leave it out of fields="
    )
