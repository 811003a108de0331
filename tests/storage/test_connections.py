"""The lean client against servers that MinIO does not imitate: TLS, chunks, no keep-alive."""

import datetime
import http.server
import ipaddress
import ssl
import threading
from contextlib import contextmanager

import pytest

from tilestream._storage import open_store
from tilestream.errors import StorageError

BODY = bytes(range(256)) * 2000


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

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

    def log_message(self, *_):
        pass


@contextmanager
def serving(manner="", certificate=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.manner, server.lean, server.handle_error = manner, 0, lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.endpoint = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def certificate(tmp_path):
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (tmp_path / "server.pem").write_bytes(
        builder.add_extension(address, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(tmp_path / "server.pem")


@pytest.mark.parametrize("manner", ["plain", "close", "chunked", "no length"])
def test_any_framing_gives_the_right_bytes(manner):
    with serving(manner) as server:
        store = open_store("s3://bucket", {"endpoint_url": server.endpoint})
        for _ in range(5):
            assert store.read_objects(["a"]) == [BODY]
        assert server.lean == (4 if manner in ("plain", "close") else 3)
        assert store.read_ranges([("a", 300_001, 100_000)]) == [BODY[300_001:400_001]]  # this server ignores Range


def test_tls_trusts_what_s3fs_trusts(certificate):
    with serving(certificate=certificate) as server:
        store = open_store("s3://bucket", {"endpoint_url": server.endpoint, "client_kwargs": {"verify": certificate}})
        assert store.read_objects(["a"] * 4) == [BODY] * 4
        assert server.lean == 3
        with pytest.raises(StorageError, match="certificate is not trusted"):
            open_store("s3://bucket", {"endpoint_url": server.endpoint}).read_objects(["a"])
