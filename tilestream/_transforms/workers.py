"""A pool of processes that call one function. They are started once and kept across passes.

- A worker belongs to one thread from a request to its reply.
- Every wait also watches the worker's death and the pass's cancellation. A reply that was given up on is thrown away
  by the worker's next user.
- A worker ends when its parent does, however that happens.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import connection
from queue import SimpleQueue
from typing import Any

import cloudpickle
import torch

from tilestream._kernels.loading import share_with_forks
from tilestream._storage.scope import Scope, current_scope
from tilestream._transforms import channel
from tilestream.errors import WorkerError

_POLL_SECONDS = 0.05
_ORPHAN_CHECK_SECONDS = 0.5


@dataclass(eq=False)
class _Worker:
    process: Any
    channel: socket.socket
    unanswered: bool = False


class WorkerPool:
    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self.broken = False
        self._function = function
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._workers: list[_Worker] = []
        self.close = weakref.finalize(self, _stop, self._workers, os.getpid())
        self.grow(size)

    def __len__(self) -> int:
        return len(self._workers)

    def grow(self, size: int) -> None:
        # The program's choice or the platform's default, without fixing that for the program.
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        context: Any = multiprocessing.get_context(method)
        if method == "fork" and len(self) < size:
            share_with_forks()
        while len(self) < size:
            ours, theirs = channel.pair()
            shipment = _Shipment(self._function)
            process = context.Process(target=_serve, args=(shipment, theirs), name="tilestream", daemon=True)
            with theirs, warnings.catch_warnings():
                # Python warns of any fork beside threads. Ours leave no lock or connection that a worker would use.
                warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
                try:
                    process.start()
                except BaseException:
                    ours.close()
                    raise
            self._workers.append(_Worker(process, ours))
            self._idle.put(self._workers[-1])

    def call(self, *arguments: Any, describe: Callable[[], str]) -> Any:
        """Call the function in the next worker that is idle. `describe` names the work, should the worker die."""
        worker = self._idle.get()
        try:
            current_scope().check()
            if worker.unanswered:
                _reply(worker)
            channel.send(worker.channel, arguments)
            worker.unanswered = True
            result, error, counts = _reply(worker)
        except (EOFError, ConnectionError):
            self.broken = True
            raise WorkerError(_death_report(worker.process, describe)) from None
        finally:
            self._idle.put(worker)
        current_scope().add(**counts)
        if error is not None:
            raise error
        return result


def _death_report(process: Any, describe: Callable[[], str]) -> str:
    process.join(1)
    code = process.exitcode
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
    hint = "; if memory ran out, lower num_workers or batch_size" if code == -signal.SIGKILL else ""
    return f"worker process {process.pid} {how} before it finished {describe()}{hint}"


def _reply(worker: _Worker) -> Any:
    while not connection.wait([worker.channel], _POLL_SECONDS):
        current_scope().check()
        if not worker.process.is_alive():
            raise EOFError
    worker.unanswered = False
    return channel.receive(worker.channel)


def _stop(workers: list[_Worker], owner: int) -> None:
    own = workers if os.getpid() == owner else []
    for worker in own:
        worker.process.kill()  # it holds nothing that needs a farewell
    for worker in own:
        worker.process.join()
    for worker in workers:
        worker.channel.close()


class _Shipment(partial[Any]):
    """Carries the function into a worker. A fork needs no pickling; otherwise cloudpickle takes lambdas along."""

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (cloudpickle.dumps(self.func),)
        except Exception as error:
            raise TypeError(f"the transform cannot be sent to worker processes ({error}); try num_workers=0") from error


def _serve(function: Callable[..., Any], own: socket.socket) -> None:
    gc.freeze()  # else the collector would copy the parent's pages, and could finalise the parent's objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            _answer(function, own)


def _end_with_parent(parent_id: int) -> None:
    """Also while a transform is stuck. A fork server outlives the parent, and a forked sibling keeps its pipe open."""
    parent: Any = multiprocessing.parent_process()
    while os.getppid() == parent_id and parent.is_alive():
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(0)


def _answer(function: Callable[..., Any], own: socket.socket) -> None:
    request, scope = channel.receive(own), Scope()
    try:
        with scope.entered():
            result = function(*request)
        channel.send(own, (result, None, scope.counts()))
    except Exception as error:
        channel.send(own, (None, _portable(error), scope.counts()))


def _portable(error: Exception) -> Exception:
    """An error that survives pickling, with the worker's traceback as a note."""
    trace = "".join(traceback.format_exception(error.__cause__ or error))
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    if str(copy) != str(error):
        error = WorkerError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the worker process:\n{trace}")
    return error
