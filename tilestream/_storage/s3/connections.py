"""The smallest HTTP/1.1 client that can GET from S3: keep-alive connections and bodies of a stated length.

Whatever else a server may say is reported as `Unsuitable` and left to s3fs.

Invariants:
- All of this runs on the I/O loop.
- A connection carries one request at a time, and is used again only after a response was read to its last byte.
- Busy and idle connections together never number more than `connection_limit()`.
"""

import asyncio
import ssl
from time import monotonic
from typing import Any, NamedTuple

from tilestream._storage.network import connection_limit
from tilestream._storage.retry import Stalled, Transient

_IDLE_SECONDS = 15  # S3 closes an idle connection after about 20
_WATCH_SECONDS = 0.1
_LONGEST_HEAD = 65536


class Unsuitable(Exception):
    """This client cannot get the answer."""


class Endpoint(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None


class Response(NamedTuple):
    status: int
    content_range: str | None
    body: bytes
    latency: float
    retry_after: str | None = None


class _Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, buffer: memoryview) -> None:
        self.reusable = False
        self.deadline = 0.0
        self._buffer = buffer
        self._answer: asyncio.Future[Response] | None = None

    def ask(self, request: bytes, expected_status: int, patience: float) -> asyncio.Future[Response]:
        self._answer = asyncio.get_running_loop().create_future()
        self._expected_status = expected_status
        self._patience = patience
        self._pieces: list[bytes] = []
        self._head = b""
        self._missing: int | None = None  # bytes of the body still to come, once the head is in
        self._asked = monotonic()
        self.deadline = self._asked + patience
        self.reusable = False
        self.transport.write(request)
        return self._answer

    def fail(self, error: Exception) -> None:
        self.reusable = False
        if self._answer and not self._answer.done():
            self._answer.set_exception(error)
        self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.fail(Transient("the connection was closed before the whole response came"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._answer is None or self._answer.done():
            return self.fail(Unsuitable())
        now = monotonic()
        self.deadline = now + self._patience
        data = bytes(self._buffer[:nbytes])
        if self._missing is None:
            self._head += data
            head, complete, data = self._head.partition(b"\r\n\r\n")
            if not complete:
                return self.fail(Unsuitable()) if len(head) > _LONGEST_HEAD else None
            self._head, self._latency = head.lower(), now - self._asked
            status, length = head[9:12], self._header(b"\r\ncontent-length:") or ""
            if not head.startswith(b"HTTP/1.") or not status.isdigit():
                return self.fail(Unsuitable())
            # Some servers, such as rclone's, call a partial answer 200.
            self._status = 206 if status == b"200" and b"\r\ncontent-range:" in self._head else int(status)
            self._missing = int(length) if length.isdecimal() and b"\r\ntransfer-encoding:" not in self._head else -1
            if self._status != self._expected_status and not 0 <= self._missing <= len(data):
                # The status says enough, and the body may be a whole object or come in chunks.
                return self._answer.set_result(self._response(b""))
        self._pieces.append(data)
        self._missing -= len(data)
        if self._missing < 0:
            self.fail(Unsuitable())
        elif self._missing == 0:
            self.reusable = self._head.startswith(b"http/1.1") and self._header(b"\r\nconnection:") != "close"
            body, self._pieces = b"".join(self._pieces), []
            self._answer.set_result(self._response(body))
            self._answer = None

    def _response(self, body: bytes) -> Response:
        retry_after = self._header(b"\r\nretry-after:") if self._status >= 400 else None
        return Response(self._status, self._header(b"\r\ncontent-range:"), body, self._latency, retry_after)

    def _header(self, marker: bytes) -> str | None:
        _, found, rest = self._head.partition(marker)
        return rest.partition(b"\r\n")[0].strip().decode("latin-1") if found else None


class Connections:
    """The pool of a process. Hold one of `slots()` around each `get`."""

    def __init__(self) -> None:
        self._limit = connection_limit()
        self._slots = asyncio.Semaphore(self._limit)
        self._idle: dict[Endpoint, list[_Connection]] = {}
        self._busy: set[_Connection] = set()
        self._connecting = 0
        self._watching = False
        self._buffer = memoryview(bytearray(256 << 10))  # shared: each read is copied out before the next

    def slots(self) -> asyncio.Semaphore:
        if self._limit != (limit := connection_limit()):  # the program called setrlimit
            self._limit, self._slots = limit, asyncio.Semaphore(limit)
            self._close_idle(keep=limit)
        return self._slots

    async def get(self, origin: Endpoint, request: bytes, expected_status: int, patience: float) -> Response:
        connection = self._take_idle(origin) or await self._connect(origin, patience)
        self._busy.add(connection)
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
        try:
            return await connection.ask(request, expected_status, patience)
        finally:
            self._busy.discard(connection)
            if connection.reusable:
                connection.deadline = monotonic() + _IDLE_SECONDS
                self._idle.setdefault(origin, []).append(connection)
            else:
                connection.transport.abort()

    def _take_idle(self, origin: Endpoint) -> _Connection | None:
        idle = self._idle.get(origin)
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def _connect(self, origin: Endpoint, patience: float) -> _Connection:
        self._close_idle(keep=self._limit - len(self._busy) - self._connecting - 1)
        connection = _Connection(self._buffer)
        self._connecting += 1
        try:
            async with asyncio.timeout(3 * patience):  # a name lookup and two handshakes
                loop = asyncio.get_running_loop()
                await loop.create_connection(lambda: connection, origin.host, origin.port, ssl=origin.tls)
        except OSError:
            raise Unsuitable from None
        finally:
            self._connecting -= 1
        if connection.transport.is_closing():
            raise Transient("the connection was closed at once")
        return connection

    def _close_idle(self, keep: int) -> None:
        for _ in range(sum(map(len, self._idle.values())) - max(keep, 0)):
            max(self._idle.values(), key=len).pop(0).transport.abort()

    def _watch(self) -> None:
        """One timer for all connections costs less than one for each request."""
        now = monotonic()
        for connection in self._busy:
            if now > connection.deadline:
                connection.fail(Stalled())
        for origin, idle in list(self._idle.items()):
            while idle and now > idle[0].deadline:
                idle.pop(0).transport.abort()
            if not idle:
                del self._idle[origin]
        self._watching = bool(self._busy or self._idle)
        if self._watching:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
