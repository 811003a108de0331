"""Worker processes, started once and kept across passes.

- Each worker has two mailboxes, so that its next part is waiting when it finishes one. A mailbox belongs to one
  thread from the request to the reply.
- A pool has a few spare mailboxes, which are used first and lend their replies, to save a copy. However many batches
  the caller keeps, it can hold no more shared memory and file descriptors than these.
- Every wait also watches the worker's death and the pass's cancellation. A reply that was given up on is thrown away
  by the mailbox's next user.
- A worker ends when its parent does, however that happens.
"""

import gc
import io
import multiprocessing
import os
import pickle
import selectors
import signal
import threading
import traceback
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from tilestream._loader.mailbox import Mailbox
from tilestream._loader.maker import Maker
from tilestream._loader.recipe import Work
from tilestream._loader.recycling import Allocator
from tilestream._storage.scope import Scope, current_scope
from tilestream._storage.shared_memory import SharedFile
from tilestream.errors import WorkerError

_SPARE_MAILBOXES = 6
_COPIED_FIRST = 4  # so that a look at the first batch, and then keeping it, holds no mailbox
_POLL_SECONDS = 0.05
_ORPHAN_CHECK_SECONDS = 1.0


def start_method() -> str:
    """The program's choice or the platform's default, without fixing that for the program."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


@dataclass(eq=False)
class _Worker:
    process: Any
    mailboxes: list[Mailbox]
    """The spare ones first."""
    busy: set[Mailbox] = field(default_factory=set)
    unanswered: set[Mailbox] = field(default_factory=set)

    def free(self) -> Mailbox | None:
        return next((mailbox for mailbox in self.mailboxes if not mailbox.lent and mailbox not in self.busy), None)


class WorkerPool:
    def __init__(self, maker: Maker, size: int) -> None:
        self.size = size
        self.broken = False
        self._requests = 0
        self._view = maker.recipe.view
        self._freed = threading.Condition()
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        context: Any = multiprocessing.get_context(start_method())
        count = 2 + (0 if maker.recipe.remote else _SPARE_MAILBOXES // size)  # a full buffer leaves them no room
        for _ in range(size):
            pipes, files = [context.Pipe() for _ in range(count)], [SharedFile() for _ in range(count)]
            ours, theirs = (
                [Mailbox(pipe[end], file) for pipe, file in zip(pipes, files, strict=True)] for end in (0, 1)
            )
            process = context.Process(target=_serve, args=(_Shipment(maker), theirs), name="tilestream", daemon=True)
            with warnings.catch_warnings():
                # Python warns of any fork beside threads. Ours leave no lock or connection that a worker would use.
                warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
                process.start()
            self._workers.append(_Worker(process, ours))
            for mailbox in theirs:
                mailbox.pipe.close()

    def run(self, work: Work, whole: bool, empty: Allocator) -> Any:
        """`Maker.part` in the least busy worker."""
        with self._freed:
            while not (offers := [(worker, free) for worker in self._workers if (free := worker.free())]):
                self._freed.wait()
            worker, mailbox = min(offers, key=lambda offer: len(offer[0].busy))
            self._workers.append(self._workers.pop(self._workers.index(worker)))  # equals take turns
            worker.busy.add(mailbox)
            self._requests += 1
            lend = mailbox in worker.mailboxes[:-2] and self._requests > _COPIED_FIRST
        try:
            if mailbox in worker.unanswered:
                self._await(worker, mailbox).pipe.recv()
                worker.unanswered.remove(mailbox)
            mailbox.send((work, whole))
            worker.unanswered.add(mailbox)
            self._await(worker, mailbox)
            worker.unanswered.remove(mailbox)
            result, error, counts = mailbox.receive(None if lend else empty)
        except (EOFError, ConnectionError):
            self.broken = True
            raise WorkerError(self._obituary(worker, work)) from None
        finally:
            with self._freed:
                worker.busy.remove(mailbox)
                self._freed.notify()
        current_scope().add(**counts)
        if error is not None:
            raise error
        return result

    def _await(self, worker: _Worker, mailbox: Mailbox) -> Mailbox:
        while not mailbox.pipe.poll(_POLL_SECONDS):
            current_scope().check()
            if not worker.process.is_alive():
                raise EOFError
        return mailbox

    def _obituary(self, worker: _Worker, work: Work) -> str:
        worker.process.join(1)
        code = worker.process.exitcode
        how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        hint = "; if memory ran out, lower num_workers or batch_size" if code == -signal.SIGKILL else ""
        samples = f"{self._view.describe(int(work.items.indices[0]))} among {work.items.indices.tolist()}"
        return f"worker process {worker.process.pid} {how} before it finished {samples}{hint}"


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.process.kill()  # it holds nothing that needs a farewell
    for worker in workers:
        worker.process.join()
        for mailbox in set(worker.mailboxes) - worker.busy:
            mailbox.pipe.close()


@dataclass
class _Shipment:
    """Carries the maker into a worker. A fork needs no pickling; otherwise cloudpickle takes lambdas along."""

    maker: Maker

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _unpack, (cloudpickle.dumps(self.maker),)
        except Exception as error:
            raise TypeError(f"the transform cannot be sent to worker processes ({error}); try num_workers=0") from error


def _unpack(data: bytes) -> _Shipment:
    return _Shipment(pickle.loads(data))


def _serve(shipment: _Shipment, mailboxes: list[Mailbox]) -> None:
    gc.freeze()  # else the collector would copy the parent's pages, and could finalise the parent's objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    parent = os.getppid()
    selector = selectors.DefaultSelector()
    for mailbox in mailboxes:
        selector.register(mailbox.pipe, selectors.EVENT_READ, mailbox)
    try:
        while os.getppid() == parent:
            for key, _ in selector.select(_ORPHAN_CHECK_SECONDS):
                _answer(shipment.maker, key.data)
    except (EOFError, ConnectionError):
        pass


def _answer(maker: Maker, mailbox: Mailbox) -> None:
    work, whole = mailbox.receive()
    scope = Scope()
    try:
        with scope.entered():
            result = maker.part(work, whole, mailbox.empty)
        mailbox.send((result, None, scope.counts()))
    except Exception as error:
        mailbox.send((None, _portable(error), scope.counts()))


def _portable(error: Exception) -> Exception:
    """An error that survives pickling, with the worker's traceback as a note."""
    trace = io.StringIO()
    traceback.print_exception(error.__cause__ or error, file=trace)
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    if str(copy) != str(error):
        error = WorkerError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker process:\n{trace.getvalue()}")
    return error
