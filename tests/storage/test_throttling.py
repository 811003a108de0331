"""A service that asks for less, and servers with habits of their own."""

import asyncio
import gc
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from email.utils import formatdate

import aiohttp
import botocore.session
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import tilestream as ts
from tests.support.pictures import jpeg, photo, reference
from tests.support.s3_server import S3Server
from tilestream._storage import loop, open_store
from tilestream._storage.retry import ATTEMPTS, Throttled
from tilestream._storage.scope import Scope
from tilestream._storage.throttle import Throttle
from tilestream.errors import AccessError, ConflictError, StorageError

RANGES = [("p/a", start, 10) for start in range(200)]


@pytest.mark.parametrize("fault", [{"fault": 503}, {"fault": 429}, {"fault": 400, "code": "ThrottlingException"}])
@pytest.mark.filterwarnings("ignore:.*is throttling")
def test_throttling_has_no_limit_of_attempts(s3, filled, data, no_backoff, fault):
    s3.proxy.fail(**fault, times=6 * ATTEMPTS)
    assert filled.read_ranges([("p/a", 7, 50)]) == [data[7:57]]
    s3.proxy.fail(**fault, times=ATTEMPTS + 1)
    filled.write("p/b", b"b")
    assert filled.read_objects(["p/b"]) == [b"b"]


