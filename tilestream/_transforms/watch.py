"""Noticing that users' code has moved an image away from its masks, its other images or its boxes."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from tilestream._transforms.lazy.base import Lazy, read_together
from tilestream._transforms.lazy.graph import Evaluation, Region, SourceNode
from tilestream._transforms.lazy.tracing import trace
from tilestream._transforms.left_behind import left_behind_error, size_of
from tilestream._transforms.motion import STILL, Change, Motion, Size, distance, scaling
from tilestream._transforms.transform import Transform

_SLACK = 1.5  # pixels, for rounding
_FIRST_SAMPLES, _THEN_EVERY = 128, 32  # a look costs more than a crop does
_FIRST_SEARCHES, _SEARCH_EVERY = 12, 16  # of the results whose motion is not plain to see
_CHANCE = 1 / 50
"""So small a share of the results may seem to have moved, as a plain sky with a new colour can."""

Check = Callable[[Any], list[str]]
"""Takes the result. It raises if a field stayed behind, and gives the plain columns whose boxes did."""


class Watcher:
    """Looks at the first samples that a transform gets in a process, and then at some."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self._samples = self._watched = self._suspects = self._unclear = 0

    def sample(self, sample: Mapping[str, Any]) -> Check:
        self._samples += 1
        return self._watch(sample, self._samples <= _FIRST_SAMPLES or self._samples % _THEN_EVERY == 0)

    def batch(self, batch: Any) -> Check:
        """After the first samples, one row of some batches: on a device, each look is a wait."""
        transform = self._transform
        images = batch.get(next(iter(transform.image_fields), None)) if isinstance(batch, Mapping) else None
        images = images[0] if transform.several and isinstance(images, list) and images else images
        if not isinstance(images, torch.Tensor | list) or not (len(transform.image_fields) > 1 or any(transform.boxed)):
            return lambda result: []
        self._samples += 1
        rows = min(len(images), max(_FIRST_SAMPLES - self._samples + 1, self._samples % _THEN_EVERY == 0))
        self._samples += max(rows - 1, 0)
        checks = [self._watch(self._row(batch, row), True) for row in range(rows)]
        return lambda result: [key for row, check in enumerate(checks) for key in check(self._row(result, row))]

    def _row(self, value: Any, row: int, views: bool = False) -> Any:
        if isinstance(value, Mapping):
            return {key: self._row(own, row, key in self._viewed) for key, own in value.items()}
        if isinstance(value, tuple) or (views and isinstance(value, list)):
            return [self._row(own, row) for own in value]
        return value[row] if getattr(value, "ndim", isinstance(value, list)) and row < len(value) else None

    @property
    def _viewed(self) -> list[str]:
        """The keys that hold a list of views."""
        transform = self._transform
        return [*transform.image_fields, *transform.boxed.objects] if transform.several else []

    def _views(self, value: Any) -> list[Any]:
        if not self._viewed:
            return [value]
        keys = [key for key in self._viewed if isinstance(value, Mapping) and isinstance(value.get(key), list)]
        return [{**value, **dict(zip(keys, own, strict=True))} for own in zip(*(value[k] for k in keys), strict=False)]

    def _may_search(self) -> bool:
        self._unclear += 1
        return self._unclear <= _FIRST_SEARCHES or self._unclear % _SEARCH_EVERY == 0

    def _watch(self, sample: Mapping[str, Any], due: bool) -> Check:
        transform = self._transform
        if not due:
            return lambda result: []
        plain = list(transform.boxed.plain_in(sample))
        if not transform.needs_watching or not (plain or transform.boxed.objects or len(transform.image_fields) > 1):
            taken = getattr(transform.whole, "available_keys", ())
            return lambda result: [key for key in plain if transform.moves and key not in taken]
        watches = [_Watch(transform, view, self._may_search) for view in self._views(sample)]

        def check(result: Any) -> list[str]:
            found: list[str] = []
            for watch, view in zip(watches, self._views(result), strict=False):
                found += watch.left_behind(view)
                behind = [key for key in found if key not in plain]
                self._watched, self._suspects = self._watched + 1, self._suspects + bool(behind)
                if behind and (watch.exact or self._suspects >= _CHANCE * self._watched):
                    raise left_behind_error(transform.argument, behind[0], behind[0] in transform.boxed.objects)
                found = [key for key in found if key in plain]
            return found

        return check


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _pixels(image: Any, like: np.ndarray | None = None) -> np.ndarray | None:
    """(height, width, channels), if it is an image. A result may have its channels first or last."""
    if not _is_image(image) or (pixels := _array(image)).dtype.kind not in "biuf" or not pixels.size:
        return None
    if pixels.ndim == 2:
        return pixels[..., None]
    layouts = [pixels, pixels.transpose(1, 2, 0)][:: -1 if isinstance(image, torch.Tensor) else 1]
    usual = [own for own in layouts if own.shape[2] in (1, 3, 4, like is not None and like.shape[2])]
    if like is None:
        return (usual if min(layouts[0].shape[:2]) <= 4 < layouts[0].shape[2] and usual else layouts)[0]
    return next(
        (own for own in layouts if sorted(own.shape[:2]) == sorted(like.shape[:2])), usual[0] if usual else None
    )


