import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.ingest.support import arrays, assert_no_garbage, assert_same_dataset, ingest, noise, save
from tilestream.errors import SourceError, StorageError

pytestmark = pytest.mark.usefixtures("small_jobs")


@pytest.fixture
def photos(tmp_path):
    for i in range(7):
        save(tmp_path / "photos" / "ab"[i % 2] / f"{i}.{'png' if i % 3 else 'jpg'}", noise(i, 90, 100 + 80 * i, 3))
    return tmp_path / "photos"


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@dataclass
class Fatal:
    """An image that kills the first worker that reads it."""

    marker: Path
    driver: int
    shape = (4200, 4200)
    dtype = np.dtype(np.uint8)

    def __getitem__(self, window):
        if os.getpid() != self.driver and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.broadcast_to(np.uint8(7), self.shape)[window]


def test_dask_workers_write_to_s3_what_a_local_run_writes(cluster, photos, s3, store, monkeypatch):
    local = ingest(photos, store)
    monkeypatch.setattr("tilestream._ingest.write.worker._Writer", None)  # the driver encodes nothing
    remote = ingest(photos, s3, executor=cluster)
    assert_same_dataset(remote, local)
    assert remote._view.identity == local._view.identity
    assert_no_garbage(s3)


def test_a_killed_dask_worker_changes_nothing(cluster, s3, store, tmp_path):
    images = [*arrays(3), Fatal(tmp_path / "killed", os.getpid()), noise(0, 2000, 2000, 3), *arrays(3, 3)]
    assert_same_dataset(ingest(images, s3, executor=cluster, overviews=False), ingest(images, store, overviews=False))
    assert (tmp_path / "killed").exists()
    assert_no_garbage(s3)


def test_a_bad_file_on_a_dask_worker_is_named(cluster, photos, store):
    (photos / "a" / "2.png").write_bytes(b"?")
    with pytest.raises(SourceError, match=r"a/2\.png"):
        ingest(photos, store, executor=cluster)


def test_a_process_pool(photos, tmp_path, store):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_dataset(ingest(photos, tmp_path / "pooled", executor=pool), ingest(photos, store))
        # Each process has a memory file system of its own, as each machine has a disk.
        with pytest.raises(StorageError, match="they see another disk"):
            ingest(arrays(2), f"memory://{tmp_path.name}", executor=pool)