def test_requests_dwindle_with_one_warning_and_then_all_arrive(s3, filled, data, monkeypatch):
    monkeypatch.setattr("tilestream._storage.retry.SILENT_SECONDS", 0.2)
    monkeypatch.setattr("tilestream._storage.retry.LONGEST_PAUSE", 0.05)
    s3.proxy.fail(503)
    throttle, found = filled._throttle.get(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (reader := threading.Thread(target=lambda: found.extend(filled.read_ranges(RANGES)))).start()
        while reader.is_alive() and not (throttle._width == throttle._active == 1 and caught):
            time.sleep(0.02)
        s3.proxy.heal()
        reader.join()
    assert found == [data[start : start + 10] for _, start, _ in RANGES] and throttle._width > 100
    assert ["is throttling" in str(own.message) for own in caught] == [True]


def test_lasting_throttling_ends_in_an_error_and_a_refusal_at_once(s3, filled, monkeypatch):
    monkeypatch.setattr("tilestream._storage.retry.THROTTLED_DEADLINE", 0.3)
    s3.proxy.fail(503, match="p/a")
    with pytest.raises(StorageError, match="overloaded"):
        filled.read_ranges(RANGES[:20])
    s3.proxy.reset()
    s3.proxy.fail(403)
    with pytest.raises(AccessError):
        filled.write("p/b", b"b")
    assert s3.proxy.traffic().requests["PUT"] == 1


@pytest.mark.parametrize("write", [False, True])
def test_retry_after_is_waited_for(s3, filled, monkeypatch, write):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr("asyncio.sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    s3.proxy.fail(503, times=1, header="Retry-After: 7")
    filled.write("p/b", b"b") if write else filled.read_ranges(RANGES[:1])
    assert 7 <= max(pauses) < 8


@pytest.mark.parametrize("faults", [[503, 500], [500, 503, 500]])
def test_time_spent_throttled_leaves_the_retries_for_other_faults(s3, filled, data, monkeypatch, faults):
    monkeypatch.setattr("tilestream._storage.retry.DEADLINE", 0.5)
    for fault in faults:
        s3.proxy.fail(fault, times=1, header="Retry-After: 1")
    assert filled.read_ranges(RANGES[:1]) == [data[:10]]


@pytest.mark.parametrize("fault", [{"fault": 429}, {"fault": 400, "code": "ThrottlingException"}])
def test_a_source_that_throttles_is_outlasted_with_one_warning(s3, tmp_path, monkeypatch, no_backoff, fault):
    monkeypatch.setattr("tilestream._storage.retry.SILENT_SECONDS", 0)
    monkeypatch.setattr("tilestream._storage.retry._warned_at", -1e9)
    options = s3.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}  # only to be quick
    open_store(s3.url, options).write("a.jpg", file := jpeg(photo(16, 16)))
    s3.proxy.fail(**fault, method="GET", match="a.jpg", times=30)
    with pytest.warns(UserWarning, match="is throttling") as caught:
        ds = ts.ingest(s3.url, tmp_path / "store", storage_options=options, progress=False)
    assert len(caught) == 1 and (ds.images[0] == reference(file)).all()


def test_the_forms_of_retry_after():
    texts = ["3", "9999", "soon", "-1", None, formatdate(0, usegmt=True), formatdate(time.time() + 999, usegmt=True)]
    assert [Throttled("", text).seconds for text in texts] == [3, 60, 0, 0, 0, 0, 60]


def test_a_cancelled_request_passes_its_turn_on():
    async def enter(throttle):
        async with throttle:
            return True

    async def scene():
        async with (throttle := Throttle()):
            throttle.refused("store", time.monotonic(), again=True)
            first, second = (asyncio.create_task(enter(throttle)) for _ in range(2))
            await asyncio.sleep(0)
        first.cancel()
        return await asyncio.wait_for(second, 5)

    assert asyncio.run(scene())


@pytest.mark.parametrize("fault", [500, 503, 499])
def test_there_is_one_layer_of_retries(s3, filled, no_backoff, fault):
    s3.proxy.fail(fault, times=3)
    with (scope := Scope()).entered():
        filled.write("p/b", b"b")
    assert s3.proxy.traffic().requests["PUT"] == scope.counts()["requests"] == 4


@pytest.mark.parametrize("client", [{}, {"requester_pays": True}], ids=["lean", "s3fs"])
def test_a_restart_of_the_server_passes_in_silence(client, data, caplog, monkeypatch):
    if not shutil.which("minio"):
        pytest.skip("needs MinIO, which keeps its data")
    monkeypatch.setenv("TILESTREAM_TEST_S3", "minio")
    with S3Server() as server, ThreadPoolExecutor(2) as pool:
        (store := open_store(server.url, server.options | client)).write("p/a", data)
        reading, writing = pool.submit(store.read_ranges, RANGES), pool.submit(store.write, "p/b", data * 100)
        time.sleep(0.03)
        server.restart()
        assert reading.result() == [data[start : start + 10] for _, start, _ in RANGES]
        assert writing.result() is None and store.read_objects(["p/b"]) == [data * 100]
    gc.collect()
    assert caplog.records == []


@pytest.mark.parametrize(("error", "shown"), [(aiohttp.ClientConnectionError, 0), (BrokenPipeError, 0), (KeyError, 1)])
def test_an_error_that_a_lost_connection_leaves_behind_is_not_printed(caplog, error, shown):
    async def leave():
        asyncio.get_running_loop().create_future().set_exception(error())

    loop.Running(leave, Scope()).result()
    assert len(caplog.records) == shown


def test_a_server_that_refuses_a_quoted_etag(s3, filled):
    s3.proxy.fail(412, method="PUT", match='(?i)if-match: "')
    _, version = filled.read_versioned("p/a")
    filled.swap("p/a", b"new", version)
    with pytest.raises(ConflictError):
        filled.swap("p/a", b"newer", version)
    assert filled.read_objects(["p/a"]) == [b"new"]


def test_a_server_that_refuses_optional_checksums(s3):
    s3.proxy.fail(403, code="SignatureDoesNotMatch", match="(?i)x-amz-sdk-checksum-algorithm")
    (store := open_store(s3.url, s3.options)).write("a", b"a")
    assert store.read_objects(["a"]) == [b"a"]


@pytest.mark.parametrize(
    ("config", "checksums"),
    [
        ("endpoint_url = {}", False),
        ("services = own\n[services own]\ns3 =\n  endpoint_url = {}", False),
        ("endpoint_url = {}\nrequest_checksum_calculation = when_supported", True),
    ],
)
def test_an_endpoint_from_a_profile_gets_checksums_only_on_request(config, checksums, s3, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[default]\n" + config.format(s3.options.pop("endpoint_url")))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert botocore.session.Session().create_client("s3").meta.endpoint_url == s3.proxy.endpoint  # before any request
    s3.proxy.fail(403, match="(?i)x-amz-sdk-checksum-algorithm")
    with pytest.raises(AccessError) if checksums else nullcontext():
        open_store(s3.url, s3.options).write("a", b"a")
    assert s3.proxy.traffic().requests["PUT"] == 1


def test_a_buffered_file_system_does_not_read_ahead(tmp_path):
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(len(found := MemoryFileSystem.store[self.path].getvalue()[start:end]))
            return found

    class Buffered(MemoryFileSystem):
        cat_file = AbstractFileSystem.cat_file

        @classmethod
        def _strip_protocol(cls, path):
            return MemoryFileSystem._strip_protocol(path.removeprefix("buffered:/"))

        def _open(self, path, mode="rb", **options):
            return File(self, path) if mode == "rb" else super()._open(path, mode, **options)

    fsspec.register_implementation("buffered", Buffered, clobber=True)
    pixels = reference(file := jpeg(photo(2000, 2000), quality=98))
    ds = ts.ingest([file], f"buffered://{tmp_path.name}", progress=False)
    fetched.clear()
    assert (ds.images[0, :224, :224] == pixels[:224, :224]).all() and 0 < sum(fetched) < 400_000
    Buffered().rm(f"/{tmp_path.name}", recursive=True)
