"""A loopback HTTP proxy that adds latency and faults, and counts requests and bytes.

    with Proxy(server.port) as proxy:       # clients use proxy.endpoint
        proxy.delay(0.03)
        proxy.fail(503, every=5)
        proxy.fail(403, method="PUT", match="/c/0")
        ...
        proxy.traffic().requests["GET"]

It runs this file in a process of its own, which takes commands as lines of JSON and ends when its input does.
Responses pass through unparsed, which keeps it cheap: clients do not pipeline, so none can be confused with another.
"""

import asyncio
import json
import re
import socket
import struct
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

FAULTS = {
    "cut": "send half of the response, then close",
    "reset": "reset the connection",
    "stall": "never answer",
    "stall_body": "send half of the response, then nothing",
    "trickle": "send the response in twenty pieces, 50 ms apart",
    "lose_reply": "let the server act, then reset the connection",
    "corrupt": "flip a bit in the last byte of the response",
    "ignore_range": "answer with the whole object; the Range header must not be a signed one",
    "partial_as_200": "give a partial answer the status 200",
    "pass": "do nothing, and shield the request from later rules",
}
_CODES = {
    403: "AccessDenied",
    404: "NoSuchKey",
    409: "ConditionalRequestConflict",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
}


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    fault: int | str | None


@dataclass
class Traffic:
    log: list[Request]
    bytes: int
    """Sent to clients, with the headers."""
    uploaded: int
    peak_connections: int

    @property
    def requests(self) -> Counter[str]:
        return Counter(request.method for request in self.log)


class Proxy:
    def __init__(self, upstream_port: int) -> None:
        self._upstream_port = upstream_port
        self._lock = threading.Lock()

    def __enter__(self) -> "Proxy":
        command = [sys.executable, "-I", __file__, str(self._upstream_port)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        self.port = int(self._process.stdout.readline())
        self.endpoint = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_) -> None:
        with self._process:
            self._process.kill()

    def delay(self, seconds: float) -> None:
        """Hold every request for this long."""
        self._ask("delay", seconds)

    def fail(self, fault, *, every=1, times=None, method=None, match="", code=None, region="", header="") -> None:
        """Add a rule: an HTTP status, with an S3 error `code`, `region` and a `header` line, or one of `FAULTS`.

        It hits every nth request that has the `method` and whose path or headers hold the regular expression
        `match`, at most `times` times. The first rule that is due wins.
        """
        if not isinstance(fault, int) and fault not in FAULTS:
            raise ValueError(f"{fault!r} is not a status or one of {list(FAULTS)}")
        error = f"<Code>{code or _CODES.get(fault, 'Error')}</Code><Message>injected</Message><Region>{region}</Region>"
        self._ask("fail", fault, every, times, method, match, [header, f"<Error>{error}</Error>"])

    def heal(self) -> None:
        """Drop all rules."""
        self._ask("heal")

    def reset(self) -> None:
        """Drop the rules and the delay, and start counting anew."""
        self.heal()
        self.delay(0)
        self.traffic(clear=True)

    def traffic(self, *, clear: bool = False) -> Traffic:
        """What has passed since the counts were last cleared."""
        log, *counts = self._ask("traffic", clear)
        return Traffic([Request(*entry) for entry in log], *counts)

    def _ask(self, *command):
        with self._lock:
            print(json.dumps(command), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())


@dataclass
class _Rule:
    fault: int | str
    every: int
    times: int | None
    method: str | None
    match: str
    error: list[str]
    seen: int = 0

    def due(self, method: str, head: str) -> bool:
        if self.times == 0 or self.method not in (None, method) or not re.search(self.match, head):
            return False
        self.seen += 1
        return self.seen % self.every == 0


class _State:
    """What the connections share. Its public methods are the commands."""

    def __init__(self, upstream_port: int) -> None:
        self.upstream_port = upstream_port
        self.latency = 0.0
        self.rules: list[_Rule] = []
        self.log: list[tuple] = []
        self.sent = self.uploaded = self.connections = self.peak = 0

    def delay(self, seconds):
        self.latency = seconds

    def fail(self, *rule):
        self.rules.append(_Rule(*rule))

    def heal(self):
        self.rules.clear()

    def traffic(self, clear):
        answer = self.log, self.sent, self.uploaded, self.peak
        if clear:
            self.log, self.sent, self.uploaded, self.peak = [], 0, 0, self.connections
        return answer


_LENGTH = re.compile(r"\r\ncontent-length: *(\d+)", re.I)
_RANGE = re.compile(r"\r\nrange: *([^\r]*)", re.I)
_EXPECT = re.compile(r"\r\nexpect: *100-continue", re.I)


