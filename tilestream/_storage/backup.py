"""Replacing a JSON document on a file system that empties a file and then fills it, as SFTP and many others do.

Its old content lies beside it meanwhile. That counts while it is cut short, also if its writer was killed.
"""

import json
import posixpath
from contextlib import suppress

from tilestream._storage import files
from tilestream._storage.base import Store
from tilestream.errors import AccessError

_REREADS = 3


def backup_of(key: str) -> str:
    folder, name = posixpath.split(key)
    return posixpath.join(folder, f"{files.HIDDEN}before-{name}")


def read_whole(store: Store, key: str) -> tuple[bytes, str] | None:
    """As `read_versioned`, for a store whose versions are hashes of the content."""
    found = store.read_versioned(key)
    for name in (backup_of(key), key) * _REREADS:  # the writer may finish in between
        if found is None or not key.endswith(".json") or _is_json(found[0]):
            break
        with suppress(AccessError):  # what S3 can say of a missing object
            found = store.read_versioned(name) or found
    return found


def write_whole(store: Store, key: str, data: bytes, before: tuple[bytes, str] | None) -> None:
    """For the only writer, with what `read_whole` gave it."""
    if store.read_versioned(key) == before:  # else the backup is all that there is
        store.write(backup_of(key), before[0] if before else b"{}")
    store.write(key, data)
    with suppress(OSError):
        store.delete([backup_of(key)])


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return False
    return True
