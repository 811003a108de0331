"""An S3 server on loopback: MinIO if it is on PATH, else moto. `TILESTREAM_TEST_S3` chooses one of `KINDS`."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

KEY = "tilestream-test"
SECRET = "tilestream-test-secret"
BUCKET = "test"
KINDS = ("minio", "moto", "seaweedfs")
DOMAIN = "s3.test"
"""For virtual-host addresses. A test that uses it has to resolve it itself."""


def isolate_from_aws() -> None:
    """Keep this process and its children away from the user's AWS account and from the metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:1",  # so that a forgotten endpoint_url fails here and reaches nobody
        no_proxy=",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1", "localhost", f".{DOMAIN}"])),
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def options_for(endpoint: str) -> dict:
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}


class S3Server:
    """`with S3Server() as server:` gives `.endpoint`, `.options` and an empty bucket at `.url`.

    moto checks no signatures, and forgets everything when it is restarted.
    """

    url = f"s3://{BUCKET}"

    def __enter__(self) -> "S3Server":
        self.kind = os.environ.get("TILESTREAM_TEST_S3") or ("minio" if shutil.which("minio") else "moto")
        if self.kind not in KINDS:
            raise ValueError(f"TILESTREAM_TEST_S3 must be one of {KINDS}, not {self.kind!r}")
        with ExitStack() as stack:
            self._folder = folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tilestream-s3-"))
            for _ in range(3):  # another process can take the port before the server does
                self.port = free_port()
                self.endpoint = f"http://127.0.0.1:{self.port}"
                self.options = options_for(self.endpoint)
                self._launch(stack)
                if self._make_bucket():
                    self._stack = stack.pop_all()
                    return self
            with open(f"{folder}/log") as log:
                raise RuntimeError(f"{self.kind} did not start:\n{log.read()}")

    def __exit__(self, *_) -> None:
        self._stack.close()

    def restart(self) -> None:
        """Kill it, and start it again on the same port and data."""
        self._process.kill()
        self._process.wait()
        self._launch(self._stack)

    def request(self, method: str, path: str, body: bytes = b"", service: str = "s3") -> tuple[int, bytes]:
        """Send a signed request, for set-up that the library has no call for."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        headers = {"Content-Type": "application/x-www-form-urlencoded"} if method == "POST" else {}
        request = AWSRequest(method, self.endpoint + path, headers, body)
        S3SigV4Auth(Credentials(KEY, SECRET), service, "us-east-1").add_auth(request)
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)) as connection:
            connection.request(method, path, body, dict(request.headers))
            response = connection.getresponse()
            return response.status, response.read()

    def _launch(self, stack: ExitStack) -> None:
        folder = self._folder
        if self.kind == "minio":
            command = ["minio", "server", f"{folder}/data", "--quiet", "--certs-dir", f"{folder}/certs"]
            command += ["--address", f"127.0.0.1:{self.port}"]
        elif self.kind == "seaweedfs":
            command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"]
            command += [f"-s3.port={self.port}", "-s3.port.iceberg=0", f"-s3.domainName={DOMAIN}", "-volume.max=50"]
            command += [f"-{role}.port={free_port()}" for role in ("master", "volume", "filer")]
            command += [f"-{role}.port.grpc={free_port()}" for role in ("master", "volume", "filer", "s3")]
            command += ["-master.volumeSizeLimitMB=100", "-master.peers=none", f"-s3.localSocket={folder}/s3.sock"]
        else:
            command = [sys.executable, "-P", str(Path(__file__).with_name("moto_server.py")), str(self.port)]
        env = {name: value for name, value in os.environ.items() if not name.startswith("MINIO_")}
        env.update(MINIO_ROOT_USER=KEY, MINIO_ROOT_PASSWORD=SECRET, MINIO_UPDATE="off", MINIO_BROWSER="off")
        env.update(MINIO_API_REQUESTS_MAX="4096", MINIO_CALLHOME_ENABLE="off", MINIO_DOMAIN=DOMAIN)
        env.update(MINIO_API_ODIRECT="off", MINIO_SCANNER_SPEED="slowest", GOGC="400")  # these save processor time
        with open(f"{folder}/log", "w") as log:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(command, env=env, cwd=folder, **pipes)
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def _make_bucket(self) -> bool:
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if self.request("PUT", f"/{BUCKET}")[0] == 200:
                    return True
            except (OSError, http.client.HTTPException):
                pass
            time.sleep(0.05)
        return False
