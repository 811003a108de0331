"""A folder served on loopback as a read-only bucket, by a server that takes far less processor time than MinIO.

    with Nginx(folder, tls=True) as server:
        ts.open(f"{server.url}/photos.zarr", storage_options=server.options)      # folder/photos.zarr

It answers `GET` with `Range`, checks no signatures and cannot list.
"""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.s3_server import BUCKET, free_port, options_for
from tests.support.web import make_certificate

_CONFIG = """
daemon off;
master_process off;
user root;  # has no effect on a single process, but the default group may not exist
pid nginx.pid;
worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
    log_format short '$status $body_bytes_sent $uri';
    access_log {access_log};
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
    sendfile on;
    keepalive_timeout 600;
    keepalive_requests 100000000;
    server {{
        listen 127.0.0.1:{port} backlog=4096 {listen};
        {certificate}
        location /{bucket}/ {{ alias "{folder}/"; log_not_found off; }}
    }}
}}
"""


class Nginx:
    """Gives `.url`, `.endpoint`, `.options` and `.pid`, and with TLS `.certificate`, which `.options` trusts."""

    url = f"s3://{BUCKET}"
    installed = shutil.which("nginx") is not None

    def __init__(self, folder, tls: bool = False, log: bool = False) -> None:
        self._folder, self._tls, self._log = Path(folder).resolve(), tls, log

    def __enter__(self) -> "Nginx":
        with ExitStack() as stack:
            self._home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tilestream-nginx-")))
            self.certificate = make_certificate(self._home) if self._tls else None
            for _ in range(3):  # another process can take the port before the server does
                self.port = free_port()
                if self._launch(stack):
                    self.endpoint = f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}"
                    trust = {"client_kwargs": {"verify": self.certificate}} if self._tls else {}
                    self.options = options_for(self.endpoint) | trust
                    self._stack = stack.pop_all()
                    return self
            raise RuntimeError(f"nginx did not start:\n{(self._home / 'error.log').read_text()}")

    def __exit__(self, *_) -> None:
        self._stack.close()

    def answers(self) -> list[tuple[int, int, str]]:
        """With `log=True`: the status, the body's length and the path of each answer so far."""
        lines = (line.split(" ", 2) for line in (self._home / "access.log").read_text().splitlines())
        return [(int(status), int(length), path) for status, length, path in lines]

    def _launch(self, stack: ExitStack) -> bool:
        certificate = f'ssl_certificate "{self.certificate}"; ssl_certificate_key "{self.certificate}";'
        config = _CONFIG.format(
            access_log="access.log short" if self._log else "off",
            port=self.port,
            listen="ssl" if self._tls else "",
            certificate=certificate if self._tls else "",
            bucket=BUCKET,
            folder=self._folder,
        )
        (self._home / "nginx.conf").write_text(config)
        command = ["nginx", "-p", self._home, "-c", "nginx.conf", "-e", "error.log"]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        stack.callback(process.wait)
        stack.callback(process.kill)
        self.pid, deadline = process.pid, time.monotonic() + 30
        while process.poll() is None and time.monotonic() < deadline:
            if (self._home / "nginx.pid").exists():  # written once the port is its own
                with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                    return True
            time.sleep(0.01)
        return False