def _is_image(value: Any) -> bool:
    array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim in (2, 3)
    return isinstance(value, Image.Image) or (array and not getattr(value, "is_meta", False))


def _leaves(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner) if not isinstance(inner, int | float | str) else ()


class _Watched:
    """One image: as it was before users' code ran, which may change it in place, and what has become of it."""

    def __init__(self, image: Any) -> None:
        self._source: SourceNode | None = None
        self._before: np.ndarray | None = None
        if isinstance(image, Lazy) and (operand := image._operand()):
            self._source = Evaluation((operand.node, Region(operand.node.box))).leaves[0].source
            self._source.reads, self.size = [], operand.node.size
        else:
            pixels = _pixels(image)
            self._before = None if pixels is None else pixels.copy(order="K")
            self.size = (0, 0) if pixels is None else pixels.shape[:2]
        self.result_size: Size | None = None
        self._traced: Motion | None = None
        self._change: Change | None = None
        self._part = STILL
        """Of the image, that was read."""

    def became(self, result: Any) -> None:
        source, before = self._source, self._before
        reads = source.stop_noting() if source else []
        if isinstance(result, Lazy) and (operand := result._operand()):
            if source and (matrix := trace(operand.node, source)) is not None:
                self.result_size = operand.node.size
                self._traced = scaling(1 / self.size[0], 1 / self.size[1]) @ matrix @ scaling(*self.result_size)
            return
        if isinstance(result, Lazy):
            read_together([result], None)
            result = result._settled()
        if len(reads) > 1:  # from which of them it was made is not known, unless one is the whole image
            reads = [own for own in reads if source and own[0] == source.box][-1:]
        for (y0, x0, y1, x1), before in reads:  # noqa: B007
            self._part = scaling(1 / self.size[0], 1 / self.size[1]) @ scaling(y1 - y0, x1 - x0, y0, x0)
        if before is not None and (after := _pixels(result, before)) is not None:
            self._change, self.result_size = Change(before, after), after.shape[:2]

    @cached_property
    def exact(self) -> Motion | None:
        return self._in_image(self._change.exact()) if self._change else self._traced

    @cached_property
    def motion(self) -> Motion | None:
        return self._in_image(self._change.roughly()) if self.exact is None and self._change else self.exact

    def _in_image(self, motion: Motion | None) -> Motion | None:
        return None if motion is None else self._part @ motion

    def locate(self) -> None:
        if self._change and (found := self._in_image(self._change.located())) is not None:
            self.exact = self.motion = found

    def search(self) -> None:
        self.motion = self._in_image(self._change.searched()) if self._change else None

    @property
    def resized(self) -> bool:
        return self.result_size != self.size

    @property
    def growth(self) -> np.ndarray:
        return np.divide(self.result_size or 0, self.size)

    @property
    def untouched(self) -> bool:
        return not self.resized and (self._change is None or self._change.unchanged) and self.stayed

    @property
    def stayed(self) -> bool:
        return not self.resized and self.motion is not None and distance(self.motion, STILL) * max(self.size) < 0.5

    @property
    def blank(self) -> bool:
        return bool(self._change and self._change.blank and distance(self._part, STILL) == 0)

    def fits(self, other: "_Watched", mask: bool) -> bool:
        """Whether it may have moved as the other did. A mask's ids may have been changed, in any order."""
        if not self._change or self.motion is None or other.motion is None:
            return False
        undo, signed = np.linalg.inv(self._part), self.exact is not None and (not mask or self.untouched)
        return self._change.fits(undo @ other.motion, undo @ self.motion, other.exact is not None, signed)


