"""Merging a detector's results for overlapping windows into those for their image.

Two windows can only be compared where both look, so boxes are matched by their pieces in the windows' overlap. Boxes of
one window are never merged: the detector has suppressed its own duplicates.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilestream._schema import box

Detections = dict[str, np.ndarray]

_AT_THE_EDGE = 2
"""A box that ends within so many of the model's pixels of its window's edge may go on beyond it."""
_LEAST_OVERLAP = 0.5
_BOXES_AT_ONCE = 512


def as_detections(output: Mapping[str, Any]) -> Detections:
    """Boxes, labels, and whatever else has one number for each box."""
    if "labels" not in output:
        raise ValueError(f"a window's detections need 'boxes' and 'labels', but have {list(output)}")
    arrays = {key: as_array(value) for key, value in output.items()}
    boxes, labels = arrays.pop("boxes").astype(np.float64), arrays["labels"]
    boxes = boxes.reshape(0, 4) if not boxes.size else boxes
    if boxes.ndim != 2 or boxes.shape[1] != 4 or labels.shape != (len(boxes),) or not np.isfinite(boxes).all():
        raise ValueError(
            f"a window's detections need finite 'boxes' of the shape (n, 4) and 'labels' of the shape (n,), not "
            f"{boxes.shape} and {labels.shape}"
        )
    others = {key: own for key, own in arrays.items() if own.shape == labels.shape and key != "visibility"}
    return {"boxes": boxes, **others, "labels": labels.astype(np.int64)}


def as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def merged(
    found: Sequence[Detections], windows: np.ndarray, pitches: np.ndarray, size: np.ndarray, like: Detections
) -> Detections:
    """From each window's boxes in image pixels. `windows` are xyxy, `size` is (width, height), and keys are `like`'s.

    An object gets its best box that no window's edge cuts or, if there is none, the union of its pieces.
    """
    counts = [len(own["boxes"]) for own in found]
    filled = [own for own in found if len(own["boxes"])] or [{key: own[:0] for key, own in like.items()}]
    if any(own.keys() != filled[0].keys() for own in filled):
        raise ValueError("the detections of an image's windows have different keys; make them alike")
    every = {key: np.concatenate([own[key] for own in filled]) for key in filled[0]}
    boxes, owner, bounds = every["boxes"], np.arange(len(found)).repeat(counts), np.cumsum([0, *counts])
    inner_edges = np.hstack([windows[:, :2] > 0, windows[:, 2:] < size])
    cut = (abs(boxes - windows[owner]) <= _AT_THE_EDGE * np.tile(pitches, 2)[owner]) & inner_edges[owner]
    open_ended = np.where(cut, [-np.inf, -np.inf, np.inf, np.inf], boxes)
    whole = ~cut.any(axis=1)
    pairs = [
        _matches(
            np.arange(*bounds[a : a + 2]), np.arange(*bounds[b : b + 2]), shared, boxes, open_ended, every["labels"]
        )
        for a, b, shared in _neighbours(windows, np.flatnonzero(counts))
    ]
    groups = _groups(np.concatenate([np.empty((0, 3)), *pairs]), owner)
    scores = every.get("scores", np.zeros(len(boxes)))
    order = np.lexsort((-scores, ~whole, groups))
    heads = np.flatnonzero(np.diff(groups[order], prepend=-1))
    best = order[heads]
    result = {key: own[best] for key, own in every.items()}
    union = np.hstack([np.minimum.reduceat(boxes[order, :2], heads), np.maximum.reduceat(boxes[order, 2:], heads)])
    result["boxes"] = np.where(whole[best, None], boxes[best], union).astype(np.float32)
    by_score = np.argsort(-scores[best], kind="stable")
    return {key: own[by_score] for key, own in result.items()}


def _neighbours(windows: np.ndarray, chosen: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Pairs that overlap or abut, with what they share, made a pixel larger so that it is never empty."""
    chosen = chosen[windows[chosen, 1].argsort(kind="stable")]
    stops = windows[chosen, 1].searchsorted(windows[chosen, 3], "right")
    for place, (a, stop) in enumerate(zip(chosen.tolist(), stops.tolist(), strict=True)):
        others = chosen[place + 1 : stop]
        near, far = np.maximum(windows[a, :2], windows[others, :2]), np.minimum(windows[a, 2:], windows[others, 2:])
        for n in np.flatnonzero((far >= near).all(axis=1) & (far > near).any(axis=1)).tolist():
            yield a, others[n], np.concatenate([near[n] - 1, far[n] + 1])


def _matches(
    a: np.ndarray, b: np.ndarray, shared: np.ndarray, boxes: np.ndarray, open_ended: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Rows of two boxes that may be one object, and their intersection over union where both windows look."""

    def there(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        pieces = box.clipped(open_ended[numbers], shared)
        near = (boxes[numbers, :2] < shared[2:] + _AT_THE_EDGE) & (boxes[numbers, 2:] > shared[:2] - _AT_THE_EDGE)
        areas = box.sizes(pieces).prod(axis=1) * near.all(axis=1)
        numbers, pieces, areas = numbers[areas > 0], pieces[areas > 0], areas[areas > 0]
        return numbers, pieces, areas, np.isinf(open_ended[numbers]).any(axis=1)

    first, (b, pieces_b, areas_b, cut_b), found = there(a), there(b), [np.empty((0, 3))]
    for start in range(0, len(first[0]) * bool(len(b)), _BOXES_AT_ONCE):
        a, pieces_a, areas_a, cut_a = (own[start : start + _BOXES_AT_ONCE, None] for own in first)
        sides = np.minimum(pieces_a[..., 2:], pieces_b[:, 2:]) - np.maximum(pieces_a[..., :2], pieces_b[:, :2])
        common = sides.clip(0).prod(axis=2)
        iou = common / (areas_a + areas_b - common)
        # A piece of an object is boxed less surely than the whole, so it need only lie within the other.
        overlap = np.maximum(iou, common * np.maximum(cut_a / areas_a, cut_b / areas_b))
        i, j = np.nonzero((overlap >= _LEAST_OVERLAP) & (labels[a] == labels[b]))
        found.append(np.column_stack([a[i, 0], b[j], iou[i, j]]))
    return np.concatenate(found)


def _groups(pairs: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """A number for each box's object. The best matches are joined first, and an object has one box in a window."""
    groups = list(range(len(owner)))
    members: dict[int, dict[int, int]] = {}
    for a, b in pairs[np.argsort(-pairs[:, 2], kind="stable"), :2].astype(np.int64).tolist():
        kept, given = (members.get(groups[n]) or {owner[n]: n} for n in (a, b))
        if kept.keys().isdisjoint(given):
            members.pop(groups[b], None)
            members[groups[a]] = kept | given
            for number in given.values():
                groups[number] = groups[a]
    return np.array(groups, np.int64)
