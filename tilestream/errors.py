"""The errors that tilestream raises. Each is also the built-in error that a caller would expect.

A wrong argument is a plain ``ValueError``, ``TypeError``, ``KeyError`` or ``IndexError``.
"""

from collections.abc import Sequence


class TilestreamError(Exception):
    """Base of the errors below."""


class MissingError(TilestreamError, FileNotFoundError):
    """A dataset, one of its objects or a source does not exist."""


class CorruptError(TilestreamError, OSError):
    """Stored data is damaged, or is not something that this release can read."""

    samples: Sequence[int] = ()
    """From `Dataset.verify`: the positions of the samples that cannot be read whole."""


class AccessError(TilestreamError, PermissionError):
    """The storage refused: the request is forbidden, or the credentials are absent or expired."""


class StorageError(TilestreamError, OSError):
    """The storage is unreachable, full, or kept failing after retries."""


class ConflictError(TilestreamError, FileExistsError):
    """The destination holds something else, or another writer committed first."""


class SourceError(TilestreamError, ValueError):
    """An input of ``ingest`` cannot be read, or does not fit the other inputs."""


class WorkerError(TilestreamError, RuntimeError):
    """A worker process died, or raised an error that cannot be rebuilt in the caller."""
