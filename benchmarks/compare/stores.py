"""Builds each contender's store once, and remembers what that took."""

import json
import shutil
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .contenders import STORE_SETTINGS
from .job import Job
from .process import run_task


@dataclass(frozen=True)
class Store:
    folder: Path
    nbytes: int
    ingest_seconds: float | None = None
    build: str = "sources"
    """Differs after a rebuild."""

    def files(self) -> Iterator[Path]:
        return _files(self.folder)

    def warm(self) -> None:
        """Bring it into the page cache, so that the disk is not measured too."""
        buffer = bytearray(1 << 20)
        for path in self.files():
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def discard_stores(work: Path, sources: str, module: str, baseline: bool) -> None:
    """Without its receipt, a store is built again when it is next used."""
    for receipt in (work / "stores" / sources / module).glob("*.json"):
        if receipt.stem.endswith("-baseline") == baseline:
            receipt.unlink()


def load_store(job: Job, work: Path) -> Store:
    """The store for a job's sources and settings, built on first use."""
    if job.module in ("files", "dali"):
        return Store(job.sources.folder, job.sources.nbytes)
    name = "-".join(f"{key}_{job.settings[key]}" for key in STORE_SETTINGS if key in job.settings) or "default"
    name += "-baseline" * bool(job.checkout)  # an earlier release may not read this one's format
    folder = work / "stores" / job.workload.sources / job.module / name
    receipt = folder.with_name(f"{name}.json")
    if not receipt.exists():
        print(f"building {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        result = run_task("prepare", replace(job, store=str(folder)))
        nbytes = sum(path.stat().st_size for path in _files(folder))
        receipt.write_text(json.dumps({**result, "nbytes": nbytes, "build": uuid.uuid4().hex}))
    return Store(folder, **json.loads(receipt.read_text()))
