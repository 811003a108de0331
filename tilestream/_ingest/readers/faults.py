"""Tell a bad file, which may be skipped, from bad storage, which must stop the ingest."""

import errno
import math
import time
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

from tilestream._storage import throttle
from tilestream._storage.responses import as_throttled
from tilestream._storage.retry import THROTTLED_DEADLINE, Backoff, Throttled
from tilestream._storage.scope import current_scope
from tilestream.errors import AccessError, SourceError, StorageError, TilestreamError

T = TypeVar("T")

PAUSES = (0.2, 1.0, 3.0)
"""Seconds between the attempts at one read or listing."""

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}


def retried(action: Callable[[], T], name: str, *, remote: bool) -> T:
    """Run a read or a listing. Local ones are retried too: a mounted drive fails with EIO now and then."""
    pauses, patience = iter(PAUSES), None
    while True:
        try:
            return action()
        except (TilestreamError, MemoryError):
            raise
        except Exception as error:
            cause = _cause(error)
            if _absent(cause):
                raise SourceError(f"{name} does not exist, or is a link to something that does not") from error
            if _refused(cause):
                if remote:
                    message = f"access to {name} was refused ({cause}); check the credentials and storage_options"
                    raise AccessError(message) from error
                raise SourceError(f"{name} cannot be read: permission denied") from error
            if throttled := as_throttled(cause) if remote else None:
                pause: float | None = (patience := patience or _Patience(name)).pause_after(throttled)
            else:
                pause = next(pauses, None)
            if pause is None:
                raise StorageError(
                    f"reading {name} failed {len(PAUSES) + 1} times ({type(cause).__name__}: {cause}); "
                    "check the drive or the connection and run the same call again"
                ) from error
        current_scope().cancelled.wait(pause)
        current_scope().check()


class _Patience:
    """With a source that throttles. Each reader pauses, so together they ask for less."""

    _warned_at = -math.inf

    def __init__(self, name: str) -> None:
        self._name, self._backoff, self._since = name, Backoff(name, current_scope()), time.monotonic()

    def pause_after(self, fault: Throttled) -> float:
        now = time.monotonic()
        if now - self._since >= throttle.SILENT_SECONDS and now - _Patience._warned_at > THROTTLED_DEADLINE:
            _Patience._warned_at = now
            throttle.warn_of_throttling(f"the service that holds {self._name}")
        return self._backoff.pause_when_throttled(fault, 0, 0)


def _cause(error: BaseException) -> BaseException:
    # fsspec's HTTP file system reports every failure, a 503 too, as a missing file.
    inner = error.__cause__
    if isinstance(error, FileNotFoundError) and inner is not None and type(inner).__module__.startswith("aiohttp"):
        return inner
    return error


def _absent(error: BaseException) -> bool:
    return (
        isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        or getattr(error, "errno", None) in _ABSENT
        or getattr(error, "status", None) in (404, 410)
    )


def _refused(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or getattr(error, "status", None) in (401, 403)
        or "Credentials" in type(error).__name__
    )


class decoding:
    """Turns whatever a decoder raises into a `SourceError` that names the file. A class, since it wraps every item."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:  # the file is sound, and must not be skipped
            raise MemoryError(f"there is not enough memory to map {self._name}") from error
        if isinstance(error, Exception) and not isinstance(error, TilestreamError | MemoryError):
            reason = str(error) or type(error).__name__
            raise SourceError(f"{self._name} cannot be decoded ({reason}); replace or remove it") from error
