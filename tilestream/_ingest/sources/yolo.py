"""Reading YOLO's label files, and the `data.yaml` that names their classes and splits."""

import os
import posixpath
import re
from typing import Any

import numpy as np
import yaml

from tilestream._common import counted
from tilestream._ingest.annotations import Annotations, to_corners
from tilestream._ingest.decoding.files import File
from tilestream._ingest.decoding.formats import extension
from tilestream._ingest.sources import labelled, lookup
from tilestream._ingest.sources.annotated import Yolo
from tilestream._ingest.sources.labelled import Entry, Labelled
from tilestream._ingest.sources.places import Places, protocol, shown
from tilestream._ingest.sources.search import images_in, walk
from tilestream._ingest.sources.threads import overlapped
from tilestream._ingest.sources.trees import Tree
from tilestream.errors import MissingError, SourceError

YAML = (".yaml", ".yml")
_SPLITS = ("train", "val", "valid", "test")
_FARTHEST_POINT = 1.5
_NO_LABELS = re.compile(r"(.*/)?(classes|train|val|valid|test|readme.*|license.*)\.txt", re.IGNORECASE)


def read(yolo: Yolo, places: Places) -> Labelled:
    given = places.find(yolo.data)
    if given is None:
        raise MissingError(f"data {shown(yolo.data)!r} does not exist{places.hint(yolo.data)}")
    from_yaml = isinstance(given, File) and extension(given.path) in YAML
    if isinstance(given, File) and from_yaml:
        config, name = _config(given), given.name
        tree, config = _around_splits(_root(config, labelled.parent(yolo.data) or "", places), config, yolo, places)
    else:
        tree, config, name = places.tree(yolo.data, "data"), {}, ""
    found = walk(tree, places)
    files, notes = {file.path: file for file in found.files}, list(found.notes)
    if not from_yaml:
        config, name = _config_in(found.files, yolo.data, places)
    images = images_in(found).files
    listed = [key for key in _SPLITS if config.get(key)]
    if from_yaml and listed:
        images = _listed(config, [yolo.split] if yolo.split else listed, images, files, name)
    elif yolo.split:
        lists = [
            path
            for path in files
            if posixpath.basename(path).casefold().removesuffix(".txt") in labelled.spellings(yolo.split)
        ]
        inside = [image for image in images if labelled.in_split(image.path, yolo.split)]
        images = inside or (_listed({yolo.split: lists}, [yolo.split], images, files, name) if lists else [])
    if not images:
        raise SourceError(f"{tree.name} holds no images" + (f" of split={yolo.split!r}" if yolo.split else ""))
    splits = [key for key in ("train", "val", "test") if any(labelled.in_split(image.path, key) for image in images)]
    notes += [f"Took the splits {splits} together; for one of them, pass split=."] if len(splits) > 1 else []
    labels = _label_files(images, files, tree, places)
    taken = {file.name for file in labels if file}
    if not taken and not (from_yaml and yolo.split == "test"):
        raise SourceError(f"no image in {tree.name} has a label file, such as labels/a.txt for images/a.jpg")
    folders = {posixpath.dirname(own) for own in taken}
    texts = (f for f in found.files if extension(f.path) == ".txt" and not _NO_LABELS.fullmatch(f.path))
    if strays := [f.name for f in texts if f.name not in taken and posixpath.dirname(f.name) in folders]:
        notes.append(f"Ignored {counted(len(strays), 'label file')} with no chosen image, such as {strays[0]}.")
    notes += [f"{counted(labels.count(None), 'image')} had no label file, and so no objects."] if None in labels else []
    names = _names(config, name)

    def entry(pair: tuple[File, File | None]) -> Entry:
        try:
            return Entry(pair[0].path, pair[0], _objects(pair[1], names, name, "kpt_shape" in config))
        except SourceError as error:
            return Entry(pair[0].path, pair[0], problem=str(error))

    return Labelled(
        list(overlapped(entry, zip(images, labels, strict=True), tree.remote)), dict.fromkeys(names or ()), notes
    )


