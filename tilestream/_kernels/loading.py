"""Getting kernels into this process: from the wheel, else from the cache or the compiler.

Readers never wait for one. They use its twin while a background thread imports llvmlite, or has the kernel compiled.
"""

import logging
import multiprocessing
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from tilestream._kernels import SOURCES, compiling, objects, targets
from tilestream._kernels.linking import Kernel, link

_DELAY_SECONDS = 0.1  # so that a first batch has the interpreter to itself

_asked: set[tuple[int, str]] = set()
_turns: dict[tuple[int, str], threading.Lock] = {}


class _Kernels(dict[str, Kernel | None]):
    def __missing__(self, name: str) -> None:
        if (os.getpid(), name) not in _asked:
            _asked.add((os.getpid(), name))
            # Once llvmlite is imported, linking takes a few milliseconds.
            timer = threading.Timer(0 if self else _DELAY_SECONDS, _load_or_log, [name])
            timer.daemon = True
            with suppress(RuntimeError):  # there are no threads at exit, and the twin serves
                timer.start()


kernels = _Kernels()
"""By name, or None until one is there. The first look at a kernel in a process sets about getting it."""


def _load_or_log(name: str) -> None:
    try:
        _load(name, without_cache=not multiprocessing.current_process().daemon)  # workers may be many
    except Exception as error:
        logging.getLogger("tilestream").warning("reading is slower without the %s kernel: %s", name, error)


def load(*names: str) -> None:
    """Get these kernels, by default all, and wait for them."""
    for name in names or SOURCES:
        _load(name, without_cache=True)


def share_with_forks() -> None:
    """Link the kernels that need no compiling. A process that links for itself takes 10 MB more."""
    with compiling.busy, suppress(Exception):  # a reader that misses one says why
        levels = targets.supported()
        for name in SOURCES.keys() - kernels.keys():
            if code := _shipped(name, levels) or objects.cached(objects.cache_path(name, levels[0])):
                kernels[name] = link(code)


def _shipped(name: str, levels: Sequence[targets.Processor]) -> bytes | None:
    return next(filter(None, (objects.shipped(name, level) for level in levels)), None)


def _load(name: str, without_cache: bool) -> None:
    with _turns.setdefault((os.getpid(), name), threading.Lock()):
        if name in kernels:
            return
        with compiling.busy:
            levels = targets.supported()
        if code := _shipped(name, levels) or compiling.obtain(name, levels[0], without_cache=without_cache):
            with compiling.busy:
                kernels[name] = link(code)
