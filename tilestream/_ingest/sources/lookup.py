"""Find the files that a manifest names."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from typing import Any

from tilestream._ingest.decoding.files import File
from tilestream._ingest.decoding.formats import named_as_image
from tilestream._ingest.sources.places import Places, is_file_url, is_web, protocol, shown
from tilestream._ingest.sources.search import walk
from tilestream._ingest.sources.threads import overlapped
from tilestream._ingest.sources.trees import Tree
from tilestream.errors import SourceError

Index = dict[str, list[File]]


def cleaned(cell: Any) -> str:
    """A cell as a path with forward slashes; empty if it has none."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)  # pandas turns ids into floats when one is missing.
    text = str(cell).strip()
    return text if not text or protocol(text) or is_file_url(text) else posixpath.normpath(text.replace("\\", "/"))


def is_outside(name: str) -> bool:
    return name.startswith(("/", "~/", "file:")) or protocol(name) is not None


def find_all(names: list[str], root: Tree, places: Places, arrays: bool) -> list[list[File]]:
    """For each name, the files that it could mean. With `arrays`, the extension that a name lacks may be .npy."""
    if root.remote and is_web(root.root.prefix):  # A web server need not list its folders.
        names = [name if not name or is_outside(name) else root.root.prefix + name for name in names]
    indexes: dict[str, Index] = {}
    folders = {posixpath.dirname(name) for name in names if name and not is_outside(name)}
    indexes.update(zip(folders, overlapped(lambda folder: _list(root, folder), folders, root.remote), strict=True))

    def find(name: str) -> list[File]:
        if not is_outside(name):
            return _look_up(indexes.get(posixpath.dirname(name), {}), posixpath.basename(name), arrays)
        file = places.file(name)
        if file is None and protocol(name) is None and (folder := posixpath.dirname(name)):
            if folder not in indexes:
                tree = places.find(folder)
                indexes[folder] = _list(tree, "") if isinstance(tree, Tree) else {}
            return _look_up(indexes[folder], posixpath.basename(name), arrays)
        return [file] if file else []

    found = list(overlapped(find, names, any(protocol(name) for name in names[:1])))
    if any(found) or not folders:
        return found
    # The files are further down, as when a zip wraps them in a folder. Searching only when no name at all fits keeps
    # a file that is merely missing from being replaced by a namesake.
    index = _index(walk(root, places).files)
    return [
        [file for file in _look_up(index, posixpath.basename(name), arrays) if _lies_in(file, posixpath.dirname(name))]
        for name in names
    ]


def why_not(name: str, files: list[File], root: Tree, where: str) -> str | None:
    if not name:
        return f"{where} names no file"
    if len(files) > 1:
        return f"{name!r} on {where} could be {files[0].name} or {files[1].name}; give more of its path, or set root="
    if files:
        return None
    if is_outside(name):
        return f"{shown(name)} does not exist; it is named on {where}"
    return f"{root.root.shown}{name} does not exist; it is named on {where}. If the files are elsewhere, set root="


def _list(root: Tree, folder: str) -> Index:
    try:
        return _index(root.list(folder + "/" if folder else "").files)
    except (SourceError, ValueError) as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return {}


def _index(files: list[File]) -> Index:
    """By name, and for images also by "stem/", which no name can be."""
    index = defaultdict(list)
    for file in files:
        name = composed(posixpath.basename(file.path))
        index[name].append(file)
        if named_as_image(name):
            index[os.path.splitext(name)[0] + "/"].append(file)
    return index


def _look_up(index: Index, name: str, arrays: bool) -> list[File]:
    name = composed(name)
    files = index.get(name) or index.get(name + "/") or (index.get(name + ".npy") if arrays else None)
    return sorted(files or (), key=lambda file: file.path)


def _lies_in(file: File, folder: str) -> bool:
    return not folder or composed("/" + posixpath.dirname(file.path)).endswith("/" + composed(folder))


def composed(name: str) -> str:
    """macOS writes the accents in file names as characters of their own."""
    return unicodedata.normalize("NFC", name)
