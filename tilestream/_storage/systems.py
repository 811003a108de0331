"""fsspec's file systems, made safe for a process that forks."""

import os
import weakref
from typing import Any

import fsspec

_WANTS_GRPC = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"


def file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """As `fsspec.url_to_fs`, but gcsfs keeps to HTTP unless its own variable is set: gRPC hangs in a forked worker."""
    plain_gcs = url.startswith(("gs://", "gcs://")) and "::" not in url and _WANTS_GRPC not in os.environ
    if plain_gcs and fsspec.get_filesystem_class(url.partition(":")[0]).__name__ == "ExtendedGcsFileSystem":
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**options), GCSFileSystem._strip_protocol(url)
    return fsspec.url_to_fs(url, **options)


def leave_open_at_exit(fs: Any) -> None:
    """Its finalisers would need a loop that it does not have, or close sockets that a forked child only borrows."""
    for reference in weakref.getweakrefs(fs):
        if isinstance(finaliser := reference.__callback__, weakref.finalize):
            finaliser.atexit = False
