"""Getting kernels without anyone waiting for them.

A background thread takes one from the cache, or has another process compile it. Until then readers use its twin. The
compiler is no child of the reader: it finishes, and fills the cache, even if the reader ends.
"""

import atexit
import fcntl
import hashlib
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tilestream._kernels import SOURCES
from tilestream._kernels.linking import Kernel, host, link

_DELAY_SECONDS = 0.2  # so that a first batch has the interpreter to itself
_COMPILER = """import os, sys
if os.fork() == 0:
    sys.path[:0] = sys.argv[3:]
    from tilestream._kernels.build import build
    from tilestream._kernels.loading import deliver
    deliver(build(sys.argv[1]), sys.argv[2])
"""
_IMPORT = re.compile(r"^from (tilestream[\w.]*) import (\([^)]*|.*)", re.MULTILINE)

_asked: set[tuple[int, str]] = set()
_busy = threading.RLock()
"""Held while LLVM runs or a process starts. A fork or the interpreter's exit must not meet either half done."""

os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release)
atexit.register(_busy.acquire)


class _Kernels(dict[str, Kernel | None]):
    def __missing__(self, name: str) -> None:
        if (os.getpid(), name) not in _asked:
            _asked.add((os.getpid(), name))
            timer = threading.Timer(_DELAY_SECONDS, _load_or_log, [name])
            timer.daemon = True
            timer.start()


kernels = _Kernels()
"""By name, or None until one is there. The first look at a kernel in a process sets about getting it."""


def _load_or_log(name: str) -> None:
    try:
        load(name)
    except Exception as error:
        logging.getLogger("tilestream").warning("reading is slower without the %s kernel: %s", name, error)


def load(*names: str) -> None:
    """Get these kernels, by default all, and wait for them."""
    for name in names or SOURCES:
        with _busy:
            path = _cache_path(name)
        code = _obtain(name, path)
        with _busy:
            if code and name not in kernels:
                kernels[name] = link(code)


def _sources(*modules: str) -> list[Path]:
    """The files of these modules, and of all ours that they import."""
    root, waiting, found = Path(__file__).parents[2], list(modules), []
    for module in waiting:
        stem = root.joinpath(*module.split("."))
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if path.is_file() and path not in found:
                found.append(path)
                for origin, names in _IMPORT.findall(path.read_text("utf-8")):
                    waiting += [origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))]
    return found


def _cache_path(name: str) -> Path:
    """It changes with the kernel's source and all that this imports, with the compiler and with the processor."""
    import llvmlite

    digest = hashlib.sha256(repr((llvmlite.__version__, sys.platform, host())).encode())
    for source in _sources(SOURCES[name], "tilestream._kernels.build"):
        digest.update(source.read_bytes() if source != Path(__file__).with_name("__init__.py") else b"")
    folder = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "tilestream", f"{name}-{digest.hexdigest()[:24]}.o")


def _cached(path: Path) -> bytes | None:
    with suppress(OSError):
        return _unsealed(path.read_bytes())
    return None


def _sealed(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def _unsealed(sealed: bytes) -> bytes | None:
    return sealed[32:] if sealed == _sealed(sealed[32:]) else None


def _obtain(name: str, path: Path) -> bytes | None:
    """Of all the processes that share a cache, one compiles. Without a cache, workers do not, as they may be many."""
    if code := _cached(path):
        return code
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "wb") as lock:
            while not (code := _cached(path)):
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    try:
                        return _cached(path) or _compile(name, path, lock.fileno())
                    finally:
                        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough: a child forked meanwhile keeps it
                time.sleep(0.5)
            return code
    except OSError:
        return None if multiprocessing.current_process().daemon else _compile(name, path)


def _compile(name: str, path: Path, *held_open: int) -> bytes:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise RuntimeError("this program has no Python interpreter that could compile the kernel")
    with _busy:
        launcher = subprocess.Popen(
            [sys.executable, "-P", "-c", _COMPILER, name, path, *filter(None, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=held_open,
            start_new_session=True,
        )
        launcher.wait()
    sealed, complaints = launcher.communicate()
    if not (code := _unsealed(sealed)):
        raise RuntimeError(f"the kernel could not be compiled ({complaints.decode(errors='replace')[-300:].strip()})")
    return code


def deliver(code: bytes, path: str) -> None:
    """The compiler's last step: to the cache if that can be written, and to the reader if that still listens."""
    with suppress(OSError):
        Path(path).write_bytes(_sealed(code))  # a reader takes it only once its checksum holds
    sys.stdout.buffer.write(_sealed(code))
