import errno
import fcntl
import os
import subprocess
import sys

import pytest

from tilestream._storage import open_store
from tilestream.errors import AccessError, ConflictError, StorageError


def failing(monkeypatch, module, name, code, times=10**9):
    real, left = getattr(module, name), [times]

    def fake(*args, **kwargs):
        left[0] -= 1
        if left[0] >= 0:
            raise OSError(code, os.strerror(code))
        return real(*args, **kwargs)

    monkeypatch.setattr(module, name, fake)


def test_paths_become_absolute_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "a b"
    for url in ("a b", "~/a b/", folder, folder.as_uri(), f"file://{folder}"):
        assert open_store(url).url == str(folder)
    assert not folder.exists()


def test_importing_is_light():
    code = (
        "import sys, tilestream._storage.caches.cached; assert not {'s3fs', 'aiohttp', 'botocore'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_flaky_mount_is_retried(tmp_path, monkeypatch, no_backoff):
    store = open_store(tmp_path)
    store.write("p/a", b"data")
    failing(monkeypatch, os, "pread", errno.EIO, times=3)
    failing(monkeypatch, os, "listdir", errno.EIO, times=3)
    assert store.read_ranges([("p/a", 1, 2)]) == [b"at"]
    assert store.children("p") == ["a"]


def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path, monkeypatch, no_backoff):
    failing(monkeypatch, os, "listdir", errno.EIO)
    with pytest.raises(StorageError, match="/p: the disk or mount is failing"):
        open_store(tmp_path).children("p")


@pytest.mark.parametrize(
    ("code", "error", "words"), [(errno.ENOSPC, StorageError, "disk is full"), (errno.EACCES, AccessError, "forbidden")]
)
def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch, code, error, words):
    failing(monkeypatch, os, "fsync", code)
    with pytest.raises(error, match=f"/a: .*{words}"):
        open_store(tmp_path).write("a", b"data")
    assert os.listdir(tmp_path) == []


def test_a_file_in_the_way(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConflictError, match="is a file"):
        open_store(tmp_path / "file").write("p/a", b"data")


def test_swap_on_a_mount_with_no_locks_links_or_sync(tmp_path, monkeypatch):
    for module, name in ((fcntl, "flock"), (os, "link"), (os, "fsync")):
        failing(monkeypatch, module, name, errno.ENOTSUP)
    store = open_store(tmp_path)
    store.swap("root", b"one", None)
    with pytest.raises(ConflictError):
        store.swap("root", b"two", None)
    assert os.listdir(tmp_path) == ["root"]


def test_a_writer_killed_in_a_swap_blocks_nobody(tmp_path):
    code = (
        "import os, sys; from tilestream._storage import open_store\n"
        "os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
        "open_store(sys.argv[1]).swap('root', b'killed', None)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -9
    store = open_store(tmp_path)
    assert store.children() == []
    store.swap("root", b"next", None)
    assert store.children() == ["root"]
