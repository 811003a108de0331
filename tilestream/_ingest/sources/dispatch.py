"""Tell the forms of `source` apart."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilestream._ingest.decoding.formats import extension
from tilestream._ingest.records import Source
from tilestream._ingest.sources import folders, iterables, manifest_source, matched, tables
from tilestream._ingest.sources.items import is_path
from tilestream._ingest.sources.manifest import Manifest
from tilestream._ingest.sources.places import Places


def dispatch(source: Any, places: Places) -> Source:
    if is_path(source):
        path = os.fspath(source)
        if extension(path.removesuffix(".gz")) not in tables.EXTENSIONS or os.path.isdir(path):
            return folders.from_location(path, places)
        source = Manifest(path)
    elif tables.is_frame(source):
        source = Manifest(source)
    if isinstance(source, Manifest):
        return manifest_source.from_manifest(source, places)
    if isinstance(source, Mapping):
        if any(map(is_path, source.values())):
            return matched.from_folders(source, places)
        return iterables.from_columns(source, places)
    if hasattr(source, "iloc") or (isinstance(source, np.ndarray) and source.dtype.kind in "OU"):
        source = source.tolist()  # A column of paths or of images.
    if isinstance(source, list | tuple | set | frozenset) and source and all(map(is_path, source)):
        paths = list(map(os.fspath, source))
        return folders.from_paths(paths if isinstance(source, list | tuple) else sorted(paths), places)
    return iterables.from_iterable(source, places)
