"""Whole files from a folder or from S3, for the peers that are plain DataLoaders."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from .job import Job


def file_reader(job: Job) -> Callable[[list[str]], Iterator[bytes]]:
    """A function from names in the store to their contents. From S3 it fetches a batch's files at once."""
    if not (s3 := job.s3):

        def read(name: str) -> bytes:
            with open(f"{job.store}/{name}", "rb", buffering=0) as file:
                return file.read()

        return lambda names: map(read, names)

    from obstore.store import S3Store

    @cache  # called in the worker: neither survives a fork
    def connect() -> tuple[Any, ThreadPoolExecutor]:
        keys = {"access_key_id": s3["key"], "secret_access_key": s3["secret"]}
        client = {"allow_http": True}
        if certificate := s3.get("client_kwargs", {}).get("verify"):
            client = {"root_certificate": Path(certificate).read_bytes()}
        store = S3Store.from_url(job.store, endpoint=s3["endpoint_url"], client_options=client, **keys)
        return store, ThreadPoolExecutor(job.settings["requests"])

    def fetch(names: list[str]) -> Iterator[bytes]:
        store, pool = connect()
        return pool.map(lambda name: bytes(store.get(name).bytes()), names)

    return fetch
