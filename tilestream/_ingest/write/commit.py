"""One atomic change to a store: everything is written under new names, and then the root is replaced."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from tilestream._format.manifest import Retired, Snapshot, folder_of
from tilestream._format.piece import flatten
from tilestream._format.root import read_root, write_root
from tilestream._ingest.write.space import delete, new_folder, still_listed, sweep, unused
from tilestream._ingest.write.table import TableWriter
from tilestream._storage import Store
from tilestream.errors import AccessError, ConflictError

_COMMITS_NAMED = 8


class Commit:
    def __init__(self, store: Store) -> None:
        self.store, self.root = store, read_root(store)
        self.current = self.root.manifest or Snapshot()
        self.generation = self.current.generation + 1
        self._folders: list[str] = []
        self._may_have_landed = False
        self.writer = TableWriter(store, self.own_folder("table"))

    def own_folder(self, kind: str) -> str:
        """A folder that no other writer knows of, and that is deleted if the change fails."""
        self._folders.append(new_folder(kind, self.generation))
        return self._folders[-1]

    def is_based_on(self, opened: Snapshot) -> bool:
        return (opened.fields, opened.ingests) == (self.current.fields, self.current.ingests)

    def require(self, opened: Snapshot) -> None:
        """Positions in a dataset that was opened earlier may mean other samples now."""
        if not self.is_based_on(opened):
            raise ConflictError(
                f"{self.store.url} has been changed since this dataset was opened, so nothing was written. "
                "Use the dataset that the last change returned, as in ds = ds.update(...), or open the store again"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around all writes, `finish` included."""
        try:
            yield
        except BaseException as error:
            for folder in () if self._may_have_landed else self._folders:
                with suppress(OSError):  # then the next commit deletes it
                    self.store.delete_tree(folder)
            if isinstance(error, OSError):
                self.check_unchanged()  # the winner of a race deletes the folders that we were writing to
            raise

    def check_unchanged(self) -> None:
        try:
            now = read_root(self.store)
        except OSError:
            return  # the commit is conditional anyway, and an earlier error says more
        if now.manifest and now.version != self.root.version:
            sweep(self.store, now.manifest, self.generation)
            raise ConflictError(
                f"another writer committed to {self.store.url} in the meantime, so nothing of this change was kept; "
                "run it again"
            ) from None

    def finish(self, manifest: Snapshot, keep_previous: bool = True) -> None:
        """Make these the store's contents. With `keep_previous`, datasets that are open now last until the next."""
        retired, expired = Retired(), still_listed(self.store, self.current.expired)
        if keep_previous:
            retired = self._retire(manifest)
            expired += (self.current.retired.keys,) if self.current.retired.keys else ()
        self._land(replace(manifest, retired=retired, expired=expired if keep_previous else ()))

    def finish_unchanged(self) -> None:
        """Only a new generation, after which the folders of this one can be deleted."""
        self._land(self.current)

    def _retire(self, manifest: Snapshot) -> Retired:
        folders = sorted(self.current.folders - manifest.folders)
        keys = unused(self.writer.reader, self.current, manifest, self.writer.written)
        drafts = [key for key in keys if folder_of(key) == self.writer.folder]  # which no reader has seen
        with suppress(AccessError):  # credentials that cannot delete are warned about after the commit
            delete(self.store, drafts)
        if not (keys := sorted({*keys} - {*drafts})):
            return Retired(tuple(folders))
        writer = TableWriter(self.store, self.own_folder("table"))
        return Retired((*folders, writer.folder), writer.write("", "retired", flatten("text", keys)).pieces[0])

    def _land(self, manifest: Snapshot) -> None:
        name = secrets.token_hex(8)
        commits = (*self.current.commits, name)[-_COMMITS_NAMED:]
        manifest = replace(manifest, generation=self.generation, commits=commits)
        self._may_have_landed = True
        try:
            write_root(self.store, self.root, manifest)
        except OSError:
            # The write may have landed with its reply lost, and another writer may have followed it since.
            if name not in (read_root(self.store).manifest or Snapshot()).commits:
                raise
        sweep(self.store, manifest)
