"""Containers, cluster mounts and other systems, each imitated."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tilestream as ts
from tests.support.pictures import noise, store
from tilestream import _host


def run(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pods/a", {"pods/cpu.max": "400000 100000", "pods/a/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_cpu_quota(tmp_path, monkeypatch, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(_host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_host, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_host, "_quotas", _host._quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert _host.cores() == cores


def test_a_mount_whose_locks_fail_with_errno_524(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr("fcntl.flock", flock)
    ts.ingest([pixels := noise(9, 9, 3)], tmp_path / "store", progress=False)
    assert (ts.open(tmp_path / "store", disk_cache=tmp_path / "cache").images[0] == pixels).all()


def test_on_windows_the_import_says_what_to_do():
    assert "install it inside WSL" in run("import sys; sys.platform = 'win32'; import tilestream").stderr


def test_with_256_open_files_two_loaders_hide_latency_within_them(s3):
    store([np.zeros((300, 300), np.uint8)] * 32, s3)
    code = f"""import resource, tilestream as ts
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from tilestream._loader import budget
budget.midway_wait = lambda counts: 100
ds = ts.open({s3.url!r}, storage_options={s3.options!r})
loaders = [ds.pytorch(16, transform=lambda s: s["images"][:, :8, :8].sum(), shuffle_buffer_mb=1024) for _ in range(2)]
print([len(list(loader)) for loader in loaders])"""
    result = run(code)
    assert (result.stdout, result.stderr) == ("[2, 2]\n", "")
