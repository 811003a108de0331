"""A MinIO server on loopback whose objects stay in the work folder."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import s3fs

from tests.support.s3_server import BUCKET, S3Server

from .stores import Store


class Bucket(S3Server):
    def __init__(self, work: Path) -> None:
        self._work, self._kept = work, work / "minio"
        self._kept.mkdir(exist_ok=True)

    def _launch(self, stack: ExitStack) -> None:
        if not (log := Path(self._folder, "log")).is_symlink():
            log.symlink_to(self._kept / "log")  # where a failure to start is looked up
        scratch, self._folder = self._folder, str(self._kept)
        super()._launch(stack)
        self._folder = scratch

    def request(self, method: str, path: str, body: bytes = b"", service: str = "s3") -> tuple[int, bytes]:
        status, reply = super().request(method, path, body, service)
        return (200 if b"BucketAlreadyOwnedByYou" in reply else status), reply

    def folder_of(self, store: Store) -> Path:
        """Where MinIO keeps the store's copy."""
        return self._kept / "data" / BUCKET / store.folder.relative_to(self._work)

    def url_of(self, store: Store) -> str:
        """Where the store's copy is, uploaded if it is missing or out of date."""
        prefix = store.folder.relative_to(self._work).as_posix()
        url, receipt = f"{self.url}/{prefix}", self._kept / f"{prefix.replace('/', '-')}.uploaded"
        if receipt.exists() and receipt.read_text() == store.build:
            return url
        print(f"uploading {url}", file=sys.stderr)
        receipt.unlink(missing_ok=True)
        fs = s3fs.S3FileSystem(**self.options)
        if old := fs.find(url):
            fs.rm(old)

        def upload(path: Path) -> None:
            key = f"/{BUCKET}/{prefix}/{path.relative_to(store.folder).as_posix()}"
            status, reply = self.request("PUT", key, path.read_bytes())
            if status != 200:
                raise OSError(f"MinIO refused {key}: {reply!r}")

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(upload, store.files()))
        receipt.write_text(store.build)
        return url
