"""Having another process compile a kernel, unless the cache holds it.

The compiler is no child of the process that asks: it finishes, and fills the cache, even if that one ends.
"""

import atexit
import fcntl
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tilestream._kernels import objects, sources, targets
from tilestream.errors import WorkerError

_COMPILER = """import os, sys, types
if os.fork() == 0:
    _, name, target, path, package, *sys.path[:0] = sys.argv
    sys.modules["tilestream"] = types.ModuleType("tilestream")
    sys.modules["tilestream"].__path__ = [package]
    from tilestream._kernels.compiling import deliver
    from tilestream._kernels.build import build
    deliver(build(name), name, path)
"""

busy = threading.RLock()
"""Held while LLVM runs or a process starts. A fork or the interpreter's exit must not meet either half done."""

os.register_at_fork(before=busy.acquire, after_in_parent=busy.release, after_in_child=busy.release)
atexit.register(busy.acquire)


def obtain(name: str, target: targets.Processor, *, without_cache: bool = True) -> bytes | None:
    """Of all the processes that share a cache, one compiles. If there is none, each does, or else gets None."""
    try:
        path = objects.cache_path(name, target)
        if code := objects.cached(path):
            return code
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "wb") as lock:
            while not (code := objects.cached(path)):
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    try:
                        return objects.cached(path) or _compile(name, target, str(path), lock.fileno())
                    finally:
                        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough: a child forked meanwhile keeps it
                time.sleep(0.2)
            return code
    except OSError:
        return _compile(name, target, "") if without_cache else None


def _compile(name: str, target: targets.Processor, path: str, *held_open: int) -> bytes:
    """It fails with an error of ours, or an ingest would blame the file that it was reading."""
    if getattr(sys, "frozen", False) or not sys.executable:
        raise WorkerError(f"this program has no Python interpreter that could compile the {name} kernel")
    arguments = [name, target.name, path, str(sources.PACKAGE), *filter(None, sys.path)]
    try:
        with busy:
            launcher = subprocess.Popen(
                [sys.executable, "-P", "-c", _COMPILER, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=held_open,
                start_new_session=True,
            )
            launcher.wait()
    except OSError as error:
        raise WorkerError(f"the compiler for the {name} kernel could not be started ({error})") from error
    output, complaints = launcher.communicate()
    if not (code := objects.unsealed(output)):
        reason = complaints.decode(errors="replace")[-600:].strip()
        raise WorkerError(f"the {name} kernel could not be compiled ({reason})")
    return code


def deliver(code: bytes, name: str, path: str) -> None:
    """The compiler's last step: to the cache if that can be written, and to whoever asked if they still listen."""
    with suppress(OSError):
        if Path(path).name == objects.cache_path(name, targets.named(sys.argv)).name:  # else a source was edited
            Path(path).write_bytes(objects.sealed(code))  # a reader takes it only once its checksum holds
    sys.stdout.buffer.write(objects.sealed(code))
