"""The lean client against servers that MinIO does not imitate: TLS, chunks, no keep-alive."""

import socket
import threading
from pathlib import Path

import pytest

from tests.support.web import Quiet, make_certificate, serving
from tilestream._storage import open_store
from tilestream._storage.scope import Scope
from tilestream.errors import StorageError

BODY = bytes(range(256)) * 2000


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """These tests count requests, and a busy machine must not add any."""
    monkeypatch.setattr("tilestream._storage.responses.Patience.seconds", lambda *_: 60)


class Handler(Quiet):
    def do_GET(self):
        self.server.lean += self.headers["User-Agent"] == "tilestream"
        self.send_response(200)
        if self.server.manner == "chunked":
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY))
            return
        if self.server.manner in ("close", "no length"):
            self.send_header("Connection", "close")
        if self.server.manner != "no length":
            self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        manner = self.server.manner
        if manner in ("cut", "forged"):
            self.server.manner, self.close_connection = "", True
            self.wfile.write(BODY[:50_000])
            if manner == "forged":  # a record that TLS did not make
                socket.socket.sendall(self.connection, b"\x17\x03\x03\x40\x00" + BODY[:0x4000])
            return
        self.wfile.write(BODY)
        if manner == "leaves":  # without a word, as when an idle connection times out
            self.connection.shutdown(socket.SHUT_WR)
            self.close_connection = True
            if self.headers["User-Agent"] == "tilestream" and self.connection.recv(1) == b"":
                self.server.seen_off.set()


@pytest.mark.parametrize("manner", ["plain", "close", "chunked", "no length"])
def test_any_framing_gives_the_right_bytes(manner):
    with serving(Handler, manner=manner, lean=0) as server:
        store = open_store("s3://bucket", {"endpoint_url": server.endpoint})
        for _ in range(5):
            assert store.read_objects(["a"]) == [BODY]
        assert server.lean == (4 if manner in ("plain", "close") else 3)
        assert store.read_ranges([("a", 300_001, 100_000)]) == [BODY[300_001:400_001]]  # this server ignores Range


def test_tls_trusts_what_s3fs_trusts(certificate):
    with serving(Handler, certificate, manner="", lean=0) as server:
        store = open_store("s3://bucket", {"endpoint_url": server.endpoint, "client_kwargs": {"verify": certificate}})
        assert store.read_objects(["a"] * 4) == [BODY] * 4
        assert server.lean == 3
        with pytest.raises(StorageError, match="certificate is not trusted"):
            open_store("s3://bucket", {"endpoint_url": server.endpoint}).read_objects(["a"])


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.2"], ids=["an unknown signer", "another name"])
def test_each_new_connection_checks_the_certificate(tmp_path, certificate, address):
    (tmp_path / "other").mkdir()
    other = make_certificate(tmp_path / "other", address)
    trusted = [certificate] if address == "127.0.0.1" else [certificate, other]
    (tmp_path / "trusted").write_bytes(b"".join(Path(path).read_bytes() for path in trusted))
    with serving(Handler, certificate, manner="close", lean=0) as server:
        options = {"endpoint_url": server.endpoint, "client_kwargs": {"verify": str(tmp_path / "trusted")}}
        store = open_store("s3://bucket", options)
        assert store.read_objects(["a", "a"]) == [BODY] * 2
        server.socket.context.load_cert_chain(other)
        with pytest.raises(StorageError, match="certificate is not trusted"):
            store.read_objects(["a"])
        assert server.lean == 1


@pytest.mark.parametrize("manner", ["cut", "forged"])
def test_a_body_that_breaks_off_under_tls_is_asked_for_again(certificate, either_transfer, manner):
    with serving(Handler, certificate, manner="", lean=0) as server:
        store = open_store("s3://bucket", {"endpoint_url": server.endpoint, "client_kwargs": {"verify": certificate}})
        store.read_objects(["a"])
        server.manner = manner
        with (scope := Scope()).entered():
            assert store.read_objects(["a"]) == [BODY]
        assert (server.lean, scope.counts()["retries"]) == (2, 1)


def test_an_idle_connection_that_the_server_closed_costs_no_retry():
    with serving(Handler, manner="leaves", lean=0, seen_off=threading.Event()) as server:
        (store := open_store("s3://bucket", {"endpoint_url": server.endpoint})).read_objects(["a", "a"])
        assert server.seen_off.wait(10)
        with (scope := Scope()).entered():
            assert store.read_objects(["a"]) == [BODY]
        assert scope.counts() == {"requests": 1, "bytes": len(BODY)}