class _Client(asyncio.Protocol):
    """One client's connection, paired with one to the server."""

    def __init__(self, state: _State) -> None:
        self.state = state
        self.loop = asyncio.get_running_loop()
        self.buffer = bytearray()
        self.head = self.upstream = self.fault = self.task = None

    def connection_made(self, transport):
        self.transport = transport
        self.state.connections += 1
        self.state.peak = max(self.state.peak, self.state.connections)

    def connection_lost(self, _):
        self.state.connections -= 1
        if self.upstream:
            self.upstream.close()

    def data_received(self, data):
        self.buffer += data
        if self.head is None:
            end = self.buffer.find(b"\r\n\r\n")
            if end < 0:
                return
            self.head, expects = _EXPECT.subn("", self.buffer[:end].decode("latin-1"))
            del self.buffer[: end + 4]
            self.length = int(found[1]) if (found := _LENGTH.search(self.head)) else 0
            if expects:
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if len(self.buffer) >= self.length:
            head, body, self.head, self.buffer = self.head, self.buffer, None, bytearray()
            self.received(head, body)

    def received(self, head, body):
        state = self.state
        self.method, path, _ = head.split(" ", 2)
        due = [rule for rule in state.rules if rule.due(self.method, head)]
        self.fault, error = (due[0].fault, due[0].error) if due else (None, None)
        if due and due[0].times:
            due[0].times -= 1
        state.log.append((self.method, path, found[1] if (found := _RANGE.search(head)) else None, self.fault))
        state.uploaded += len(body)
        if state.latency:
            self.loop.call_later(state.latency, self.act, head, body, error)
        else:
            self.act(head, body, error)

    def act(self, head, body, error):
        if isinstance(self.fault, int):
            header, text = error[0] and f"{error[0]}\r\n", "" if self.method == "HEAD" else error[1]
            self.send(f"HTTP/1.1 {self.fault} Injected\r\n{header}Content-Length: {len(text)}\r\n\r\n{text}".encode())
        elif self.fault == "reset":
            self.reset()
        elif self.fault != "stall" and not self.transport.is_closing():
            if self.fault == "ignore_range":
                head, self.fault = _RANGE.sub("", head), None
            self.held = bytearray()
            request = head.encode("latin-1") + b"\r\n\r\n" + body
            if self.upstream:
                self.upstream.write(request)
            else:
                self.task = self.loop.create_task(self.connect(request))

    async def connect(self, request):
        try:
            address = "127.0.0.1", self.state.upstream_port
            self.upstream, _ = await self.loop.create_connection(lambda: _Upstream(self), *address)
        except OSError:
            return self.reset()
        if self.transport.is_closing():
            return self.upstream.close()
        self.upstream.write(request)

    def answered(self, data):
        if self.fault in (None, "pass"):
            return self.send(data)
        self.held += data
        head, complete, body = bytes(self.held).partition(b"\r\n\r\n")
        length = _LENGTH.search(head.decode("latin-1"))
        if complete and (not length or self.method == "HEAD" or len(body) >= int(length[1])):
            self.spoil(head + complete, body)

    def spoil(self, head, body):
        whole = head + body
        if self.fault == "lose_reply":
            self.reset()
        elif self.fault == "corrupt":
            self.send(whole[:-1] + bytes([whole[-1] ^ 1]))
        elif self.fault == "partial_as_200":
            self.send(whole.replace(b"206 Partial Content", b"200 OK", 1))
        elif self.fault == "trickle":
            for i in range(20):
                self.loop.call_later(i * 0.05, self.send, whole[len(whole) * i // 20 : len(whole) * (i + 1) // 20])
        else:
            self.send(head + body[: len(body) // 2] if body else head[:-4])
            if self.fault == "cut":
                self.transport.close()

    def send(self, data):
        if not self.transport.is_closing():
            self.state.sent += len(data)
            self.transport.write(data)

    def reset(self):
        if not self.transport.is_closing():
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.transport.abort()


class _Upstream(asyncio.Protocol):
    def __init__(self, client: _Client) -> None:
        self.client = client
        self.data_received = client.answered

    def connection_lost(self, _):
        self.client.upstream = None
        if self.client.fault not in ("trickle", "stall_body"):  # those go on after a server without keep-alive left
            self.client.transport.close()


async def _serve(upstream_port: int) -> None:
    loop, state, commands = asyncio.get_running_loop(), _State(upstream_port), asyncio.StreamReader()
    server = await loop.create_server(lambda: _Client(state), "127.0.0.1", 0, backlog=1024)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    print(server.sockets[0].getsockname()[1], flush=True)
    async for line in commands:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(state, name)(*arguments)), flush=True)


if __name__ == "__main__":
    import resource

    _soft, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # two sockets for each client; macOS allows 256
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(_soft, min(_hard % 2**63, 8192)), _hard))
    asyncio.run(_serve(int(sys.argv[1])))
