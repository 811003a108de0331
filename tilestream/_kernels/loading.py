"""Getting the kernel without anyone waiting for it.

A background thread takes it from the cache, or has another process compile it. Until then readers use libjpeg, whose
pixels are the same. The compiler is no child of the reader: it finishes, and fills the cache, even if the reader ends.
"""

import atexit
import fcntl
import hashlib
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tilestream._codecs.jpeg.kernel.call import Kernel, host
from tilestream._format import chunks

_DELAY_SECONDS = 0.2  # so that a first batch has the interpreter to itself
_COMPILER = """import os, sys
if os.fork() == 0:
    sys.path[:0] = sys.argv[2:]
    from tilestream._codecs.jpeg.kernel.build import build
    from tilestream._codecs.jpeg.kernel.loading import deliver
    deliver(build(), sys.argv[1])
"""

kernel: Kernel | None = None
"""Until it is there, a reader calls `request`."""
_asked_by = 0
_busy = threading.RLock()
"""Held while LLVM runs or a process starts. A fork or the interpreter's exit must not meet either half done."""

os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_busy.release)
atexit.register(_busy.acquire)


def request() -> None:
    """The first call in a process sets about getting the kernel."""
    global _asked_by
    if _asked_by != os.getpid():
        _asked_by = os.getpid()
        timer = threading.Timer(_DELAY_SECONDS, _load_or_log)
        timer.daemon = True
        timer.start()


def _load_or_log() -> None:
    try:
        load()
    except Exception as error:
        logging.getLogger("tilestream").warning("JPEG tiles are decoded at about half speed, by libjpeg: %s", error)


def load() -> None:
    """Get the kernel, and wait for it."""
    global kernel
    with _busy:
        path = _cache_path()
    code = _obtain(path)
    with _busy:
        kernel = kernel or (Kernel(code) if code else None)


def _cache_path() -> Path:
    """It changes with the kernel's source, the compiler and the processor."""
    import llvmlite

    digest = hashlib.sha256(repr((llvmlite.__version__, sys.platform, host())).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    folder = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "tilestream", f"kernel-{digest.hexdigest()[:24]}.o")


def _cached(path: Path) -> bytes | None:
    with suppress(OSError):
        if chunks.intact(sealed := path.read_bytes()):
            return sealed[: -chunks.CHECKSUM_SIZE]
    return None


def _obtain(path: Path) -> bytes | None:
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
                        return _cached(path) or _compile(path, lock.fileno())
                    finally:
                        fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough: a child forked meanwhile keeps it
                time.sleep(0.5)
            return code
    except OSError:
        return None if multiprocessing.current_process().daemon else _compile(path)


def _compile(path: Path, *held_open: int) -> bytes:
    if getattr(sys, "frozen", False) or not sys.executable:
        raise RuntimeError("this program has no Python interpreter that could compile the kernel")
    with _busy:
        launcher = subprocess.Popen(
            [sys.executable, "-P", "-c", _COMPILER, path, *filter(None, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=held_open,
            start_new_session=True,
        )
        launcher.wait()
    sealed, complaints = launcher.communicate()
    if not chunks.intact(sealed):
        raise RuntimeError(f"the kernel could not be compiled ({complaints.decode(errors='replace')[-300:].strip()})")
    return sealed[: -chunks.CHECKSUM_SIZE]


def deliver(code: bytes, path: str) -> None:
    """The compiler's last step: to the cache if that can be written, and to the reader if that still listens."""
    with suppress(OSError):
        Path(path).write_bytes(chunks.seal(code))  # a reader takes it only once its checksum holds
    sys.stdout.buffer.write(chunks.seal(code))
