"""Reading a COCO file."""

import json
import posixpath
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from tilestream._common import counted, warn
from tilestream._format.objects import default_of
from tilestream._ingest.annotations import Annotations, to_corners
from tilestream._ingest.decoding.files import File
from tilestream._ingest.drawn import DrawnMask, rle_library
from tilestream._ingest.sources import labelled, lookup
from tilestream._ingest.sources.annotated import Coco
from tilestream._ingest.sources.labelled import Entry, Labelled
from tilestream._ingest.sources.places import Places, shown
from tilestream._ingest.sources.tables import is_coco
from tilestream.errors import MissingError, SourceError

RENAMED = {"score": "scores"}
"""Attributes that detectors name otherwise."""
_OWN_KEYS = frozenset({"id", "image_id", "category_id", "bbox", "area"})
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, OverflowError, AttributeError)


def read(coco: Coco, places: Places) -> Labelled:
    file = places.file(coco.annotations)
    if file is None:
        raise MissingError(f"the COCO file {shown(coco.annotations)!r} is not a file{places.hint(coco.annotations)}")
    if coco.masks:
        rle_library()
    found = parse(file, coco.masks)
    if coco.root is None:
        folder = labelled.parent(coco.annotations) or ""
        # Its parent is searched only as in COCO's own layout, since it might be anything.
        above = labelled.parent(folder) if "ann" in posixpath.basename(folder.rstrip("/")).casefold() else None
        roots = [places.tree(own, "root") for own in (folder, above) if own is not None]
    else:
        roots = [places.tree(coco.root, "root")]
    names = [entry.path for entry in found.entries]
    matches, root = labelled.locate(names, roots, places, posixpath.basename(file.path))
    for entry, files in zip(found.entries, matches, strict=True):
        entry.problem = (
            lookup.why_not(entry.path, files, root, f"image {entry.values['image_id']} of {file.name}") or entry.problem
        )
        if len(files) == 1:
            entry.image, entry.path = files[0], files[0].path if files[0].root is root.root else entry.path
    return found


def parse(file: File, masks: bool = False) -> Labelled:
    """Its entries have the paths that it states, and no images yet."""
    try:
        content = json.loads(labelled.text_of(file))
    except (json.JSONDecodeError, RecursionError) as error:
        raise SourceError(f"{file.name} is not valid JSON: {error}") from error
    if not is_coco(content):
        raise SourceError(
            f"{file.name} is no COCO file, which is an object with 'images', 'annotations' and 'categories'"
        )
    names = _by_id(content.get("categories") or [], "category", "name", file.name)
    paths = _by_id(content["images"], "image", "file_name", file.name)
    if not paths:
        raise SourceError(f"{file.name} lists no images")
    ordered = sorted(names, key=int) if all(key.lstrip("-").isdecimal() for key in names) else names
    classes = {name: number for number, name in enumerate(dict.fromkeys(str(names[key]).strip() for key in ordered))}
    labels, by_image = {key: classes[str(name).strip()] for key, name in names.items()}, defaultdict(list)
    for number, annotation in enumerate(content.get("annotations") or []):
        if not isinstance(annotation, dict) or "image_id" not in annotation:
            raise SourceError(f"entry {number} of 'annotations' in {file.name} has no 'image_id'")
        by_image[_key(annotation["image_id"])].append(annotation)
        annotation.setdefault("id", f"number {number}")
    if orphans := [own for key, group in by_image.items() if key not in paths for own in group]:
        warn(
            f"{file.name} has {counted(len(orphans), 'annotation')} of images that it does not list, which are left "
            f"out. The first is annotation {orphans[0]['id']}, of image {orphans[0]['image_id']!r}"
        )
    attributes, left_out = _attributes(content.get("annotations") or [], masks)
    class_names, entries, whole = (
        list(classes),
        [],
        all(key.isdecimal() and len(key) < 19 and str(int(key)) == key for key in paths),
    )
    for image in content["images"]:
        key = _key(image["id"])
        entry = Entry(lookup.cleaned(image["file_name"]), values={"image_id": int(key) if whole else key})
        try:
            entry.objects = _objects(by_image[key], image, labels, class_names, attributes, file.name)
            entry.mask = DrawnMask(entry.objects, [own.get("segmentation") for own in by_image[key]]) if masks else None
        except SourceError as error:
            entry.problem = str(error)
        entries.append(entry)
    hint = " For segmentations, pass masks=True." * ("segmentation" in left_out)
    return Labelled(
        entries, dict.fromkeys(class_names), [f"Left out the annotations' {left_out}.{hint}"] if left_out else []
    )


