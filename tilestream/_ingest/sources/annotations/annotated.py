"""The descriptions of sources that have objects. Nothing is read until `ingest` or `update` gets them."""

import os
from typing import Any

import numpy as np

from tilestream._common import one_of
from tilestream._ingest.annotations import FORMATS, Annotations

Path = str | os.PathLike[str]


def _location(argument: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{argument} must be a path or URL, not {value!r:.80}")
    return os.fspath(value)


def _split(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise TypeError(f"split must be a name such as 'train', not {value!r}")
    return value


class _Described:
    def __repr__(self) -> str:
        first, *others = vars(self).items()
        given = [f"{key}={value!r}" for key, value in others if value]
        return f"{type(self).__name__}({', '.join([repr(first[1]), *given])})"


class Coco(_Described):
    """A COCO file and its images, as a source.

    Args:
        annotations: The JSON file.
        root: The folder or zip of its images. By default they are looked for below the file's folder, and its parent.
        masks: Whether to draw the segmentations too, as a field "masks". Id 0 is the background.
    """

    def __init__(self, annotations: Path, root: Path | None = None, masks: bool = False) -> None:
        if not isinstance(masks, bool):
            raise TypeError(f"masks must be True or False, not {masks!r}")
        self.annotations = _location("annotations", annotations)
        self.root, self.masks = None if root is None else _location("root", root), masks


class Yolo(_Described):
    """Images with a text file of boxes or polygons for each, as a source.

    Args:
        data: A `data.yaml`, or a folder or zip.
        split: "train", "val" or another that it has. By default all.
    """

    def __init__(self, data: Path, split: str | None = None) -> None:
        self.data, self.split = _location("data", data), _split(split)


class Voc(_Described):
    """Images with a Pascal VOC XML file for each, as a source.

    Args:
        folder: A folder or zip that holds both, side by side or in folders of their own.
        split: The name of a list in `ImageSets`, or of a sub-folder. By default all.
    """

    def __init__(self, folder: Path, split: str | None = None) -> None:
        self.folder, self.split = _location("folder", folder), _split(split)


Annotated = Coco | Yolo | Voc


class Objects:
    """One image's objects, as a value in an iterable source or in `update`.

    Args:
        boxes: (n, 4), in the pixels of the upright image.
        labels: A class name or id for each.
        format: "xyxy", "xywh" or "cxcywh". torchvision's `BoundingBoxes` know their own.
        **attributes: One number for each, such as `iscrowd=` or `scores=`.
    """

    def __init__(self, boxes: Any, labels: Any, format: str = "xyxy", **attributes: Any) -> None:
        own = str(getattr(getattr(boxes, "format", None), "name", format)).lower()
        if format not in ("xyxy", own):
            raise ValueError(f"format={format!r}, but the boxes say that theirs is {own!r}")
        corners = _numbers("boxes", boxes)
        if corners.size and (corners.ndim != 2 or corners.shape[1] != 4):
            raise ValueError(f"boxes must have the shape (n, 4), not {corners.shape}")
        count = corners.size // 4
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        if not isinstance(labels, list | tuple) or len(labels) != count:
            raise ValueError(f"labels must have a name or id for each of the {count} boxes, not {labels!r:.80}")
        if not all(isinstance(label, str) for label in labels):
            ids = _numbers("labels", labels)
            if ids.ndim != 1 or (ids % 1 != 0).any():
                raise ValueError(f"labels must be all names or all whole numbers, not {labels!r:.80}")
        arrays = {key: _numbers(key, values) for key, values in attributes.items()}
        for key, values in arrays.items():
            if values.shape != (count,):
                raise ValueError(f"{key} must have one number for each of the {count} boxes, not {values.shape}")
        self._annotations = Annotations.of(corners, labels, one_of("format", own, FORMATS), attributes=arrays)

    def __repr__(self) -> str:
        return f"<tilestream.Objects: {len(self._annotations.boxes):,} boxes>"


def _numbers(argument: str, values: Any) -> np.ndarray:
    try:
        array = np.array(values.tolist() if hasattr(values, "detach") else values)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{argument} must be numbers, not {values!r:.80}")
    return array