def _config(file: File) -> dict[str, Any]:
    """Every scalar stays text, or a class named "no" would be False."""
    try:
        content = yaml.load(labelled.text_of(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SourceError(f"{file.name} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise SourceError(f"{file.name} must have keys such as 'names', 'train' and 'val'")
    return {key.casefold(): value for key, value in content.items() if value not in ("", "null", "~", "None")}


def _config_in(files: list[File], location: str, places: Places) -> tuple[dict[str, Any], str]:
    """What names the classes of a folder, and that file's name. A split's folder may have it up to two above."""
    above, folders = labelled.parent(location), list[Tree]()
    while len(folders) < 2 and above and re.search(r"(^|/)(images|train|val|valid|test)/?$", location, re.IGNORECASE):
        folders.append(places.tree(above, "data"))
        location, above = above, labelled.parent(above)
    for group in (files, *(folder.list("").files for folder in folders)):
        group = sorted(group, key=lambda file: (file.path.count("/"), "data" not in file.path))
        for file in (file for file in group if extension(file.path) in YAML):
            if re.search(r"^names\s*:", labelled.text_of(file), re.MULTILINE | re.IGNORECASE):
                return _config(file), file.name
        for file in group:
            if (
                extension(file.path) in (".names", ".labels")
                or posixpath.basename(file.path).casefold() == "classes.txt"
            ):
                return {"names": [line for line in labelled.text_of(file).splitlines() if line.strip()]}, file.name
    return {}, ""


def _root(config: dict[str, Any], folder: str, places: Places) -> str:
    """`path` is often another machine's, and then the file's own folder is meant."""
    path = lookup.cleaned(config["path"]) if isinstance(config.get("path"), str) else ""
    return stated + "/" if path and isinstance(places.find(stated := _joined(folder, path)), Tree) else folder


def _joined(folder: str, path: str) -> str:
    while path.startswith("../") and not lookup.is_outside(path):
        folder, path = labelled.parent(folder or ".") or folder, path[3:]
    return (path if lookup.is_outside(path) else folder + path).rstrip("/")


def _around_splits(root: str, config: dict[str, Any], yolo: Yolo, places: Places) -> tuple[Tree, dict[str, Any]]:
    """The root or, if splits exist outside it, the folder that holds them all, with their paths from there."""
    wanted = (yolo.split, *labelled.spellings(yolo.split)) if yolo.split else _SPLITS
    given = {key: own if isinstance(own, list) else [own] for key, own in config.items() if key in wanted}
    paths = {own: lookup.cleaned(own) for entries in given.values() for own in entries if isinstance(own, str)}
    found = {own: at for own, path in paths.items() if (at := places.find(_joined(root, path))) is not None}
    tree = places.tree(root, "data")
    names = {own: at.root.shown if isinstance(at, Tree) else at.name for own, at in found.items()}
    if all(name.startswith(tree.root.shown) and "/../" not in name for name in names.values()):
        return tree, config
    located = {own: _joined(root, paths[own]) for own in found}
    located = {own: at if protocol(at) else os.path.abspath(os.path.expanduser(at)) for own, at in located.items()}
    common = labelled.parent(next(iter(located.values())))
    while common and not all(at.startswith(common) for at in located.values()):
        common = labelled.parent(common)
    if common in (None, "/"):
        raise SourceError(f"the splits of {shown(yolo.data)} lie far apart; ingest one at a time, with split=")
    moved = {own: at.removeprefix(common or "") for own, at in located.items()}
    splits = {key: [moved.get(str(own), own) for own in entries] for key, entries in given.items()}
    return places.tree(common or "", "data"), config | splits


def _names(config: dict[str, Any], source: str) -> list[str] | None:
    names = config.get("names")
    if isinstance(names, dict):
        if sorted(names, key=lambda key: (len(key), key)) != list(map(str, range(len(names)))):
            raise SourceError(f"the ids under 'names' in {source} must count up from 0, not {list(names)!r:.80}")
        names = [names[str(number)] for number in range(len(names))]
    if names is None:
        return None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SourceError(f"'names' in {source} must be a list of class names")
    names = [name.strip() for name in names]
    first = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if first[name] == number else f"{name} ({number})" for number, name in enumerate(names)]


def _listed(
    config: dict[str, Any], splits: list[str], images: list[File], files: dict[str, File], source: str
) -> list[File]:
    """The images of some splits, each of which names folders or lists of files."""
    by_path, chosen = {image.path: image for image in images}, set()
    folders = {path[:at] for path in by_path for at, letter in enumerate(path) if letter == "/"} | {"."}
    for split in splits:
        given = next((config[key] for key in (split, *labelled.spellings(split)) if key in config), None)
        if given is None:
            raise SourceError(f"split={split!r} is not in {source}, which has {[k for k in _SPLITS if k in config]}")
        for entry in given if isinstance(given, list) else [given]:
            path = _known_end(entry, folders | files.keys()) if isinstance(entry, str) else None
            if path is None and split == "test" and len(splits) > 1:  # Roboflow names it even if there is none
                continue
            if path is None:
                raise SourceError(f"{entry!r:.200}, the {split!r} of {source}, is not there, or holds no images")
            if path in folders:
                chosen |= {own for own in by_path if path == "." or own.startswith(f"{path}/")}
                continue
            for number, line in enumerate(labelled.text_of(files[path]).splitlines(), 1):
                if line.strip():
                    own = _known_end(posixpath.join(posixpath.dirname(path), line.strip()), by_path)
                    if own is None:
                        raise SourceError(f"{line.strip()!r}, on line {number} of {files[path].name}, does not exist")
                    chosen.add(own)
    return [image for image in images if image.path in chosen]


def _known_end(path: str, known: Any) -> str | None:
    """The longest end of a path that is known, since its start may be another machine's, or "../"."""
    steps = lookup.cleaned(path).split("/")
    return next((own for start in range(len(steps)) if (own := "/".join(steps[start:])) in known), None)


def _label_files(images: list[File], files: dict[str, File], tree: Tree, places: Places) -> list[File | None]:
    """In "labels" for the last "images" in its path, beside it, or in a folder "labels" beside it or its folder."""
    texts = {path.casefold(): file for path, file in files.items() if extension(path) == ".txt"}

    def in_labels(path: str) -> str:
        return re.sub(r"^(.*/|)(images|JPEGImages)/", r"\1labels/", path, count=1, flags=re.IGNORECASE)

    def find(image: File) -> File | None:
        own = posixpath.splitext(image.path)[0] + ".txt"
        folder, name = posixpath.split(own)
        options = [
            in_labels(own),
            own,
            *(posixpath.join(at, "labels", name) for at in (folder, posixpath.dirname(folder))),
        ]
        if file := next((texts[path.casefold()] for path in options if path.casefold() in texts), None):
            return file
        outside = in_labels(tree.root.shown + own)  # the source may be the folder of images itself
        return places.file(outside) if not outside.startswith(tree.root.shown) else None

    return list(overlapped(find, images, tree.remote))


def _objects(file: File | None, names: list[str] | None, source: str, with_points: bool) -> Annotations:
    """A line is a class and a box or a polygon, and perhaps a score. A polygon counts as the box around it."""
    ids, boxes, scores, lines = [], [], [], []
    for line, text in enumerate(labelled.text_of(file).splitlines() if file else (), 1):
        words = text.replace('"', " ").replace(";", " ").split()
        if len(words) < 5 or all(word.endswith(",") for word in words[:-1]):  # else commas are decimal
            words = " ".join(words).replace(",", " ").split()
        if not words or words[0].startswith("#"):
            continue
        assert file is not None
        where = f"line {line} of {file.name}"
        try:
            label, *values = map(labelled.number, words[:5] if with_points else words)
        except ValueError:
            values = []
        if len(values) < 4 or not label.is_integer():
            raise SourceError(f"{where} is {text.strip()!r:.80}, and not a class id with x, y, width and height")
        if not 0 <= label < (len(names) if names is not None else 2**31):
            known = f", but {source} names {counted(len(names), 'class', 'classes')}" if names is not None else ""
            raise SourceError(f"{where} has the class id {label:g}{known}")
        scores.append(values.pop() if len(values) % 2 else None)
        if len(values) > 4:
            if max(map(abs, values)) > _FARTHEST_POINT:
                raise SourceError(
                    f"{where} is no box, and no polygon with shares from 0 to 1. Key points need kpt_shape in data.yaml"
                )
            xs, ys = values[::2], values[1::2]
            values = [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
        ids.append(int(label))
        boxes.append(values)
        lines.append(line)
    scored = {"scores": np.array([1 if own is None else own for own in scores])} if any(scores) else {}
    corners = to_corners(np.array(boxes, np.float64).reshape(-1, 4), "cxcywh")
    return Annotations(
        corners, names, np.array(ids, np.int64), scored, file.name if file else "", lines, "line", relative=True
    )
