"""The notes from which an unfinished ingest resumes, and the removal of what no commit refers to.

Every top-level folder that tilestream writes carries the generation that it was written for. Once that generation is
committed, no writer for it can commit any more, so the folders that the manifest does not name are garbage.
"""

import hashlib
import re
import secrets

from .._format import zarr_metadata
from .._format.manifest import Manifest, Root
from .._storage import Store
from ..errors import ConflictError
from .receipt import Receipt

_OWN_FOLDER = re.compile(r"(?:tiles|table|pending)-(\d+)-[0-9a-f]{16}")


def digest(*things: object) -> str:
    return hashlib.blake2b(repr(things).encode(errors="backslashreplace"), digest_size=8).hexdigest()


def new_folder(kind: str, generation: int) -> str:
    return f"{kind}-{generation}-{secrets.token_hex(8)}"


class Journal:
    """Gives each job a folder for its parts: the same as in an earlier run, as long as the content is the same."""

    def __init__(self, store: Store, generation: int, call: str) -> None:
        self._store, self._generation = store, generation
        self._notes = f"pending-{generation}-{call}"
        self._earlier = set(store.children(self._notes))
        self._folder = self._name_folder("folder")
        self.folders = {self._notes, self._folder}

    def place(self, first_row: int, content: str | None) -> tuple[str, str, Receipt | None]:
        """A job's folder, the key for its receipt, and the receipt if an earlier run finished it.

        `content` identifies the job's images where the call's fingerprint does not. An iterable can yield other
        images when it runs again, and those must not go under keys that were written with the earlier ones.
        """
        while content and self._claim(f"{self._folder}-{first_row}-content", content) != content:
            self._folder = self._name_folder(f"folder-{digest(self._folder, first_row, content)}")
            self.folders.add(self._folder)
        name = f"{self._folder}-{first_row}-receipt"
        key = f"{self._notes}/{name}"
        found = self._store.read_versioned(key) if name in self._earlier else None
        return self._folder, key, Receipt.decode(found[0]) if found else None

    def _name_folder(self, note: str) -> str:
        folder = self._claim(note, new_folder("tiles", self._generation))
        if not _OWN_FOLDER.fullmatch(folder):
            raise ConflictError(f"{self._store.describe(self._notes)} is damaged; delete it to start the ingest afresh")
        return folder

    def _claim(self, name: str, value: str) -> str:
        """Set a note unless it is set, and return what it holds."""
        key = f"{self._notes}/{name}"
        try:
            self._store.swap(key, value.encode(), None)
        except ConflictError:
            found = self._store.read_versioned(key)
            if found is None:
                raise
            return found[0].decode(errors="replace")
        return value


def check_destination(store: Store, root: Root) -> None:
    """Refuse to start a store among other people's files."""
    if root.manifest is not None:
        return
    names = store.children()
    others = [n for n in names if n != zarr_metadata.NAME and not n.startswith(".") and not _OWN_FOLDER.fullmatch(n)]
    if root.document.get("node_type", "group") != "group":
        others.append(zarr_metadata.NAME)
    if others and not any(map(_OWN_FOLDER.fullmatch, names)):
        raise ConflictError(
            f"{store.url} is not a tilestream store and is not empty (it holds {others[0]!r}); "
            "choose a new or empty destination"
        )


def sweep(store: Store, manifest: Manifest) -> None:
    """Delete the folders of overwritten datasets, and of ingests that can no longer commit."""
    kept = {folder for segment in manifest.segments for folder in segment.folders}
    for name in store.children():
        match = _OWN_FOLDER.fullmatch(name)
        if match and int(match[1]) <= manifest.generation and name not in kept:
            store.delete_tree(name)
