"""Reading a COCO file."""

import json
import posixpath
import re
from collections import defaultdict
from itertools import compress
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from tilestream._common import counted, warn
from tilestream._format.manifest import Categories
from tilestream._format.objects import default_of
from tilestream._ingest.annotations import Annotations, to_corners, turned
from tilestream._ingest.readers.files import File
from tilestream._ingest.sources import lookup
from tilestream._ingest.sources.annotations import labelled
from tilestream._ingest.sources.annotations.annotated import Coco
from tilestream._ingest.sources.annotations.drawn import DrawnMask, rle_library
from tilestream._ingest.sources.annotations.labelled import Entry, Labelled
from tilestream._ingest.sources.places import Places, shown
from tilestream._ingest.sources.tables.table import is_coco
from tilestream.errors import MissingError, SourceError

RENAMED = {"score": "scores"}
"""Attributes that detectors name otherwise."""
AS_LISTED = {"class_order": "as listed"}
"""The "info" of an export, whose category ids need not follow the order of its classes."""
_URL = "named by its URL"
_OWN_KEYS = frozenset({"id", "image_id", "category_id", "bbox", "area"})
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, OverflowError, AttributeError)


def read(coco: Coco, places: Places) -> Labelled:
    file = places.file(coco.annotations)
    if file is None:
        raise MissingError(f"the COCO file {shown(coco.annotations)!r} is not a file{places.hint(coco.annotations)}")
    if coco.masks:
        rle_library()
    found = parse(file, coco.masks)
    folder = labelled.parent(coco.annotations) or ""
    beside = re.search(r"(annotations?|(?<![a-z])ann(s|os?|ots?)?)([-_][^/]*|\d*)/$", folder, re.IGNORECASE)
    locations = [coco.root] if coco.root else [folder, labelled.parent(folder) if beside else None]
    roots = [places.tree(own, "root") for own in locations if own is not None]
    names = [entry.path for entry in found.entries]
    matches, root = labelled.locate(names, roots, places, file.name)
    if not any(matches) and all(entry.from_url for entry in found.entries):  # LVIS's own tool puts all in one folder
        apart = (lookup.other_split(name.split("/"), root.name.split("/")[-1:]) for name in names)
        bare = ["" if other else posixpath.basename(name) for name, other in zip(names, apart, strict=True)]
        matches = lookup.as_named(bare, root, places)
    # "instances_val2017.json" goes with the folder "val2017", so a namesake in another one is no candidate.
    folders = [
        [labelled.place(own.path.removesuffix(name)).rpartition("/")[2] for own in files]
        for name, files in zip(names, matches, strict=True)
    ]
    for spell in (str, labelled.plain):
        words = {spell(word) for word in lookup.words(file.name, root.name) if word}
        if any(map(any, named := [[spell(folder) in words for folder in own] for own in folders])):
            matches = [list(compress(*own)) for own in zip(matches, named, strict=True)]
            break
    for entry, files in zip(found.entries, matches, strict=True):
        where = f"image {entry.values['image_id']} of {file.name}"
        entry.problem = lookup.why_not(entry.path, files, root, where) or entry.problem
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
    for image in content["images"]:
        if isinstance(image, dict) and image.get("coco_url") and not image.get("file_name"):  # as in LVIS
            image |= {"file_name": "/".join(urlsplit(str(image["coco_url"])).path.split("/")[1:][-2:]), _URL: True}
    images, annotations = _by_id(content["images"], "image", "file_name", file.name), content.get("annotations") or []
    if not images:
        raise SourceError(f"{file.name} lists no images")
    classes, by_image = _classes(content, file.name), defaultdict(list)
    names, labels = list(classes), {_key(own): number for number, own in enumerate(classes.values())}
    for number, annotation in enumerate(annotations):
        if not isinstance(annotation, dict) or "image_id" not in annotation:
            raise SourceError(f"entry {number} of 'annotations' in {file.name} has no 'image_id'")
        by_image[_key(annotation["image_id"])].append(annotation)
        annotation.setdefault("id", f"number {number}")
    if orphans := [own for key, group in by_image.items() if key not in images for own in group]:
        warn(
            f"{file.name} has {counted(len(orphans), 'annotation')} of images that it does not list, which are left "
            f"out. The first is annotation {orphans[0]['id']}, of image {orphans[0]['image_id']!r}"
        )
    attributes, left_out = _attributes(annotations, masks)
    entries, whole = [], all(key.isdecimal() and len(key) < 19 and str(int(key)) == key for key in images)
    for key, image in images.items():
        entry = Entry(lookup.cleaned(image["file_name"]), values={"image_id": int(key) if whole else key})
        entry.from_url, entry.cells = _URL in image, {"image_id": key}
        entries.append(entry)
        try:
            entry.objects = _objects(by_image[key], image, labels, names, attributes, file.name)
            entry.mask = DrawnMask(entry.objects, [own.get("segmentation") for own in by_image[key]]) if masks else None
        except SourceError as error:
            entry.problem = str(error)
    hint = " For segmentations, pass masks=True." * ("segmentation" in left_out)
    return Labelled(entries, classes, [f"Left out the annotations' {left_out}.{hint}"] if left_out else [])


def _classes(content: dict[str, Any], source: str) -> Categories:
    """Of namesakes, all but one get their id added. Roboflow's unused root has the supercategory "none"."""
    found = _by_id(content.get("categories") or [], "category", "name", source)
    if content.get("info") != AS_LISTED and all(key.lstrip("-").isdecimal() for key in found):
        found = {key: found[key] for key in sorted(found, key=int)}
    names = {key: str(own["name"]).strip() for key, own in found.items()}
    plain = {names[key]: key for key in sorted(found, key=lambda k: found[k].get("supercategory") == "none")[::-1]}
    return {name if plain[name] == key else f"{name} ({key})": _id(found[key]["id"]) for key, name in names.items()}


def _key(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(_id(value)).strip()


def _id(value: Any) -> int | str:
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else str(value)


def _by_id(entries: Any, kind: str, wanted: str, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or entry.get("id") is None or entry.get(wanted) is None:
            raise SourceError(f"{kind} number {number} of {name} needs an 'id' and a {wanted!r}, but is {entry!r:.80}")
        if found.setdefault(_key(entry["id"]), entry) is not entry:
            raise SourceError(f"{name} has the {kind} id {entry['id']} twice; each must be another")
    return found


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
            if not annotation.get("segmentation") and (angle := _rotation(annotation)):
                annotation["segmentation"] = [turned((x, y, x + width, y + height), angle).ravel().tolist()]
                x, y, width, height = _around(annotation["segmentation"])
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


def _rotation(annotation: dict[str, Any]) -> float:
    """CVAT has it among the "attributes", and FiftyOne beside them."""
    own = annotation.get("attributes")
    return float((own if isinstance(own, dict) and "rotation" in own else annotation).get("rotation") or 0)


def _around(polygons: Any) -> tuple[float, ...]:
    points = np.concatenate([np.array(own, float).reshape(-1, 2) for own in polygons])
    return (*points.min(axis=0), *np.ptp(points, axis=0))
