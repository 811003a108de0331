"""One call of `ingest`, from looking at the destination to the commit."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any

from tilestream._common import one_of, progress_bar
from tilestream._dataset.catalog import Catalog, Member
from tilestream._dataset.verify import verify, verify_shared_shards
from tilestream._dataset.view import View
from tilestream._format.manifest import Manifest, Root, commit, read_root, without_types
from tilestream._format.table import TableReader
from tilestream._ingest.collect import Collector
from tilestream._ingest.executors import check_executor, running
from tilestream._ingest.jobs import Job
from tilestream._ingest.journal import Journal, check_destination, new_folder, sweep
from tilestream._ingest.options import Options
from tilestream._ingest.receipt import Receipt
from tilestream._ingest.records import Record, Source, digest
from tilestream._ingest.report import closing_report
from tilestream._ingest.walk import Walk
from tilestream._ingest.worker import Task
from tilestream._storage import Store
from tilestream.errors import ConflictError, CorruptError


class Ingest:
    def __init__(self, store: Store, options: Options, mode: str, on_error: str, executor: Any, progress: bool) -> None:
        check_executor(executor)
        self._store, self._options, self._executor, self._progress = store, options, executor, progress
        self._mode = one_of("mode", mode, ("create", "append", "overwrite"))
        self._skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"

    def run(self, source: Source) -> str:
        """Ingest the source, unless the store has it already, and return the report."""
        root = read_root(self._store)
        check_destination(self._store, root)
        current = root.manifest or Manifest()
        if root.manifest and self._is_repeat(current, self._foresee(source)) and self._is_sound(current):
            sweep(self._store, current)
            return f"{self._store.url} already holds this source; nothing was written."
        if root.manifest and self._mode == "create":
            raise ConflictError(
                f"{self._store.url} holds another dataset, or this one with other options or before its files changed; "
                "pass mode='overwrite' to replace it, or choose another destination"
            )
        try:
            manifest, report = self._build(source, root)
            self._commit(root, manifest)
        except OSError:
            self._check_unchanged(root)  # the winner of a race deletes the folders that we were writing to
            raise
        sweep(self._store, manifest)
        return report

    def _build(self, source: Source, root: Root) -> tuple[Manifest, str]:
        """Write everything but the commit."""
        current = root.manifest or Manifest()
        base = current if self._mode == "append" else Manifest()
        generation = current.generation + 1
        options = replace(self._options, channels=self._options.channels or base.channels)
        collector = Collector(base, self._options, source.classes)
        journal = Journal(self._store, root, generation, digest(options, self._mode == "append"), source.fingerprint)
        walk = Walk(source, self._options, _labelled(source, base, options))
        receipts = self._write(walk, options, collector, journal)
        with progress_bar("ingest", source.count, self._progress) as bar, closing(receipts):
            for job, receipt in receipts:
                collector.add(job, receipt)
                bar.update(len(job.records))
        if self._mode == "append" and self._is_repeat(current, walk.fingerprint) and self._is_sound(current):
            # Another writer may be using the same notes. Only a new generation makes it safe to delete them.
            report = f"{self._store.url} already holds this source; nothing was added."
            return replace(current, generation=generation), report
        self._check_unchanged(root)
        manifest = collector.finish(
            self._store, new_folder("table", generation), generation, walk.fingerprint, self._mode
        )
        return manifest, closing_report(
            self._store.url, manifest, walk.weight, source.notes, collector.notes, collector.skipped
        )

    def _commit(self, root: Root, manifest: Manifest) -> None:
        try:
            commit(self._store, root, manifest)
        except OSError:
            # The write may have landed with its reply lost, and another writer may have appended to it since.
            now = read_root(self._store).manifest or Manifest()
            ours = manifest.segments[-1].folders
            if now.generation < manifest.generation or all(segment.folders != ours for segment in now.segments):
                raise

    def _foresee(self, source: Source) -> str | None:
        """The fingerprint, if it can be had without using up records that are still to be written."""
        walk = Walk(source, self._options, source.again() if source.again else source.records)
        if source.fingerprint is None:
            if not source.again and self._mode != "create":
                return None
            deque(walk, maxlen=0)
        return walk.fingerprint

    def _is_repeat(self, current: Manifest, fingerprint: str | None) -> bool:
        if fingerprint is None:
            return False
        if self._mode == "overwrite":  # over a store of another mode or release, this is a request to rebuild it
            return [(segment.fingerprint, segment.mode) for segment in current.segments] == [(fingerprint, "overwrite")]
        same = [segment.fingerprint in (fingerprint, without_types(fingerprint)) for segment in current.segments]
        return any(same if self._mode == "append" else same[:1])

    def _is_sound(self, current: Manifest) -> bool:
        """Overwriting repairs a damaged store. The other modes cannot, so they raise."""
        catalog = Catalog([Member(self._store, self._store, current, TableReader(self._store))])
        view = View(catalog, range(len(catalog)))
        if self._mode != "overwrite":
            verify_shared_shards(view)
            return True
        try:
            verify(view, self._progress)
        except CorruptError:
            return False
        return True

    def _check_unchanged(self, root: Root) -> None:
        try:
            now = read_root(self._store)
        except OSError:
            return  # the commit is conditional anyway, and an earlier error says more
        if now.manifest and now.version != root.version:
            sweep(self._store, now.manifest)
            raise ConflictError(
                f"another writer committed to {self._store.url} during this ingest, so nothing of this one was kept; "
                "run it again"
            ) from None

    def _write(
        self, jobs: Iterable[Job], options: Options, collector: Collector, journal: Journal
    ) -> Generator[tuple[Job, Receipt]]:
        """Run the jobs that no earlier run finished, a bounded number at a time, and yield all receipts in order."""
        pending: deque[tuple[Job, Future[Receipt]]] = deque()
        keys: list[str] = []

        def oldest() -> tuple[Job, Receipt]:
            receipt = pending[0][1].result()
            keys.extend(receipt.shard_keys)
            return pending.popleft()[0], receipt

        with running(self._executor) as (submit, width):
            try:
                for job in jobs:
                    for record in job.records:
                        collector.admit(record)
                    keys.append(key := journal.receipt_key(job))
                    folder, receipt = journal.folder(job), journal.finished(job)
                    future: Future[Receipt] = Future()
                    if receipt and (self._skip or not receipt.skipped):
                        future.set_result(receipt)
                    else:
                        task = Task(job, self._store, folder, collector.image_fields, options, self._skip, key)
                        future = submit(task)
                    pending.append((job, future))
                    while pending and (len(pending) > width + width // 2 or pending[0][1].done()):
                        yield oldest()
                while pending:
                    yield oldest()
            finally:
                for _, future in pending:
                    future.cancel()
        journal.check_arrived(keys)


def _labelled(source: Source, base: Manifest, options: Options) -> Iterable[Record]:
    """A lone folder is a class, and no mere wrapper, if `classes` names it or the store needs a label."""
    known = [name for name in source.wrappers if name in (*base.classes, *(options.classes or ()))]
    if base.segments:
        known = (known or list(source.wrappers)) if "labels" in base.fields and base.classes else []
    if not known:
        return source.records
    return (replace(record, values={"labels": known[-1], **record.values}) for record in source.records)