class _Watch:
    """One view of a sample, from before users' code runs on it."""

    def __init__(self, transform: Transform, sample: Mapping[str, Any], may_search: Callable[[], bool]) -> None:
        self._transform, self._may_search = transform, may_search
        self._images = {name: _Watched(sample[name]) for name in transform.image_fields if name in sample}
        self._first = next((name for name in transform.pictures if name in sample), next(iter(self._images), ""))
        given: dict[str, Any] = {
            key: own.get("boxes") for key in transform.boxed.objects if isinstance(own := sample.get(key), Mapping)
        }
        self._boxes = {key: (own, _array(own).copy()) for key, own in given.items() if _is_image(own) and len(own)}
        self._plain = {key: _content(own) for key, own in transform.boxed.plain_in(sample).items()}

    @property
    def exact(self) -> bool:
        return all(own.exact is not None for own in self._images.values() if own.result_size)

    def left_behind(self, result: Any) -> list[str]:
        """The keys that are in the result, and no longer lie on its first image."""
        for name, own in self._results(result).items():
            self._images[name].became(own)
        if not (image := self._images.get(self._first)) or not image.result_size:
            return []
        others = {name: own for name, own in self._images.items() if own is not image and own.result_size}
        found = [name for name, own in others.items() if self._apart(image, own, name in self._transform.masks)]
        leaves = [own for own in _leaves(result) if not isinstance(own, Lazy)] if self._boxes or self._plain else []
        for key, (given, boxes) in self._boxes.items():
            alike = (own for own in leaves if _is_image(own) and getattr(own, "shape", 0) == boxes.shape)
            same = [own for own in alike if np.array_equal(_array(own), boxes)]
            if same and self._moves_boxes(image, boxes, any(own is given for own in same)):
                found.append(key)
        for key, content in self._plain.items():
            now = self._transform.boxed.plain_in(result).get(key) if isinstance(result, Mapping) else None
            kept = content and any(_content(own) == content for own in (leaves if now is None else [now]))
            if kept and self._moved(image):
                found.append(key)
        return found

    def _results(self, result: Any) -> dict[str, Any]:
        """By their keys. In a tuple or under other keys, the first image and the masks are known by their order."""
        found = {name: result[name] for name in self._images if isinstance(result, Mapping) and name in result}
        if len(found) == len(self._images):
            return found
        taken = [id(own) for value in found.values() for own in _leaves(value)]
        rest = [own for own in _leaves(result) if _is_image(own) and id(own) not in taken and max(size_of(own)) > 1]
        rest = [own for own in rest if isinstance(own, Image.Image) or own.ndim == 3 or min(own.shape) > 6]
        masks = [name for name in self._transform.masks if name in self._images and name not in (*found, self._first)]
        flat = [own for own in rest if _is_flat(own)]
        if self._first not in found and rest:
            pictures = [own for own in rest if not _is_flat(own)] or flat[:1]
            found |= {self._first: pictures[0]} if len(pictures) <= len(self._transform.pictures) else {}
            flat = [own for own in flat if own is not pictures[0]]
        return found | (dict(zip(masks, flat, strict=True)) if len(masks) == len(flat) else {})

    def _apart(self, image: _Watched, other: _Watched, mask: bool) -> bool:
        if other.resized and not image.resized and mask:  # for a model whose output is smaller than its input
            return False
        both = image.resized and other.resized
        if both and not np.allclose(image.growth, other.growth):
            return False
        for own in (image, other):
            if own.resized and own.exact is None and (own is image or image.exact is not None) and self._may_search():
                own.locate()
        if image.exact is None or other.exact is None:
            still, moving = (other, image) if other.stayed else (image, other)
            if still.stayed and self._unexplained(moving, still.untouched):
                return not still.blank or moving.resized
            if not still.stayed and (both or not self._each_searched(image, other)):
                return False
        if image.motion is None or other.motion is None:
            return False
        if other.stayed and _only_padded(image):
            return False
        pixel = 1 / min(*image.size, *other.size)
        if distance(image.motion, other.motion) <= _SLACK * pixel:
            return False
        if other.stayed and image.resized and image.exact is not None:
            return True
        return not (other.fits(image, mask) or image.fits(other, self._first in self._transform.masks))

    def _each_searched(self, image: _Watched, other: _Watched) -> bool:
        """For two that have both moved, and may each have drawn an angle of its own."""
        if image.motion is not None or other.motion is not None or not self._may_search():
            return False
        image.search()
        if image.motion is not None:
            other.search()
        return True

    def _unexplained(self, image: _Watched, certain: bool) -> bool:
        """Whether it has surely moved, though it is not known how. `certain` says that the other was not touched."""
        if image.motion is not None or image.blank:
            return False
        if image.resized or (certain and self._transform.warps):
            return True
        if self._may_search():
            image.search()
        return False

    def _moved(self, image: _Watched) -> bool:
        return image.resized or self._unexplained(image, True) or (image.motion is not None and not image.stayed)

    def _moves_boxes(self, image: _Watched, boxes: np.ndarray, same_object: bool) -> bool:
        """Boxes may rightly stay: in the middle of a flipped image, or if only its far sides were cut or padded."""
        if image.stayed:
            return False
        if image.resized and image.exact is None and self._may_search():
            image.locate()
        if image.resized and image.exact is None and not same_object:
            return False  # the crop may have started at the corner
        if self._unexplained(image, same_object):
            return True
        if image.motion is None or not image.result_size:
            return False
        matrix = scaling(*image.size) @ image.motion @ scaling(1 / image.result_size[0], 1 / image.result_size[1])
        corners = boxes[:, [[1, 0], [1, 2], [3, 0], [3, 2]]] @ matrix[:2, :2].T + matrix[:2, 2]
        covered = np.hstack([corners.min(axis=1), corners.max(axis=1)])[:, [1, 0, 3, 2]]
        slack = _SLACK if image.exact is not None else max(image.size) / 20
        outside = (boxes[:, 2:] > np.add(image.result_size[::-1], _SLACK)).any()
        return bool(np.abs(covered - boxes).max() > slack or (outside and same_object))


def _only_padded(image: _Watched) -> bool:
    """Right and below, so that every pixel keeps its place."""
    down, across = image.growth
    return min(down, across) >= 1 and image.motion is not None and distance(image.motion, scaling(down, across)) < 1e-6


def _is_flat(image: Any) -> bool:
    return len(image.getbands()) == 1 if isinstance(image, Image.Image) else image.ndim == 2 or 1 in image.shape


def _content(boxes: Any) -> bytes | str | None:
    if isinstance(boxes, np.ndarray | torch.Tensor):
        return _array(boxes).tobytes() if boxes.ndim < 3 and not getattr(boxes, "is_meta", False) else None
    numbers = isinstance(boxes, list | tuple | Mapping) and not any(map(_is_image, _leaves(boxes)))
    return repr(boxes) if numbers else None
