"""Reading Pascal VOC's XML files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from tilestream._common import counted
from tilestream._ingest.annotations import Annotations
from tilestream._ingest.decoding.files import File
from tilestream._ingest.decoding.formats import extension
from tilestream._ingest.sources import labelled, lookup
from tilestream._ingest.sources.annotated import Voc
from tilestream._ingest.sources.labelled import Entry, Labelled
from tilestream._ingest.sources.places import Places
from tilestream._ingest.sources.search import images_in, walk
from tilestream._ingest.sources.threads import overlapped
from tilestream.errors import SourceError

_FLAGS = ("difficult", "truncated", "occluded")
_SIDES = ("xmin", "ymin", "xmax", "ymax")


def read(voc: Voc, places: Places) -> Labelled:
    found = walk(tree := places.tree(voc.folder, "folder"), places)
    files = [f for f in found.files if extension(f.path) == ".xml" and not f.path.casefold().endswith(".aux.xml")]
    images = [
        f for f in images_in(found).files if not f.path.rpartition("/")[0].rpartition("/")[2].startswith("Segmentation")
    ]
    if not files or not images:
        raise SourceError(
            f"{tree.name} holds no {'images' if files else 'XML files'}; pass the folder above both, such as the one "
            "with Annotations and JPEGImages"
        )
    by_stem = defaultdict(list)
    for image in images:
        by_stem[_stem(image.path)].append(image)
    entries: dict[str, Entry] = {}
    notes, strays = list(found.notes), []
    for file, (named, objects) in zip(files, overlapped(_parsed, files, tree.remote), strict=True):
        if objects is None:
            strays.append(file.name)
            continue
        entry = _paired(file, named, by_stem.get(_stem(file.path)) or by_stem.get(_stem(named), []))
        if isinstance(objects, str):
            entry.problem = objects
        else:
            entry.objects = objects
        if (other := entries.setdefault(entry.path, entry)) is not entry:
            earlier = other.objects.source if other.objects else "another file"
            other.problem = f"{entry.path} has two annotation files, {earlier} and {file.name}; remove one"
    if not entries:
        raise SourceError(f"none of the XML files in {tree.name} is Pascal VOC's, whose root is <annotation>")
    notes += [f"Ignored {counted(len(strays), 'XML file')} of another kind, such as {strays[0]}."] if strays else []
    folders = {posixpath.dirname(path) for path in entries}
    for image in images:  # but not those in folders that no annotation refers to
        if posixpath.dirname(image.path) in folders and image.path not in entries:
            entries[image.path] = Entry(image.path, image, _objects([], "", None))
    if left_out := sum(image.path not in entries for image in images):
        notes.append(f"Ignored {counted(left_out, 'image')} in folders that no XML file refers to.")
    every = sorted(entries.values(), key=lambda entry: entry.path.replace("/", "\0"))
    classes = dict.fromkeys(sorted({name for entry in every if entry.objects for name in entry.objects.names or ()}))
    return Labelled(_in_split(every, voc.split, found.files, tree.name) if voc.split else every, classes, notes)


def _stem(path: str) -> str:
    return lookup.composed(posixpath.splitext(posixpath.basename(path))[0]).casefold()


def _paired(file: File, named: str, images: list[File]) -> Entry:
    """An image is known by the XML's own name, since <filename> is often out of date. That settles doubts."""

    def nearness(image: File) -> tuple[int, bool]:
        shared = set(image.path.split("/")[:-1]) & set(file.path.split("/")[:-1])
        return len(shared), posixpath.basename(image.path).casefold() == posixpath.basename(named).casefold()

    best = [image for image in images if nearness(image) == max(map(nearness, images))]
    if len(best) == 1:
        return Entry(best[0].path, best[0])
    fault = f"could belong to {best[0].name} or {best[1].name}" if best else f"has no image of its name, nor {named!r}"
    return Entry(file.path, problem=f"{file.name} {fault}")


def _parsed(file: File) -> tuple[str, Annotations | str | None]:
    """The image that it names, and its objects or what is wrong with them. None if it is no annotation."""
    try:
        root = ElementTree.fromstring(labelled.text_of(file).strip() or "<annotation/>")
    except (SyntaxError, ValueError) as error:  # defusedxml can have a ParseError of its own
        return "", f"{file.name} cannot be read as XML ({error})"
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].casefold()
    if root.tag != "annotation":
        return "", None
    named = lookup.cleaned(root.findtext("filename"))
    try:
        return named, _objects(root.findall("object"), file.name, root.find("size"))
    except SourceError as error:
        return named, str(error)


def _objects(elements: Sequence[Element], source: str, size: Element | None) -> Annotations:
    boxes, names = [], []
    for place, element in enumerate(elements, 1):
        try:
            boxes.append([labelled.number(element.findtext(f"bndbox/{side}", "")) for side in _SIDES])
        except ValueError:
            raise SourceError(f"object {place} of {source} needs a <bndbox> with the numbers {_SIDES}") from None
        names.append((element.findtext("name") or "").strip())
        if not names[-1]:
            raise SourceError(f"object {place} of {source} has no <name>")
    try:
        sides = [] if size is None else [(size.findtext(side) or "").strip() or "0" for side in ("height", "width")]
        stated: Any = tuple(int(labelled.number(side)) for side in sides)
    except (ValueError, OverflowError):
        raise SourceError(f"the <size> of {source} is not in numbers") from None
    flags = {
        flag: np.array(
            [(own.findtext(flag) or "").strip().casefold() in ("1", "1.0", "true") for own in elements], np.int64
        )
        for flag in _FLAGS
    }
    places = range(1, len(boxes) + 1)
    return Annotations.of(
        boxes, names, attributes=flags, source=source, places=places, size=stated if stated and all(stated) else None
    )


def _in_split(entries: list[Entry], split: str, files: list[File], name: str) -> list[Entry]:
    lists = [f for f in files if extension(f.path) == ".txt" and _stem(f.path) in labelled.spellings(split)]
    lists = [f for f in lists if "/main/" in f.path.casefold()] or lists
    listed, missing = set(), []
    for file in lists:
        folder = re.split("(?i)imagesets/", file.path)[0] if "imagesets/" in file.path.casefold() else ""
        by_stem = defaultdict(list)
        for entry in (entry for entry in entries if entry.path.startswith(folder)):
            by_stem[_stem(entry.path)].append(entry.path)
        for line in filter(None, map(lookup.cleaned, labelled.text_of(file).splitlines())):
            stems = (_stem(own + end) for own in (line, line.split()[0]) for end in (".", ""))
            if found := next(filter(None, map(by_stem.get, stems)), None):
                listed.update(found)
            else:
                missing.append(Entry(line, problem=f"{file.name} lists {line!r}, which is no annotated image's name"))
    chosen = [e for e in entries if (e.path in listed if lists else labelled.in_split(e.path, split))] + missing
    if not chosen:
        raise SourceError(f"split={split!r} is neither a list in the ImageSets of {name}, nor one of its folders")
    return chosen
