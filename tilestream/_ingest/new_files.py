"""`mode="append_new"`: leaving out of a source the files whose path the store has."""

import posixpath
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilestream._common import counted
from tilestream._dataset.catalog import Catalog
from tilestream._dataset.view import View
from tilestream._ingest.records import Record, Source, digest
from tilestream.errors import SourceError

_WAY_OUT = "pass mode='append' with only the new samples"


class NewFiles:
    def __init__(self, catalog: Catalog) -> None:
        self._url = catalog.stores[0].url
        if "paths" not in catalog.fields or catalog.kind("paths") != "text":
            raise ValueError(f"mode='append_new' goes by the field 'paths', which {self._url} lacks; {_WAY_OUT}")
        self._stored = {_spelling(path) for paths in catalog.column("paths").blocks() for path in paths}
        self._tried: set[str] = set()
        self._known = 0

    def summary(self) -> str:
        return f"{self._known:,} of the source's {counted(self._known + len(self._tried), 'file')}"

    def was_tried(self, path: str) -> bool:
        return _spelling(path) in self._tried

    def of_source(self, source: Source) -> Source:
        records = self._new_records(source.records)
        if source.fingerprint is None:
            return replace(source, records=records, count=None, weight=None, again=None)
        listed = list(records)
        fingerprint = digest(source.fingerprint, sorted(self._tried))
        weight = sum(record.weight for record in listed)
        return replace(source, records=listed, fingerprint=fingerprint, count=len(listed), weight=weight)

    def of_view(self, view: View) -> View:
        known = "paths" in view.catalog.fields
        paths = view.catalog.values("paths", view.samples(np.arange(len(view)))) if known else [None]
        new = np.array([self._is_new(path, "the dataset") for path in paths], bool)
        self._check_spelling()
        return view.select(new)

    def _new_records(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            unnamed = record.problem and "paths" not in record.values  # `on_error` decides on it
            if unnamed or self._is_new(record.values.get("paths"), record.name):
                yield record
        self._check_spelling()

    def _is_new(self, path: Any, name: str) -> bool:
        if not isinstance(path, str):
            raise SourceError(f"mode='append_new' goes by paths, but {name} has none; {_WAY_OUT}")
        if _spelling(path) in self._stored:
            self._known += 1
            return False
        self._tried.add(_spelling(path))
        return True

    def _check_spelling(self) -> None:
        """The same files, listed from another folder, would all be stored a second time."""
        if self._known:
            return
        for longer, shorter in ((self._tried, self._stored), (self._stored, self._tried)):
            for path in longer:
                tails = (path[at + 1 :] for at, letter in enumerate(path) if letter == "/")
                if tail := next((tail for tail in tails if tail in shorter), None):
                    new, old = (path, tail) if longer is self._tried else (tail, path)
                    raise SourceError(
                        f"no path of the source is in {self._url}, but {new!r} may be the file that it has as {old!r}. "
                        f"Give the source as it was given before or, if these are other files, {_WAY_OUT}"
                    )


def _spelling(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))
