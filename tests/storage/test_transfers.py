"""The kernel that receives responses, against its twin."""

import random
import socket
from collections import Counter

import pytest

from tests.support.compiled import BUILDS, checked_kernel
from tests.support.rounds import FUZZ_ROUNDS
from tilestream._kernels import loading
from tilestream._kernels.linking import link
from tilestream._storage.s3 import transfers
from tilestream._storage.s3.connection import Connection, Exchange

ODD_LINES = [
    "Connection: close",
    "connection: Keep-Alive",
    "Connection: keep-alive, close",
    "Transfer-Encoding: chunked",
    "Content-Length: 7",
    "Content-Length:7",
    "Content-Length: 99999999999999999999",
    "Content-Range: bytes 0-6/7",
    "Content-Range: bytes */7",
    "X-Content-Length: 7",
    "",
]


def response(rng, first, body):
    """A right one, or one with a flaw or two."""
    last, length = first + len(body) - 1, len(body)
    first, last, length = (number + rng.choice([0] * 30 + [-1, 1]) for number in (first, last, length))
    size = rng.choice([last + 1, last + 1000, "*"])
    lines = [f"Content-Length: {length}", f"Content-Range: bytes {first}-{last}/{size}", "Server: test"]
    lines += rng.sample(ODD_LINES, rng.choice([0, 0, 0, 1]))
    lines += ["Padding: " + "x" * rng.randrange(8000, 8120)] * (rng.random() < 0.2)
    lines = rng.sample(lines, len(lines) - (rng.random() < 0.05))
    status = rng.choice(["1.1 206"] * 12 + ["1.0 206", "1.1 200", "1.1 416", "1.1 503", "1.1 403"])
    head = bytearray("\r\n".join([f"HTTP/{status} Words", *lines, "", ""]), "ascii")
    if rng.random() < 0.3:
        head[rng.randrange(-min(len(head), 100), 0)] = rng.choice([rng.randrange(256), *b"\r\n 0-/:"])
    return bytes(rng.choice([head, head.upper(), head.lower()])) + body + b"surplus" * (rng.random() < 0.05)


def outcome(pieces, span):
    """What a connection makes of them, whether it is then used again, and whether the kernel knew the head."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        connection, usual = Connection(None, ours), False
        connection.exchange, connection.asked_at = Exchange(b"", span), 0
        for piece in pieces:
            theirs.sendall(piece)
            for _ in range(2):
                ((count, body),) = transfers.receive([connection])
                usual |= bool(body)
                if connection.received(count, body, 0):
                    found = connection.exchange.outcome
                    return found if isinstance(found, bytes) else type(found), connection.reusable, usual
        return None, False, usual


@pytest.mark.parametrize("build", BUILDS)
def test_the_kernel_takes_only_what_the_twin_takes(build, monkeypatch):
    rng, seen, kernel = random.Random(0), Counter(), link(checked_kernel("sockets", build).read_bytes())
    for _ in range(FUZZ_ROUNDS):
        first, body = rng.choice([0, 9, 10**12]), rng.randbytes(rng.choice([1, 7, 100, 9000]))
        whole = response(rng, first, body)
        cut = rng.choice([len(whole), rng.randrange(len(whole)), whole.find(b"\r\n\r\n") + rng.randrange(1, 6)])
        found = []
        for either in (kernel, None):
            monkeypatch.setitem(loading.kernels, "sockets", either)
            found.append(outcome([whole[:cut], whole[cut:]], (first, len(body))))
        assert found[0][:2] == found[1][:2], whole[:300]
        seen[found[0][0] == body, found[0][2]] += 1
    assert min(seen[True, True], seen[True, False], seen[False, False]) > seen.total() / 20


@pytest.mark.parametrize("unread", [b"", b"x"], ids=["closed", "reset"])
def test_the_end_of_a_connection_shows(either_transfer, unread):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as ours:
        connection = Connection(None, ours)
        connection.exchange = Exchange(unread, (0, 5))
        transfers.send([connection])
        with server.accept()[0] as theirs:
            theirs.recv(len(unread), socket.MSG_PEEK) if unread else None
        assert (~0, None) in [*transfers.receive([connection]), *transfers.receive([connection])]
