"""Reads from a fast server, with and without TLS."""

import random

import pytest

import tilestream as ts
from tests.support.nginx import Nginx
from tests.support.pictures import noise
from tilestream._storage import open_store
from tilestream._storage.s3 import openssl, transfers
from tilestream._storage.scope import Scope

pytestmark = pytest.mark.skipif(not Nginx.installed, reason="needs nginx on PATH")


@pytest.mark.parametrize("tls", [False, True])
def test_a_served_folder_reads_as_the_folder(tmp_path, tls):
    local = ts.ingest([noise(300, 300, 3)] * 2, tmp_path / "x.zarr", progress=False)
    with Nginx(tmp_path, tls=tls, log=True) as server:
        served = ts.open(f"{server.url}/x.zarr", storage_options=server.options)
        assert (served.images[1] == local.images[1]).all()
        assert (200, (tmp_path / "x.zarr/zarr.json").stat().st_size, "/test/x.zarr/zarr.json") in server.answers()


@pytest.mark.parametrize("tls", [False, True, "hidden"])
def test_ranges_of_every_size_take_one_request_each(tmp_path, either_transfer, monkeypatch, tls):
    """The sizes lie around those of a head's buffer, a TLS record and a socket's buffer."""
    rng, in_python, receive = random.Random(0), [], transfers._receive
    (tmp_path / "a").write_bytes(data := rng.randbytes(9 << 20))
    sizes = [0, 1, *(edge - less for edge in (8192, 16384, 32768) for less in range(0, 400, 7)), 8 << 20, 1 << 62]
    ranges = [("a", rng.randrange(1 << 20), size) for size in sizes]
    ranges += [("a", len(data) + start, 100) for start in (-101, -100, -99, -1, 0, 1)]
    monkeypatch.setattr("tilestream._storage.s3.pool.connection_limit", lambda: 20)
    monkeypatch.setattr(transfers, "_receive", lambda *given: in_python.append(count := receive(*given)) or count)
    monkeypatch.setattr("tilestream._storage.responses.Patience.seconds", lambda *_: 60)
    if tls == "hidden":
        monkeypatch.setattr(openssl, "_library", lambda: None)
    with Nginx(tmp_path, tls=bool(tls)) as server:
        (store := open_store(server.url, server.options)).read_ranges([("a", 0, 1)])
        with (scope := Scope()).entered():
            assert store.read_up_to(ranges) == [data[start : start + size] for _, start, size in ranges]
        assert scope.counts()["requests"] == len(ranges) - 1
    without_kernel = either_transfer == "twin" or (tls and not openssl._library())
    assert any(count > 0 for count in in_python) == bool(without_kernel)
