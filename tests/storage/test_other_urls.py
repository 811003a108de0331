import functools
import http.server
import threading
import traceback
import uuid
import zipfile

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from tests.support.proxy import Proxy
from tests.support.s3_server import free_port
from tilestream._storage import open_store
from tilestream.errors import AccessError, CorruptError, MissingError, StorageError


class Handler(http.server.SimpleHTTPRequestHandler):
    """Ignores Range, as its base does, unless the query says otherwise."""

    def do_GET(self):
        if "ranges" not in self.path or "Range" not in self.headers:
            return super().do_GET()
        with open(self.translate_path(self.path), "rb") as file:
            whole = file.read()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = whole[first : last + 1]
        self.send_response(416 if not body else 200 if "as200" in self.path else 206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("site")
    (folder / "a b").write_bytes(data)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        with Proxy(server.server_port) as proxy:
            yield proxy
        server.shutdown()


@pytest.fixture
def web(server):
    server.reset()
    return server


@pytest.mark.parametrize("query", ["", "?ranges", "?ranges-as200"])
def test_http(web, data, query):
    store = open_store(web.endpoint + query)
    ranges = [("a b", 0, 10), ("a b", 70_000, 20_000), ("a b", 1, len(data) - 1)]
    assert store.read_ranges(ranges) == [data[:10], data[70_000:90_000], data[1:]]
    assert store.read_up_to([("a b", len(data) - 2, 10), ("a b", len(data), 10)]) == [data[-2:], b""]
    assert store.read_objects(["a b"]) == [data] == [store.read_versioned("a b")[0]]
    assert store.read_versioned("lost") is None
    with pytest.raises(CorruptError):
        store.read_ranges([("a b", 1, len(data))])
    with pytest.raises(MissingError, match="/lost does not exist"):
        store.read_objects(["lost"])
    with pytest.raises(AccessError, match="read-only"):
        store.write("b", b"")


@pytest.mark.parametrize("fault", [503, "cut", "reset", "stall"])
def test_http_faults_are_retried(web, data, fault, impatient):
    store = open_store(web.endpoint)
    store.read_objects(["a b"])
    web.fail(fault, times=2)
    assert store.read_ranges([("a b", 90_000, 10)]) == [data[90_000:90_010]]


def test_http_options_are_sent(web, data):
    web.fail("pass", match="X-Pass: yes")
    web.fail(403)
    assert open_store(web.endpoint, {"headers": {"X-Pass": "yes"}}).read_objects(["a b"]) == [data]


@pytest.mark.parametrize("fault", [403, 500, "cut", "unreachable"])
def test_http_errors_keep_secrets(web, fault, no_backoff):
    port = free_port() if fault == "unreachable" else web.port
    if fault != "unreachable":
        web.fail(fault)
    store = open_store(f"http://user:hunter2222@127.0.0.1:{port}/?token=sesame3333")
    with pytest.raises((AccessError, StorageError), match=f"http://127.0.0.1:{port}/a b") as caught:
        store.read_objects(["a b"])
    assert caught.value.__cause__ is caught.value.__context__ is None
    text = "".join(traceback.format_exception(caught.value)) + repr(store)
    assert "hunter2222" not in text and "sesame3333" not in text


def test_a_chained_url(tmp_path, data):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("store/p/a", data)
    store = open_store(f"zip://store::file://{tmp_path}/data.zip")
    assert store.read_ranges([("p/a", i, 5) for i in range(20)]) == [data[i : i + 5] for i in range(20)]
    assert store.children() == ["p"]


def test_an_asynchronous_file_system_that_fails_and_ignores_ranges(data, no_backoff):
    answers = [ConnectionResetError(), data[5:8], data]

    class Flaky(AsyncFileSystem):
        async def _cat_file(self, path, start=None, end=None):
            if isinstance(answer := answers.pop(0), Exception):
                raise answer
            return answer

        async def _info(self, path):
            return {"size": len(data)}

    fsspec.register_implementation("flaky", Flaky, clobber=True)
    assert open_store("flaky://store").read_ranges([("a", 5, 10)]) == [data[5:15]]


def test_another_file_systems_errors_keep_secrets(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("bad password hunter2222 for https://host/a?sig=sesame3333")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    with pytest.raises(AccessError, match=r"forbidden.*bad password \*\*\* for https://host/a\)"):
        open_store(f"memory://{uuid.uuid4().hex}", {"password": "hunter2222"}).read_objects(["a"])


def test_an_unknown_protocol():
    with pytest.raises(ValueError, match="nosuch"):
        open_store("nosuch://a")
