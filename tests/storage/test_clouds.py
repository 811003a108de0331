"""gcsfs and adlfs against a mock of their services' reads, in a script, so that what is printed at exit counts."""

import json
import os
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.web import Quiet, serving

SCRIPT = """
import json, multiprocessing, sys, warnings
from tilestream._ingest.sources.places import Places
from tilestream._storage import open_store

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
url, options = sys.argv[1], json.loads(sys.argv[2])
store = open_store(url, options)

def read():
    assert store.read_ranges([("a", start, 2) for start in range(4)]) == [b"01", b"12", b"23", b"34"]

read()
if url.startswith("gs"):
    assert Places(options, None).file(f"{url}/a").read() == b"0123456789"
worker = multiprocessing.get_context("fork").Process(target=read, daemon=True)
worker.start()
worker.join(30)
assert worker.exitcode == 0, "the worker hangs"
read()
"""


class Blobs(Quiet):
    """Every object holds ten digits."""

    def do_GET(self):
        path, whole = unquote(urlsplit(self.path).path), b"0123456789"
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["x-ms-range"] or self.headers["Range"] or "")
        body = whole[int(span[1]) : int(span[2]) + 1] if span else whole
        if path.startswith("/storage/v1"):
            described = {"kind": "storage#object", "name": "store/a", "size": "10", "generation": "1"}
            body = json.dumps(described if "/o/" in path else {"kind": "storage#objects"}).encode()
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("x-ms-blob-type", "BlockBlob")
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize("protocol", ["gs", "az"])
def test_forked_workers_read_and_nothing_is_printed(protocol, certificate):
    with serving(Blobs, certificate if protocol == "gs" else None) as server:  # gcsfs tries gRPC only over TLS
        account = f"AccountName=test;AccountKey=dGVzdA==;BlobEndpoint={server.endpoint}/test"
        options = {"gs": {"token": "anon", "endpoint_url": server.endpoint}, "az": {"connection_string": account}}
        command = [sys.executable, "-c", SCRIPT, f"{protocol}://bucket/store", json.dumps(options[protocol])]
        variables = os.environ | {"SSL_CERT_FILE": certificate}
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
