"""Bytes from disk, S3 and other fsspec URLs, with retries and caches."""

import os
from typing import Any
from urllib.parse import unquote

from tilestream._storage.base import Range, Store, read_from
from tilestream._storage.local import LocalStore

__all__ = ["Range", "Store", "open_store", "read_from"]


def open_store(url: str | os.PathLike[str], storage_options: dict[str, Any] | None = None) -> Store:
    """The store at a path or URL. Makes no request, so the place need not exist yet."""
    location = os.fspath(url)
    if not location:
        raise ValueError("the dataset's path is empty; give a folder or a URL such as s3://bucket/photos.zarr")
    protocol, separator, path = location.partition("://")
    if not separator:
        return LocalStore(location)
    if protocol in ("file", "local"):
        # Path.as_uri() escapes spaces, while fsspec takes the path as it is written.
        return LocalStore(path if os.path.exists(os.path.expanduser(path)) else unquote(path))
    options = dict(storage_options or {})
    if "::" not in location.partition("?")[0] or protocol in ("http", "https"):  # else a chain, such as zip::s3
        if protocol in ("s3", "s3a"):
            from tilestream._storage.s3.store import S3Store

            return S3Store(location, options)
        if protocol in ("http", "https"):
            from tilestream._storage.http import HttpStore

            return HttpStore(location, options)
    from tilestream._storage.plain import PlainStore

    return PlainStore(location, options)
