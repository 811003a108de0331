"""Retries, stalls and messages, for reads on both clients and for writes."""

import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.s3_server import SECRET, free_port
from tilestream._storage import open_store
from tilestream._storage.network import connection_limit
from tilestream._storage.responses import Patience, promised_length
from tilestream._storage.retry import Transient
from tilestream._storage.scope import Cancelled, Scope
from tilestream.errors import AccessError, ConflictError, MissingError, StorageError

LEAN = "User-Agent: tilestream"


@pytest.fixture(params=["lean", "lean without the kernel", "s3fs"])
def store(request, monkeypatch, drop_kernels):
    if request.param == "lean without the kernel":
        drop_kernels()
    if request.param == "s3fs":
        monkeypatch.setattr("tilestream._storage.s3.reader._STRIKES", 0)
    return request.getfixturevalue("filled")


@pytest.mark.parametrize("fault", [503, 500, 429, "cut", "reset", "stall", "stall_body"])
def test_a_passing_fault_is_retried(s3, store, data, fault, impatient):
    times = 1 if "stall" in str(fault) else 3
    s3.proxy.fail(fault, times=times)
    assert store.read_ranges([("p/a", 7, 5000)]) == [data[7:5007]]
    assert len(s3.proxy.traffic().log) > times


def test_an_epoch_under_constant_faults(s3, filled, data):
    s3.proxy.fail(503, every=5)
    s3.proxy.fail("cut", every=7)
    scope = Scope()

    def read(first):
        with scope.entered():
            return filled.read_ranges([("p/a", start, 100) for start in range(first, first + 50)])

    with ThreadPoolExecutor(8) as pool:
        found = [piece for pieces in pool.map(read, range(0, 400, 50)) for piece in pieces]
    assert found == [data[start : start + 100] for start in range(400)]
    counts = scope.counts()
    assert counts["requests"] == 400 + counts["retries"] >= len(s3.proxy.traffic().log) > 500


def test_as_many_reads_are_under_way_as_there_may_be_connections(s3, filled, monkeypatch):
    monkeypatch.setattr(Patience, "seconds", lambda *_: 1000)
    s3.proxy.fail("stall")
    scope = Scope()

    def read():
        with scope.entered(), pytest.raises(Cancelled):
            filled.read_ranges([("p/a", start, 1) for start in range(1000)])

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        while len(s3.proxy.traffic().log) < connection_limit() and not reading.done():
            time.sleep(0.01)
        scope.cancelled.set()
    reading.result()
    s3.proxy.heal()
    filled.read_objects(["p/a"])
    assert scope.counts()["requests"] == connection_limit() == len(s3.proxy.traffic().log) - 1


def test_a_slow_read_that_progresses_is_no_stall(s3, store, data, monkeypatch):
    monkeypatch.setattr(Patience, "seconds", lambda *_: 0.8)  # the whole takes longer
    s3.proxy.fail("trickle")
    assert store.read_objects(["p/a"]) == [data]


def test_patience_follows_latency():
    patience = Patience()
    for latency, expected in ((0.01, 1), (0.5, 3), (60, 15)):
        for _ in range(200):
            patience.saw(latency)
        assert patience.seconds(0) == pytest.approx(expected, rel=0.01)
        assert patience.seconds(1) == pytest.approx(min(2 * expected, 15), rel=0.01)


@pytest.mark.parametrize("header", ["bytes 0-9/100", "bytes 10-18/100", "bytes 10-20/100", "bytes */100", ""])
def test_another_range_than_was_asked_for_is_refused(header):
    with pytest.raises(Transient):
        promised_length((10, 10), header)


def test_a_server_that_ignores_range(s3, filled, data):
    s3.proxy.fail("ignore_range", match=LEAN)
    assert filled.read_ranges([("p/a", 50, 10), ("p/a", 0, 10)]) == [data[50:60], data[:10]]


def test_a_server_that_calls_a_partial_answer_200_costs_no_second_request(s3, filled, data):
    s3.proxy.fail("partial_as_200", match=LEAN)
    assert filled.read_ranges([("p/a", 50, 10), ("p/a", 0, 10)]) == [data[50:60], data[:10]]
    assert [request.fault for request in s3.proxy.traffic().log] == ["partial_as_200"] * 2


def test_a_lasting_500_blames_the_service_and_only_one_layer_retries(s3, filled, no_backoff):
    s3.proxy.fail(500)
    with pytest.raises(StorageError, match=r"zarr.json: the storage service is failing.*20 attempts.*HTTP 500"):
        filled.read_versioned("zarr.json")
    assert len(s3.proxy.traffic().log) == 20


