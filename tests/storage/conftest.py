import random
import uuid

import pytest

from tests.support.web import make_certificate
from tilestream._storage import open_store


@pytest.fixture(autouse=True)
def syncing(monkeypatch, real_fsync):
    monkeypatch.setattr("os.fsync", real_fsync)


@pytest.fixture(scope="session")
def data():
    return random.Random(0).randbytes(100_000)


@pytest.fixture
def filled(s3, data):
    """An S3 store that holds `data` as "p/a", whose client is new and has made its first read."""
    s3.options["config_kwargs"] = {"user_agent_extra": uuid.uuid4().hex}
    store = open_store(s3.url, s3.options)
    store.write("p/a", data)
    store.read_versioned("p/a")
    s3.proxy.reset()
    return store


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("tilestream._storage.responses.Patience.SHORTEST", 0.1)


@pytest.fixture(params=["kernel", "twin"])
def either_transfer(request, drop_kernels):
    if request.param == "twin":
        drop_kernels()
    return request.param


@pytest.fixture
def certificate(tmp_path):
    return make_certificate(tmp_path)
