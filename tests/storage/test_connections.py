"""The lean client against servers that MinIO does not imitate: TLS, chunks, no keep-alive."""

import pytest

from tests.support.web import Quiet, serving
from tilestream._storage import open_store
from tilestream.errors import StorageError

BODY = bytes(range(256)) * 2000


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
        self.wfile.write(BODY)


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
