"""Reads from a fast server, with and without TLS."""

import pytest

import tilestream as ts
from tests.support.nginx import Nginx
from tests.support.pictures import noise

pytestmark = pytest.mark.skipif(not Nginx.installed, reason="needs nginx on PATH")


@pytest.mark.parametrize("tls", [False, True])
def test_a_served_folder_reads_as_the_folder(tmp_path, tls):
    local = ts.ingest([noise(300, 300, 3)] * 2, tmp_path / "x.zarr", progress=False)
    with Nginx(tmp_path, tls=tls, log=True) as server:
        served = ts.open(f"{server.url}/x.zarr", storage_options=server.options)
        assert (served.images[1] == local.images[1]).all()
        assert (200, (tmp_path / "x.zarr/zarr.json").stat().st_size, "/test/x.zarr/zarr.json") in server.answers()