@pytest.mark.parametrize(
    ("status", "code", "error", "words"),
    [
        (403, "AccessDenied", AccessError, "access is forbidden"),
        (400, "ExpiredToken", AccessError, "credentials have expired"),
        (403, "InvalidAccessKeyId", AccessError, "credentials were not accepted"),
        (404, "NoSuchBucket", MissingError, "the bucket 'test' does not exist"),
        (403, "InvalidObjectState", AccessError, "InvalidObjectState"),
        (400, "InvalidRequest", StorageError, "refused the request"),
    ],
)
def test_each_refusal_has_its_message(s3, filled, status, code, error, words):
    s3.proxy.fail(status, code=code)
    with pytest.raises(error, match=f"{s3.url}/p/a: .*{words}") as caught:
        filled.read_ranges([("p/a", 0, 10)])
    assert caught.value.__cause__ is caught.value.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(filled)


def test_a_missing_bucket_is_not_an_empty_store(s3):
    store = open_store("s3://no-such-bucket/data", s3.options)
    for call in (store.read_versioned, store.children):
        with pytest.raises(MissingError, match="bucket 'no-such-bucket' does not exist"):
            call("a")


@pytest.mark.parametrize(
    ("user", "words"), [("", r"http://127.0.0.1:\d+ is unreachable.*5 attempts"), ("user:hunter2222@", "s3fs does not")]
)
def test_a_bad_endpoint(user, words):
    store = open_store("s3://test/data", {"endpoint_url": f"http://{user}127.0.0.1:{free_port()}"})
    with pytest.raises(StorageError, match=f"data/a: {words}") as caught:
        store.read_objects(["a"])
    assert "hunter2222" not in "".join(traceback.format_exception(caught.value))


def test_cancelling_calls_off_a_read(s3, store, data, monkeypatch):
    monkeypatch.setattr(Patience, "seconds", lambda *_: 1000)
    s3.proxy.fail("stall")
    scope = Scope()
    timer = threading.Timer(0.1, scope.cancelled.set)
    timer.start()
    with scope.entered(), pytest.raises(Cancelled):
        store.read_ranges([("p/a", i, 1) for i in range(1000)])
    timer.join()
    s3.proxy.heal()
    assert store.read_objects(["p/a"]) == [data]  # which needs one of the connections that were all taken


def test_ctrl_c_interrupts_a_read(s3, filled):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    s3.proxy.fail("stall")
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # SIGINT may be ignored in a background job
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        filled.read_objects(["p/a"])
    timer.join()
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("fault", [503, 409, "reset", "lose_reply"])
def test_writes_and_swaps_are_retried(s3, fault):
    store = open_store(s3.url, s3.options)
    for write in (
        lambda: store.write("a", b"data"),
        lambda: store.swap("root", b"one", None),
        lambda: store.swap("root", b"two", store.read_versioned("root")[1]),
    ):
        s3.proxy.fail(fault, method="PUT", match="/(a|root) ", times=1)
        write()
    assert store.read_objects(["a", "root"]) == [b"data", b"two"]


@pytest.mark.parametrize("after_a_fault", [False, True])
def test_the_server_catches_a_writer_that_came_between(s3, after_a_fault):
    store = open_store(s3.url, s3.options)
    store.write("root", b"theirs")
    s3.proxy.fail(404, method="GET", times=1)  # as if theirs had landed just after our look
    s3.proxy.fail(500, method="PUT", match="/root ", times=int(after_a_fault))
    with pytest.raises(ConflictError):
        store.swap("root", b"ours", None)
    assert store.read_versioned("root")[0] == b"theirs"


def test_swap_on_a_server_without_conditional_writes(s3):
    s3.proxy.fail(501, match="(?i)if-none-match")
    store = open_store(s3.url, s3.options)
    store.swap("root", b"one", None)
    with pytest.raises(ConflictError):
        store.swap("root", b"two", None)


def test_an_upload_refused_for_good(s3):
    s3.proxy.fail(403, method="PUT")
    with pytest.raises(AccessError, match="p/a: access is forbidden"):
        open_store(s3.url, s3.options).write("p/a", b"data")


def test_listing_and_deleting_follow_pages(s3, monkeypatch):
    store = open_store(s3.url, s3.options)
    for name in "abcde":
        store.write(f"p/{name}", b"")
    pages = store._pages
    monkeypatch.setattr(store, "_pages", lambda prefix, **arguments: pages(prefix, MaxKeys=2, **arguments))
    assert store.children("p") == list("abcde")
    store.delete_tree("p")
    assert store.children() == []
