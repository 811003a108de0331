import errno
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilestream as ts
from tests.ingest.support import Inline, arrays, assert_images, assert_no_garbage, folder_of, ingest, reopen
from tilestream._ingest.write import commit as commits
from tilestream.errors import AccessError, ConflictError, CorruptError, MissingError, StorageError

pytestmark = pytest.mark.usefixtures("small_jobs", "no_backoff")


@pytest.mark.parametrize("kind", ["files", "list"])
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_of_two_writers_that_commit_at_once_one_raises(mode, kind, place, tmp_path, monkeypatch):
    if mode != "create":
        ingest(folder_of(tmp_path / "old", arrays(1, 90)) if kind == "files" else arrays(1, 90), place)
    barrier, commit = threading.Barrier(2, timeout=60), commits.write_root
    monkeypatch.setattr(commits, "write_root", lambda *arguments: (barrier.wait(), commit(*arguments)))
    images = [arrays(4), arrays(4, 10)]
    sources = [folder_of(tmp_path / str(n), own) for n, own in enumerate(images)] if kind == "files" else images
    with ThreadPoolExecutor(2) as pool:
        errors = [future.exception() for future in [pool.submit(ingest, one, place, mode=mode) for one in sources]]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], ConflictError)
    assert_images(reopen(place).images, arrays(mode == "append", 90) + images[winner])
    assert_no_garbage(place)


@pytest.mark.parametrize("shared_images", [0, 2])
def test_a_slow_writer_cannot_damage_what_another_has_committed(shared_images, place):
    def slow():
        yield from arrays(shared_images)
        yield from arrays(1, 50)
        ingest(iter(arrays(6)), place)
        yield from arrays(5, 51)

    with pytest.raises(ConflictError, match="another writer"):
        ingest(slow(), place, executor=Inline())
    assert_images(reopen(place).images, arrays(6))
    assert_no_garbage(place)


def test_a_repeated_append_cannot_take_tiles_from_under_another(place):
    def slow():
        yield from arrays(3, 50)
        ingest(iter(arrays(2)), place, mode="append")
        yield from arrays(1, 53)

    ingest(iter(arrays(2)), place)
    with pytest.raises(ConflictError):
        ingest(slow(), place, mode="append", executor=Inline())
    assert_images(reopen(place).images, arrays(2))
    assert_no_garbage(place)


def test_a_commit_that_landed_counts_though_its_reply_was_lost(place, monkeypatch):
    commit = commits.write_root

    def overtaken(*arguments):
        monkeypatch.setattr(commits, "write_root", commit)
        commit(*arguments)
        ingest(arrays(1, 2), place, mode="append")
        raise ConflictError("the repeated request lost")

    monkeypatch.setattr(commits, "write_root", overtaken)
    assert_images(ingest(arrays(2), place).images, arrays(3))
    assert_no_garbage(place)


@pytest.mark.parametrize("room", [0, 3, 9])
def test_a_full_disk_keeps_the_old_dataset_and_is_never_skipped(room, store, monkeypatch):
    ingest(arrays(1, 9), store)
    writes, fsync = iter(range(room)), os.fsync

    def filling(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="disk is full"):
        patch.setattr(os, "fsync", filling)
        ingest(arrays(4), store, mode="overwrite", on_error="skip")
    assert_images(ts.open(store).images, arrays(1, 9))
    assert not list(store.rglob("*.tmp"))
    assert_images(ingest(arrays(4), store, mode="overwrite").images, arrays(4))


@pytest.mark.parametrize(("status", "error"), [(403, AccessError), (500, StorageError)])
@pytest.mark.parametrize("key", [r"field0.*/c\.1\.", "layout0"])
def test_an_upload_that_is_refused_for_good_fails_the_ingest(status, error, key, s3):
    s3.proxy.fail(status, method="PUT", match=key)
    with pytest.raises(error, match=key):
        ingest(arrays(6), s3, on_error="skip")
    with pytest.raises(MissingError, match="incomplete"):
        reopen(s3)
    s3.proxy.heal()
    assert_images(ingest(arrays(6), s3).images, arrays(6))
    assert_no_garbage(s3)


def test_credentials_that_cannot_delete_still_ingest(s3):
    s3.proxy.fail(403, method="DELETE")
    with pytest.warns(UserWarning, match="is whole, but"):
        assert_images(ingest(arrays(2), s3).images, arrays(2))


def test_a_folder_that_cannot_be_listed_gives_no_smaller_dataset(tmp_path, store, monkeypatch):
    for name in "ab":
        folder_of(tmp_path / "in" / name, arrays(1))
    scandir = os.scandir

    def failing(path):
        if str(path).rstrip("/").endswith("in/b"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return scandir(path)

    monkeypatch.setattr("tilestream._storage.retry.FIRST_PAUSE", 0)
    monkeypatch.setattr(os, "scandir", failing)
    with pytest.raises(StorageError, match="in/b"):
        ingest(tmp_path / "in", store, on_error="skip")


def test_verify_names_every_damaged_object(store):
    dataset = ingest([(image * (i > 0), "a") for i, image in enumerate(arrays(8))], store)
    dataset.verify(progress=False)
    shards = sorted(store.glob("tiles-*/*/c.*"))
    damaged = [shards[1], shards[2], shards[3], *store.glob("table-*/column0/c.*"), *store.glob("tiles-*/*/zarr.json")]
    damaged[0].unlink()
    damaged[1].write_bytes(damaged[1].read_bytes()[:-9])
    for path in damaged[2:]:
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(CorruptError, match="has 5 faults") as caught:
        dataset.verify(progress=False)
    assert all(str(path) in str(caught.value) for path in damaged)
    assert not dataset.images[0].any()
