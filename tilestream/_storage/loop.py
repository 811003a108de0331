"""The event loop that carries a process's network I/O, on a thread of its own.

Invariants:
- Connections, clients and tasks hang off one `_Runtime`, and only its thread touches them. Stores hold none.
- A runtime is never finalised. A forked child shares its sockets and its selector with the parent, so closing them
  would break the parent's reads; the child starts its own. At exit the system closes them, with no warnings.
- When `Running.result` raises, the work has been told to stop.
"""

import asyncio
import ctypes
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from tilestream._storage.per_process import PerProcess
from tilestream._storage.retry import Transient
from tilestream._storage.scope import Cancelled, Scope
from tilestream.errors import TilestreamError

T = TypeVar("T")
U = TypeVar("U")

_POLL = 0.04
"""Seconds between looks at the caller's scope."""


class _Runtime:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.singletons: dict[type, Any] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # a global would be dropped at exit
                loop = asyncio.SelectorEventLoop()
                loop.set_default_executor(ThreadPoolExecutor(16, thread_name_prefix="tilestream-io"))
                loop.set_exception_handler(_report)
                threading.Thread(target=loop.run_forever, name="tilestream-io", daemon=True).start()
                self._loop = loop
            return self._loop


_runtime = PerProcess(_Runtime)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A broken connection can leave an error that nobody awaits. Its request is retried, or raises its own."""
    error = context.get("exception")
    if not isinstance(error, OSError | Transient) and not type(error).__module__.startswith("aiohttp"):
        loop.default_exception_handler(context)


class Running(Generic[T]):
    """Work on the loop, which needs no thread to wait for it."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]], scope: Scope) -> None:
        scope.check()
        self._loop, self._scope = _runtime.get().loop(), scope
        self._tasks: dict[str, asyncio.Task[T]] = {}  # its one task, until `result` or `cancel` takes it
        self._ended = threading.Lock()  # a future of `concurrent` costs as much as several reads
        self._ended.acquire()
        try:
            self._loop.call_soon_threadsafe(self._start, work)
        except BaseException:
            self.cancel()
            raise

    def result(self) -> T:
        """Wait for it, once, unless the scope is called off or Ctrl-C comes first."""
        try:
            while not self._ended.acquire(timeout=_POLL):
                self._scope.check()
        except BaseException:
            self.cancel()
            raise
        if not (task := self._tasks.pop("task", None)):
            raise Cancelled
        try:
            return task.result()
        except TilestreamError as error:
            error.__cause__ = error.__context__ = None  # a client's own errors can hold URLs and tokens
            raise

    def cancel(self) -> None:
        """Stop it, or drop its result."""
        self._loop.call_soon_threadsafe(lambda: (task := self._tasks.pop("task", None)) and task.cancel())

    def _start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._tasks["task"] = task = spawn(work())
        task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log one that nobody waits for
        self._ended.release()


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that the runtime holds until it ends; asyncio itself holds tasks only weakly."""
    tasks = _runtime.get().tasks
    task = asyncio.create_task(coroutine)
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


def singleton(kind: type[T]) -> T:
    """This process's one instance of a class. Only for use on the loop."""
    singletons = _runtime.get().singletons
    if kind not in singletons:
        singletons[kind] = kind()
    return singletons[kind]


async def map_bounded(function: Callable[[T], Awaitable[U]], items: Sequence[T], width: int) -> list[U]:
    """Results in order, with at most `width` calls under way. The first failure calls off the rest."""
    if len(items) == 1:
        return [await function(items[0])]
    results: list[Any] = [None] * len(items)
    pending = enumerate(items)

    async def work() -> None:
        for i, item in pending:
            results[i] = await function(item)

    tasks = [asyncio.create_task(work()) for _ in range(min(width, len(items)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return results
