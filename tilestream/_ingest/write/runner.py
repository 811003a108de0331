"""Running jobs, a bounded number at a time."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any

from tilestream._ingest.write.executors import running
from tilestream._ingest.write.jobs import Job, Task
from tilestream._ingest.write.journal import Listings
from tilestream._ingest.write.receipt import Receipt
from tilestream._storage import Store
from tilestream.errors import StorageError


def run_jobs(
    jobs: Iterable[Job], prepare: Callable[[Job], Task | Receipt], store: Store, executor: Any
) -> Generator[tuple[Job, Receipt]]:
    """Yields all receipts in order. `prepare` gives a job's task, or its receipt if an earlier run finished it."""
    pending: deque[tuple[Job, Future[Receipt]]] = deque()
    keys: list[str] = []

    def oldest() -> tuple[Job, Receipt]:
        receipt = pending[0][1].result()
        keys.extend(receipt.shard_keys)
        return pending.popleft()[0], receipt

    with running(executor) as (submit, width):
        try:
            for job in jobs:
                future: Future[Receipt] = Future()
                if isinstance(task := prepare(job), Receipt):
                    future.set_result(task)
                else:
                    keys += [task.receipt_key] if task.receipt_key else []
                    future = submit(task)
                pending.append((job, future))
                while pending and (len(pending) > width + width // 2 or pending[0][1].done()):
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for _, future in pending:
                future.cancel()
    # Workers on other machines can succeed in writing to a disk that is not ours.
    if missing := Listings(store).missing(keys):
        raise StorageError(
            f"what the workers wrote is not in {store.url} ({missing[0]}): it was deleted, or they see "
            "another disk there. Run the ingest again, to a destination that they all share, such as s3://bucket/path"
        )
