"""Masks that are drawn from COCO's polygons and run lengths, by the optional pycocotools."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tilestream._ingest.annotations import BACKGROUND, Annotations, starts_with_background
from tilestream._ingest.readers import limits
from tilestream._ingest.records import Extent, Picture, same
from tilestream.errors import SourceError


def mask_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """The objects' classes after one for the background, unless they start with that."""
    first = f"__{BACKGROUND}__" if BACKGROUND in classes else BACKGROUND
    return tuple(classes) if starts_with_background(classes) else (first, *classes)


def rle_library() -> Any:
    try:
        from pycocotools import mask
    except ImportError as error:
        raise ImportError("masks=True needs pycocotools: pip install 'tilestream[coco]'") from error
    return mask


@dataclass(repr=False)
class DrawnMask:
    objects: Annotations
    shapes: list[Any]
    """Each object's "segmentation"."""
    ids: dict[str, int] = field(default_factory=dict)
    """By class name. Only the store can tell."""

    def __repr__(self) -> str:
        """It stands for the content in fingerprints."""
        return f"DrawnMask({self.objects!r}, {hashlib.blake2b(ascii(self.shapes).encode()).hexdigest()[:32]})"

    def open(self, image: Extent) -> Picture:
        """Where objects overlap, the one with less area lies on top. An object with no shape fills its box."""
        objects, library = self.objects, rle_library()
        objects.placed(*image[:4])
        turned = objects.is_turned(*image[1:4])
        height, width = (image.width, image.height) if turned else (image.height, image.width)
        limits.check_whole(f"the mask of {image.name}", height, width)
        shapes = []
        for number, shape in enumerate(self.shapes):
            try:
                shapes.append(_runs(library, shape, objects.boxes[number], height, width))
            except (ValueError, TypeError, KeyError) as error:
                raise SourceError(
                    f"the segmentation of {objects.where(number, image.name)} is wrong: {error}"
                ) from error
        mask = np.zeros(width * height, np.min_scalar_type(max(self.ids.values(), default=0)))  # column by column
        for number in sorted(range(len(shapes)), key=lambda own: -shapes[own][1::2].sum()):
            runs = shapes[number][: len(shapes[number]) // 2 * 2]  # outside, inside, and so on
            inside = (np.arange(1, len(runs)) % 2 == 1).repeat(runs[1:])
            mask[runs[:1].sum() : runs.sum()][inside] = self.ids[(objects.names or ())[objects.labels[number]]]
        pixels = np.ascontiguousarray(mask.reshape(width, height).T)[..., None]
        return Picture(f"the mask of {image.name}", partial(same, pixels), image.orientation if turned else 1)


def _runs(library: Any, shape: Any, box: np.ndarray, height: int, width: int) -> np.ndarray:
    """The lengths of its runs. Everything is checked first, since pycocotools trusts it."""
    if isinstance(shape, dict):
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"its size is {shape['size']}, and the image's is {[height, width]}")
        counts = _run_lengths(shape["counts"]) if isinstance(shape["counts"], str) else list(map(int, shape["counts"]))
        if sum(counts) != height * width or min(counts) < 0:
            raise ValueError("its runs do not add up to the image")
        return np.array(counts, np.int64)
    shape = [shape] if shape and not isinstance(shape[0], list) else shape or []
    polygons = [np.array(points, float).reshape(-1, 2) for points in shape]
    polygons = [own for own in polygons if len(own) > 2] or [box[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)]
    if not all((abs(own) <= 2 * max(height, width)).all() for own in polygons):
        raise ValueError("a point lies far outside the image")
    merged = library.merge(library.frPyObjects([own.ravel().tolist() for own in polygons], height, width))
    return np.array(_run_lengths(merged["counts"].decode()), np.int64)


def _run_lengths(text: str) -> list[int]:
    """Each is in groups of five bits, lowest first and signed, and from the fourth on relative to the last but one."""
    counts: list[int] = []
    value = shift = 0
    for code in text.encode():
        value, shift = value | (code - 48 & 31) << shift, shift + 5
        if not code - 48 & 32:
            value -= (code - 48 >> 4 & 1) << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
