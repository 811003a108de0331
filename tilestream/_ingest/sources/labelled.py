"""What the readers of annotation files share."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilestream._format.manifest import Categories
from tilestream._ingest.annotations import Annotations
from tilestream._ingest.decoding.files import File
from tilestream._ingest.records import Record, Source, digest
from tilestream._ingest.sources import lookup
from tilestream._ingest.sources.fingerprint import file_source
from tilestream._ingest.sources.places import Places, is_web, protocol
from tilestream._ingest.sources.text import decoded
from tilestream._ingest.sources.trees import Tree

_ON_A_DRIVE = re.compile("[A-Za-z]:/")
_SPLITS = {"val": ("val", "valid", "validation"), "train": ("train", "training"), "test": ("test", "testing")}


@dataclass
class Entry:
    """One image, with its objects or the reason why it cannot be ingested."""

    path: str
    image: File | None = None
    objects: Annotations | None = None
    problem: str | None = None
    mask: Any = None
    values: dict[str, Any] = field(default_factory=dict)


@dataclass
class Labelled:
    entries: list[Entry]
    classes: Categories | None
    """Those that the files declare, in the order of their ids."""
    notes: list[str]

    def as_source(self) -> Source:
        def records() -> Iterator[Record]:
            for entry in self.entries:
                images = ({"images": entry.image} if entry.image else {}) | (
                    {"masks": entry.mask} if entry.mask else {}
                )
                values = {"objects": entry.objects, **entry.values, "paths": entry.path}
                name, weight = (entry.image.name, entry.image.size) if entry.image else (entry.path, 0)
                yield Record(name, images, values, weight, problem=entry.problem)

        source = file_source(records, self.notes)
        declared = {"objects": self.classes} if self.classes else {}
        names = {field: list(own) for field, own in declared.items()}
        return replace(source, object_classes=declared, fingerprint=digest(source.fingerprint, names))


def text_of(file: File) -> str:
    return decoded(file.read(), file.name).text


def number(text: str) -> float:
    """With a decimal point or comma."""
    return float(text.strip().replace(",", ".").replace("\u2212", "-"))


def parent(location: str) -> str | None:
    """Of a file or folder, with a final slash. None at the top of a disk or bucket."""
    location = (location.partition("?")[0] if is_web(location) else location).rstrip("/")
    if protocol(location) is None:
        folder = posixpath.normpath(posixpath.join(location, ".."))
        return None if not location else folder.rstrip("/") + "/"
    return location.rpartition("/")[0] + "/" if location.count("/") > 2 else None


def spellings(split: str) -> tuple[str, ...]:
    return next((names for names in _SPLITS.values() if split.casefold() in names), (split.casefold(),))


def in_split(path: str, split: str) -> bool:
    return any(folder in spellings(split) for folder in path.casefold().split("/")[:-1])


def _same_split(name: str, path: str) -> bool:
    stated, found = ({split for split in _SPLITS if in_split(own, split)} for own in (name, path))
    return not stated or not found or bool(stated & found)


def locate(names: list[str], roots: Sequence[Tree], places: Places, hint: str = "") -> tuple[list[list[File]], Tree]:
    """As `lookup.find_all`, in the first root that has any. Names from another machine lose their leading folders.

    Of namesakes, one counts whose folder is named in `hint`, as "val2017" is in "instances_val2017.json".
    """
    for root in roots if names else ():
        own = names
        while not any(found := lookup.find_all(own, root, places, False)) and any("/" in name for name in own):
            own = [name.partition("/")[2] or name.strip("/") for name in own]
        if any(found):
            foreign = [n for n, name in enumerate(own) if not found[n] and _ON_A_DRIVE.match(name)]
            for n, files in zip(foreign, locate([own[n] for n in foreign], [root], places)[0], strict=True):
                found[n] = files
            found = [[f for f in files if _same_split(name, f.path)] for name, files in zip(names, found, strict=True)]
            named = [[f for f in files if "/" in f.path and f.path.split("/")[-2] in hint] for files in found]
            return [chosen if len(chosen) == 1 else files for chosen, files in zip(named, found, strict=True)], root
    return [[] for _ in names], roots[0]
