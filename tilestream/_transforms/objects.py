"""Keeping objects with their pixels through torchvision v2 and albumentations."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from tilestream._transforms import adapters
from tilestream._transforms.left_behind import size_of
from tilestream._transforms.nested import leaves_of
from tilestream._transforms.patches import patched

Target = dict[str, Any]
"""One image's objects: "boxes", and other values that have a row for each."""
_KEEPING_ALL = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip, v2.Resize, v2.ScaleJitter, v2.RandomShortestSize)
_FOLLOWING = ContextVar("following objects", default=False)
_ROUNDING = 0.01
"""Pixels that albumentations, which reckons in float32 shares, may leave of a box that has gone."""


def as_bounding_boxes(target: Target, size: tuple[int, ...]) -> Target:
    return {**target, "boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size)}


def is_target(value: Any) -> bool:
    return isinstance(value, Mapping) and "boxes" in value and "labels" in value


def map_targets(function: Callable[[Target], Target], value: Any) -> Any:
    """Wherever users' code has put them, in plain containers."""
    if type(value) is dict:
        if is_target(value) and "visibility" in value:
            return function(value)
        return {key: map_targets(function, inner) for key, inner in value.items()}
    return type(value)(map_targets(function, inner) for inner in value) if type(value) in (list, tuple) else value


def rows_of(target: Target, rows: Any) -> Target:
    count = len(target["boxes"])
    kept = {key: own[rows] if getattr(own, "shape", ())[:1] == (count,) else own for key, own in target.items()}
    return _with_boxes(kept, kept["boxes"], target["boxes"])


def _with_boxes(target: Target, values: Any, like: Any) -> Target:
    boxes = tv_tensors.wrap(values, like=like) if isinstance(like, tv_tensors.BoundingBoxes) else values
    return {**target, "boxes": boxes}


def settled(target: Target) -> Target:
    """After users' code: with plain tensors, and without the values that it left behind when it dropped boxes."""
    count = len(target["boxes"])
    if len(target["labels"]) != count:
        raise ValueError(f"the transform left {count} boxes with {len(target['labels'])} labels; drop rows of both")
    stale = len(target["visibility"]) if len(target["visibility"]) != count else -1
    kept = {key: own for key, own in target.items() if getattr(own, "shape", ()) != (stale,)}
    if isinstance(boxes := kept["boxes"], tv_tensors.BoundingBoxes):  # v2's functions keep those that have left
        corners = _corners(boxes)
        kept = kept if (left := (corners[:, 2:] > corners[:, :2]).all(dim=1)).all() else rows_of(kept, left)
    for key, own in kept.items():
        if isinstance(own, np.ndarray) and own.dtype.kind in "biuf":
            kept[key] = torch.from_numpy(np.array(own))
    if isinstance(kept["boxes"], torch.Tensor):
        kept["boxes"] = kept["boxes"].as_subclass(torch.Tensor)
    return kept


def call_v2(step: v2.Transform, *inputs: Any, **options: Any) -> Any:
    """Run one step of v2, and leave the boxes that it moves to be clipped here.

    torchvision would clip them without a trace, and keep those that have left the image, with their labels.
    """
    call = partial(torch.nn.Module.__call__, step, **options)
    if isinstance(step, v2.SanitizeBoundingBoxes):
        return _sanitized(call, step, inputs)
    if not adapters.moves_pixels(step):
        return call(*inputs)
    if type(step) in _KEEPING_ALL:
        return call(*_wrapped_again(inputs))
    return map_targets(_clipped, call(*map_targets(_unclipped, _wrapped_again(inputs))))


@contextmanager
def following_v2() -> Iterator[None]:
    """For users' own functions, whose steps cannot be listed: those that this thread calls go through `call_v2`."""
    token = _FOLLOWING.set(True)
    try:
        with patched([(v2.Transform, "__call__", _following)]):
            yield
    finally:
        _FOLLOWING.reset(token)


def _following(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (call_v2 if _FOLLOWING.get() else original)(*args, **kwargs)


def _sanitized(call: Callable[..., Any], step: v2.SanitizeBoundingBoxes, inputs: Any) -> Any:
    found: list[Target] = []

    def large_enough(target: Target) -> Target:
        if isinstance(boxes := target["boxes"], tv_tensors.BoundingBoxes):
            _, kept = v2.functional.sanitize_bounding_boxes(boxes, min_size=step.min_size, min_area=step.min_area)
            target = rows_of(target, kept)
        found.append(target)
        return target

    inputs = map_targets(large_enough, inputs)
    if not found or step.labels_getter != "default":
        return call(*inputs)
    # Its own search for labels does not look inside a sample's objects, and would miss their other values.
    call({key: found[0][key] for key in ("boxes", "labels")})
    return inputs if len(inputs) > 1 else inputs[0]


def _wrapped_again(inputs: Any) -> Any:
    """Indexing or arithmetic makes a plain tensor of `BoundingBoxes`, which v2 would pass through."""

    def wrapped(target: Target) -> Target:
        if type(target["boxes"]) is not torch.Tensor:
            return target
        images = (own for own in leaves_of(inputs) if isinstance(own, Image.Image) or getattr(own, "ndim", 0) > 2)
        return target if (image := next(images, None)) is None else as_bounding_boxes(target, size_of(image))

    return map_targets(wrapped, inputs)


def _corners(boxes: tv_tensors.BoundingBoxes) -> torch.Tensor:
    xyxy = tv_tensors.BoundingBoxFormat.XYXY
    return v2.functional.convert_bounding_box_format(boxes.as_subclass(torch.Tensor), boxes.format, xyxy)


def _unclipped(target: Target) -> Target:
    if not isinstance(boxes := target["boxes"], tv_tensors.BoundingBoxes):
        return target
    target = _with_boxes(target, boxes.as_subclass(torch.Tensor), boxes)
    target["boxes"].clamping_mode = None  # which torchvision knows from 0.23 on
    return target


def _clipped(target: Target) -> Target:
    if not isinstance(boxes := target["boxes"], tv_tensors.BoundingBoxes):
        return target
    corners, (height, width) = _corners(boxes), boxes.canvas_size
    inside = torch.minimum(corners.clamp(min=0), corners.new_tensor([width, height, width, height]))
    areas, whole = ((own[:, 2:] - own[:, :2]).prod(dim=1) for own in (inside, corners))
    values = v2.functional.convert_bounding_box_format(inside, tv_tensors.BoundingBoxFormat.XYXY, boxes.format)
    target = _with_boxes({**target, "visibility": target["visibility"] * areas / whole}, values, boxes)
    target["boxes"].clamping_mode = "soft"
    return target if (kept := areas > 0).all() else rows_of(target, kept)


def with_bbox_params(pipeline: Any) -> Any:
    """An albumentations pipeline that takes boxes, whether its author thought of them or not."""
    import albumentations

    if "bboxes" in getattr(pipeline, "processors", {}):
        return pipeline
    others = {
        "keypoint_params": getattr(getattr(pipeline, "processors", {}).get("keypoints"), "params", None),
        "additional_targets": getattr(pipeline, "additional_targets", None),
        "is_check_shapes": getattr(pipeline, "is_check_shapes", True),
    }
    return albumentations.Compose([copy.deepcopy(pipeline)], albumentations.BboxParams("pascal_voc"), **others)


def _noting_visibility(clip: Callable[..., np.ndarray], table: np.ndarray, shape: Any) -> np.ndarray:
    if len(table):
        table, inside = table.copy(), table[:, :4].clip(0, 1)
        areas, whole = ((own[:, 2:4] - own[:, :2]).prod(axis=1) for own in (inside, table))
        table[:, 6] *= areas / np.maximum(whole, 1e-30)
    return clip(table, shape)


class AlbumentationsBoxes:
    """Some fields' objects as one table for a pipeline. Columns after a box's own say which it is, and how visible."""

    def __init__(self, pipeline: Any, targets: dict[str, Target], size: tuple[int, ...]) -> None:
        self._processor, self._targets = pipeline.processors["bboxes"], targets
        self._format = self._processor.params.format
        rows = []
        for number, own in enumerate(targets.values()):
            count = len(own["boxes"])
            rows.append(np.column_stack([own["boxes"], np.full(count, number), np.arange(count), own["visibility"]]))
        table = np.concatenate(rows).astype(np.float32)
        table[:, :4] = self._converted(table[:, :4], size, forth=True)
        labels = np.concatenate([own["labels"] for own in targets.values()])
        self.arguments = {"bboxes": table, **dict.fromkeys(self._processor.params.label_fields or (), labels)}

    def _converted(self, boxes: np.ndarray, size: tuple[int, ...], forth: bool) -> np.ndarray:
        sides = np.tile(size[::-1], 2) if self._format in ("yolo", "albumentations") else 1
        boxes = boxes / sides if forth else boxes * sides
        if self._format not in ("coco", "yolo"):
            return boxes
        extents = boxes[:, 2:] - boxes[:, :2] if forth else boxes[:, 2:]
        near = boxes[:, :2] + extents / (2 if forth else -2) * (self._format == "yolo")
        return np.hstack([near, extents if forth else near + extents])

    def watching(self) -> AbstractContextManager[None]:
        """albumentations clips boxes, as shares of the image's sides, in its processor's `filter`."""
        return patched([(self._processor, "filter", lambda original: partial(_noting_visibility, original))])

    def results(self, table: Any, size: tuple[int, ...]) -> dict[str, Target]:
        table = np.asarray(table, np.float64) if len(table) else np.empty((0, 7))
        boxes = self._converted(table[:, :4], size, forth=False).clip(0, np.tile(size[::-1], 2)).astype(np.float32)
        found = {}
        for number, (name, target) in enumerate(self._targets.items()):
            own = (table[:, 4] == number) & (boxes[:, 2:] - boxes[:, :2] > _ROUNDING).all(axis=1)
            kept = rows_of(target, np.rint(table[own, 5]).astype(np.intp))
            found[name] = {**kept, "boxes": boxes[own], "visibility": table[own, 6].astype(np.float32)}
        return found
