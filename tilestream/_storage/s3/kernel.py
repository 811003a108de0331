"""The kernel that sends or receives on many sockets in one call. `transfers.py` calls it, and has its twin.

It also knows the *usual* head, that of exactly the range that was asked for on a connection that stays open, and then
goes straight on to the body. Any other head is left as it came, for `connection.py` to read.
"""

from typing import Any

from tilestream._kernels.machine import (
    I8,
    I32,
    I64,
    Buffer,
    Memory,
    Value,
    c_function,
    compiled,
    instructions,
    libc,
    load8,
    load64,
    store64,
)
from tilestream._storage.s3.columns import SocketColumn

_SSL_ERROR_WANT_READ = 2
_LARGEST_READ = 1 << 30  # OpenSSL counts in 32 bits
_MARGIN = 32  # bytes that a comparison may look past the start of a line
_DESCRIPTOR, _SESSION, _ADDRESS, _SIZE, _BODY, _LENGTH, _FIRST = map(int, SocketColumn)
_ROW_BYTES = 8 * len(SocketColumn)
_CR, _SPACE, _DASH, _SLASH, _ZERO, _NINE = b"\r -/09"

_recv, _send = (libc(name, I64, I32, I64, I64, I32) for name in ("recv", "send"))
_memcpy = libc("memcpy", I64, I64, I64, I64)


@instructions
def _plain_read(descriptor: Value, address: Value, size: Value) -> Value:
    return _recv(descriptor, address, size, size * 0)


@instructions
def _plain_write(descriptor: Value, address: Value, size: Value) -> Value:
    return _send(descriptor, address, size, size * 0)


@instructions
def _copy(target: Value, source: Value, size: Value) -> Value:
    return _memcpy(target, source, size)


@instructions
def _tls_move(function: Value, session: Value, address: Value, size: Value) -> Value:
    """`SSL_read` or `SSL_write`."""
    return c_function(I32, I64, I64, I32)(function, session, address, size)


@instructions
def _tls_error(get_error: Value, clear_error: Value, session: Value, result: Value) -> Value:
    """Why a call moved nothing. The thread's errors are cleared, or they would be blamed on its next call."""
    error = c_function(I32, I64, I32)(get_error, session, result)
    c_function(None)(clear_error)
    return error


def _differs_from(text: bytes) -> Any:
    """Gives 0 if the text stands at some place, in either case."""

    def differs(head: Memory, at: Value) -> Value:
        found = head.load(I8, at, len(text))
        case, wanted = ([0x20 * chr(code).isalpha() for code in text], list(text))
        lowered = found | Value(at.builder, found.llvm.type(case))
        return (lowered - Value(at.builder, found.llvm.type(wanted))).where("!=", 0)

    return instructions(differs)


_not_partial = _differs_from(b"http/1.1 206 ")
_not_line_end = _differs_from(b"\r\n")
_not_length = _differs_from(b"content-length:")
_not_range = _differs_from(b"content-range:")
_not_bytes = _differs_from(b" bytes ")
_not_encoding = _differs_from(b"transfer-encoding:")
_not_connection = _differs_from(b"connection:")
_not_keep_alive = _differs_from(b"connection: keep-alive\r")


@compiled
def _number(head: Buffer, at: int, stop: int, ending: int) -> tuple[int, int]:
    """The digits that stand before `ending`, or -1, and the place after that."""
    value, start = 0, at
    while at < stop and at - start < 18 and _ZERO <= load8(head, at) <= _NINE:
        value = 10 * value + load8(head, at) - _ZERO
        at += 1
    return (value if start < at < stop and load8(head, at) == ending else -1), at + 1


@compiled
def _is_range(head: Buffer, at: int, stop: int, first: int, length: int) -> bool:
    """RFC 9110, 14.4."""
    if _not_bytes(head, at):
        return False
    found_first, at = _number(head, at + 7, stop, _DASH)
    found_last, at = _number(head, at, stop, _SLASH)
    size, at = _number(head, at, stop, _CR)
    return found_first == first and found_last == first + length - 1 and size >= 0


@compiled
def _usual_head_size(head: Buffer, count: int, first: int, length: int) -> int:
    """0 unless the `count` bytes start with a whole head, and that is the usual one."""
    stop = count if count < head[1] - _MARGIN else head[1] - _MARGIN
    if stop < _MARGIN or _not_partial(head, 0):
        return 0
    has_length = has_range = False
    for end in range(stop - 3):
        if _not_line_end(head, end):
            continue
        at = end + 2
        if not _not_line_end(head, at):
            return at + 2 if has_length and has_range else 0
        if not _not_length(head, at):
            has_length = load8(head, at + 15) == _SPACE and _number(head, at + 16, stop, _CR)[0] == length
            if not has_length:
                return 0
        elif not _not_range(head, at):
            has_range = _is_range(head, at + 14, stop, first, length)
            if not has_range:
                return 0
        elif not _not_encoding(head, at) or (not _not_connection(head, at) and _not_keep_alive(head, at)):
            return 0
    return 0


@compiled
def _read(row: Buffer, into: Buffer, count: int, tls: tuple[int, int, int]) -> int:
    """Adds what has come to the `count` bytes that are there. Returns their number, or its complement at the end."""
    (address, size), session = into, load64(row, _SESSION)
    while count < size:
        room = size - count if size - count < _LARGEST_READ else _LARGEST_READ
        if session == 0:
            # An error is taken for "nothing yet": a socket reports one only once, and from then on its end.
            moved = _plain_read(load64(row, _DESCRIPTOR), address + count, room)
            return count + moved if moved > 0 else ~count if moved == 0 else count
        moved = _tls_move(tls[0], session, address + count, room)  # one record at most
        if moved <= 0:
            return count if _tls_error(tls[1], tls[2], session, moved) == _SSL_ERROR_WANT_READ else ~count
        count += moved
    return count


def receive(table: int, rows: int, ssl_read: int, get_error: int, clear_error: int) -> int:
    tls = ssl_read, get_error, clear_error
    for number in range(rows):
        row = table + _ROW_BYTES * number, _ROW_BYTES
        buffer, body = (load64(row, _ADDRESS), load64(row, _SIZE)), (load64(row, _BODY), load64(row, _LENGTH))
        count = _read(row, buffer, 0, tls)
        head_size = _usual_head_size(buffer, count, load64(row, _FIRST), body[1]) if body[1] else 0
        if head_size and count - head_size <= body[1]:
            _copy(body[0], buffer[0] + head_size, count - head_size)
            count = _read(row, body, count - head_size, tls)
        else:
            store64(row, _BODY, 0)
        store64(row, _SIZE, count)
    return 0


def send(table: int, rows: int, ssl_write: int, get_error: int, clear_error: int) -> int:
    for number in range(rows):
        row = table + _ROW_BYTES * number, _ROW_BYTES
        session, address, size = load64(row, _SESSION), load64(row, _ADDRESS), load64(row, _SIZE)
        if session == 0:
            moved = _plain_write(load64(row, _DESCRIPTOR), address, size)
        else:
            moved = _tls_move(ssl_write, session, address, size)
            if moved <= 0:
                _tls_error(get_error, clear_error, session, moved)
        store64(row, _SIZE, moved)
    return 0


ENTRIES = [receive, send]
