"""One call of `ingest`, from looking at the destination to the commit."""

import hashlib
import json
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from .._common import one_of, progress_bar
from .._format.manifest import Manifest, Root, commit, read_root
from .._storage import Store
from ..errors import ConflictError, SourceError
from .collect import Collector
from .executors import check_executor, running
from .jobs import Job, divide
from .journal import Journal, check_destination, digest, new_folder, sweep
from .options import Options
from .receipt import Receipt
from .records import Source
from .report import closing_report
from .worker import Task


class Ingest:
    def __init__(self, store: Store, options: Options, mode: str, on_error: str, executor: Any, progress: bool) -> None:
        check_executor(executor)
        self._store, self._options, self._executor, self._progress = store, options, executor, progress
        self._mode = one_of("mode", mode, ("create", "append", "overwrite"))
        self._skip = one_of("on_error", on_error, ("raise", "skip")) == "skip"
        self._walked = hashlib.blake2b()
        self._source_bytes = 0

    def run(self, source: Source) -> str:
        """Ingest the source, unless the store has it already, and return the report."""
        root = read_root(self._store)
        check_destination(self._store, root)
        current = root.manifest or Manifest()
        jobs = self._jobs(source)
        if root.manifest and self._mode == "create" and source.fingerprint is None:
            deque(jobs, maxlen=0)  # only a walk can tell whether this is the same source
        if self._is_repeat(current, source):
            sweep(self._store, current)
            return f"{self._store.url} already holds this source; nothing was written."
        if root.manifest and self._mode == "create":
            raise ConflictError(
                f"{self._store.url} holds another dataset, or this one with other options or before its files changed; "
                "pass mode='overwrite' to replace it or mode='append' to add to it"
            )

        base = current if self._mode == "append" else Manifest()
        generation = current.generation + 1
        collector = Collector(base, self._options, source.classes)
        journal = Journal(self._store, generation, digest(self._options, self._mode == "append", source.fingerprint))
        options = replace(self._options, channels=self._options.channels or base.channels)
        try:
            receipts = self._write(jobs, options, collector, journal)
            with progress_bar("ingest", source.count, self._progress) as bar, closing(receipts):
                for job, receipt in receipts:
                    collector.add(job, receipt)
                    bar.update(len(job.records))
            if self._mode == "append" and self._is_repeat(current, source):
                for folder in sorted(journal.folders):  # the notes first, since they vouch for the tiles
                    self._store.delete_tree(folder)
                return f"{self._store.url} already holds this source; nothing was added."
            self._check_unchanged(root)
            table = new_folder("table", generation)
            manifest = collector.finish(self._store, table, generation, self._fingerprint(source), self._mode)
            commit(self._store, root, manifest)
        except OSError:
            self._check_unchanged(root)  # the winner of a race deletes the folders that we were writing to
            raise
        sweep(self._store, manifest)
        return closing_report(
            self._store.url, manifest, self._source_bytes, source.notes, collector.notes, collector.skipped
        )

    def _fingerprint(self, source: Source) -> str:
        return digest(self._options, source.fingerprint or self._walked.hexdigest())

    def _is_repeat(self, current: Manifest, source: Source) -> bool:
        same = [segment.fingerprint == self._fingerprint(source) for segment in current.segments]
        if self._mode == "overwrite":  # over a store that was made in another mode, this is a request to rebuild it
            return same == [True] and current.segments[0].mode == "overwrite"
        return any(same if self._mode == "append" else same[:1])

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

    def _jobs(self, source: Source) -> Iterator[tuple[Job, str | None]]:
        """Each job, with a digest of its images if the source has no fingerprint."""
        for job in divide(source.records, source.weight):
            self._source_bytes += sum(record.weight for record in job.records)
            content = None
            if source.fingerprint is None:
                content = digest(job.rows, [record.digest for record in job.records])
                values = json.dumps([record.values for record in job.records], default=_hashable, skipkeys=True)
                self._walked.update(f"{content}{values}".encode())
            yield job, content

    def _write(
        self, jobs: Iterable[tuple[Job, str | None]], options: Options, collector: Collector, journal: Journal
    ) -> Generator[tuple[Job, Receipt]]:
        """Run the jobs that no earlier run finished, a bounded number at a time, and yield all receipts in order."""
        pending: deque[tuple[Job, Future[Receipt]]] = deque()

        def oldest() -> tuple[Job, Receipt]:
            job, receipt = pending[0][0], pending[0][1].result()
            pending.popleft()
            if receipt.skipped and not self._skip:  # the earlier run was told to skip
                raise SourceError(receipt.skipped[0][1])
            return job, receipt

        with running(self._executor) as (submit, width):
            try:
                for job, content in jobs:
                    for record in job.records:
                        collector.admit(record)
                    folder, key, receipt = journal.place(job.first_row, content)
                    future: Future[Receipt] = Future()
                    if receipt:
                        future.set_result(receipt)
                    else:
                        future = submit(
                            Task(job, self._store, folder, collector.image_fields, options, self._skip, key)
                        )
                    pending.append((job, future))
                    while pending and (len(pending) > width + width // 2 or pending[0][1].done()):
                        yield oldest()
                while pending:
                    yield oldest()
            finally:
                for _, future in pending:
                    future.cancel()


def _hashable(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"{value.dtype}{value.shape}{hashlib.blake2b(value.tobytes()).hexdigest()}"
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)
