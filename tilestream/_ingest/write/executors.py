"""Where jobs run: on this machine's cores, or on the user's executor or Dask cluster."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from tilestream._host import cores
from tilestream._ingest.write import worker
from tilestream._ingest.write.jobs import Task
from tilestream._ingest.write.receipt import Receipt
from tilestream._storage.scope import Scope

Submit = Callable[[Task], "Future[Receipt]"]


def check_executor(executor: Any) -> None:
    if not (executor is None or isinstance(executor, Executor) or hasattr(executor, "get_executor")):
        raise TypeError(f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}")


@contextmanager
def running(executor: Any) -> Iterator[tuple[Submit, int]]:
    """A way to start a task, and how many run at once. A user's executor is left running."""
    if executor is None:
        with _own_threads() as submit:
            yield submit, cores()
    elif isinstance(executor, Executor):
        with _borrowed(executor) as submit:
            yield submit, getattr(executor, "_max_workers", cores())
    else:
        on_cluster = executor.get_executor(pure=False)  # else Dask hashes every task's pixels to name it
        yield partial(_to_dask, on_cluster), max(sum(executor.nthreads().values()), cores())


def _to_dask(on_cluster: Executor, task: Task) -> "Future[Receipt]":
    with warnings.catch_warnings():
        # An iterable's pixels have to travel somehow, and data that is scattered is lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return on_cluster.submit(partial(worker.run, task))  # Dask would search an argument for its own collections


@contextmanager
def _borrowed(executor: Executor) -> Iterator[Submit]:
    started: WeakSet[Future[Receipt]] = WeakSet()

    def submit(task: Task) -> "Future[Receipt]":
        started.add(future := executor.submit(worker.run, task))
        return future

    try:
        yield submit
    except Exception:
        wait([future for future in started if not future.cancel()])  # or they would write after we have cleaned up
        raise


@contextmanager
def _own_threads() -> Iterator[Submit]:
    """Threads are enough, since the decoders and the JPEG kernels release the GIL."""
    scope = Scope()

    def run(task: Task) -> Receipt:
        with scope.entered():
            return worker.run(task)

    pool = ThreadPoolExecutor(cores(), "tilestream-ingest")
    try:
        yield lambda task: pool.submit(run, task)
    finally:
        scope.cancelled.set()
        pool.shutdown(cancel_futures=True)
