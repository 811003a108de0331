"""Requests for any object of a bucket, modelled on one that s3fs made and that worked.

Copying takes over the endpoint, the addressing style and the region, redirects included, with no rule of our own.
"""

import hashlib
import hmac
import re
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from tilestream._storage.responses import Span, range_header
from tilestream._storage.s3.connections import Endpoint, Unsuitable

_EMPTY_HASH = hashlib.sha256(b"").hexdigest()
_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]*)/s3/aws4_request")
_UNDERSTOOD = {
    "accept-encoding",
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "authorization",
    "range",
    "user-agent",
    "x-amz-checksum-mode",
    "x-amz-content-sha256",
    "x-amz-date",
    "x-amz-security-token",
    "x-amz-user-agent",
    "x-amzn-trace-id",
}


class Route:
    def __init__(self, url: str, headers: Mapping[str, Any], key: str, tls: Callable[[], ssl.SSLContext]) -> None:
        """Raises `Unsuitable` if the model holds anything more than a plain read, such as an encryption key."""
        parts, suffix = urlsplit(url), quote(key)
        text = {name.lower(): value.decode() if isinstance(value, bytes) else value for name, value in headers.items()}
        signature = _SIGNATURE.match(text.get("authorization", ""))
        if set(text) - _UNDERSTOOD or ("authorization" in text and not signature):
            raise Unsuitable
        if parts.query or parts.username or not parts.hostname or not parts.path.endswith(suffix):
            raise Unsuitable
        usual_port = 443 if parts.scheme == "https" else 80
        self.origin = Endpoint(parts.hostname, parts.port or usual_port, tls() if parts.scheme == "https" else None)
        self._host = parts.netloc.lower().removesuffix(f":{usual_port}")
        self._root = parts.path.removesuffix(suffix)
        self._region = signature[1] if signature else None
        self._signing: tuple[str, str, bytes] = ("", "", b"")

    def request(self, key: str, span: Span, credentials: Any) -> bytes:
        path = self._root + quote(key)
        signed = "" if self._region is None else self._sign(path, credentials)
        wanted = f"Range: {range_header(span)}\r\n" if span else ""
        return f"GET {path} HTTP/1.1\r\nHost: {self._host}\r\nUser-Agent: tilestream\r\n{wanted}{signed}\r\n".encode()

    def _sign(self, path: str, credentials: Any) -> str:
        """The headers of AWS Signature Version 4 for a GET with no query, in the steps of its specification."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{now[:8]}/{self._region}/s3/aws4_request"
        headers = f"x-amz-content-sha256:{_EMPTY_HASH}\nx-amz-date:{now}\n"
        names = "host;x-amz-content-sha256;x-amz-date"
        if credentials.token:
            headers += f"x-amz-security-token:{credentials.token}\n"
            names += ";x-amz-security-token"
        canonical_request = f"GET\n{path}\n\nhost:{self._host}\n{headers}\n{names}\n{_EMPTY_HASH}"
        string_to_sign = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical_request.encode()).hexdigest()}"
        # hmac.digest() is shorter, but lets go of the GIL, and getting it back from busy decoders takes long.
        signature = hmac.new(self._signing_key(scope, credentials.secret_key), string_to_sign.encode(), "sha256")
        return headers.replace("\n", "\r\n") + (
            f"Authorization: AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hexdigest()}\r\n"
        )

    def _signing_key(self, scope: str, secret: str) -> bytes:
        if self._signing[:2] != (scope, secret):
            key = f"AWS4{secret}".encode()
            for part in scope.split("/"):
                key = hmac.digest(key, part.encode(), "sha256")
            self._signing = scope, secret, key
        return self._signing[2]