def _key(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _by_id(entries: Any, kind: str, wanted: str, name: str) -> dict[str, Any]:
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or entry.get("id") is None or entry.get(wanted) is None:
            raise SourceError(f"{kind} number {number} of {name} needs an 'id' and a {wanted!r}, but is {entry!r:.80}")
    for key, count in Counter(_key(entry["id"]) for entry in entries).most_common(1):
        if count > 1:
            raise SourceError(f"{name} has the {kind} id {key} {count} times; each must be another")
    return {_key(entry["id"]): entry[wanted] for entry in entries}


def _attributes(annotations: list[dict[str, Any]], masks: bool) -> tuple[dict[str, type], list[str]]:
    """The keys that hold numbers, with their type, and those that hold something else."""
    kinds = defaultdict(set)
    for annotation in annotations:
        for key in annotation.keys() - _OWN_KEYS:
            if annotation[key] not in (None, [], {}, ""):
                kinds[key].add(type(annotation[key]))
    numeric: dict[str, type] = {
        key: float if float in kinds[key] and key != "iscrowd" else int
        for key in sorted(kinds)
        if (kinds[key] <= {int, float, bool} and key not in ("boxes", "labels")) or key == "iscrowd"
    }
    return {"iscrowd": int} | numeric, sorted(kinds.keys() - numeric.keys() - ({"segmentation"} if masks else set()))


def _objects(
    annotations: list[dict[str, Any]],
    image: dict[str, Any],
    labels: dict[str, int],
    names: list[str],
    attributes: dict[str, type],
    source: str,
) -> Annotations:
    boxes, own_labels, values = [], [], {key: list[Any]() for key in attributes}
    for annotation in annotations:
        where = f"annotation {annotation['id']} of {source}"
        if (category := _key(annotation.get("category_id"))) not in labels:
            raise SourceError(f"{where} has the category_id {category}, which is not among its 'categories'")
        own_labels.append(labels[category])
        try:
            x, y, width, height = map(float, annotation.get("bbox") or _around(annotation["segmentation"]))
            for key, kind in attributes.items():
                given = annotation.get(key)
                values[key].append(default_of(RENAMED.get(key, key)) if given in (None, "") else kind(given))
        except _MALFORMED:
            raise SourceError(f"{where} needs a 'bbox' of four numbers, but is {annotation!r:.120}") from None
        boxes.append((x, y, width, height))
    try:
        size = int(float(image.get("height") or 0)), int(float(image.get("width") or 0))
    except _MALFORMED:
        raise SourceError(f"image {image['id']} of {source} has a width or height that is no number") from None
    return Annotations(
        to_corners(np.array(boxes, np.float64).reshape(-1, 4), "xywh"),
        names,
        np.array(own_labels, np.int64),
        {RENAMED.get(key, key): np.array(values[key], kind) for key, kind in attributes.items()},
        source,
        [annotation["id"] for annotation in annotations],
        "annotation",
        size if all(size) else None,
    )


def _around(polygons: Any) -> tuple[float, ...]:
    points = np.concatenate([np.array(own, float).reshape(-1, 2) for own in polygons])
    return (*points.min(axis=0), *np.ptp(points, axis=0))
