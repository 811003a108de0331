"""The LZ4 block format: sequences of a token, literal bytes, and a match that repeats earlier output.

Pixels make short sequences, so the usual one is two copies of a vector and takes no branch.
"""

from llvmlite import ir

from tilestream._codecs.blosc.kernel.vectors import copy16, copy32, copy_bytes, tail
from tilestream._kernels.machine import (
    I8,
    I32,
    Buffer,
    Memory,
    Value,
    compiled,
    instructions,
    load8,
    load16,
    rarely,
)

_VECTOR, _SHORTEST_MATCH = 16, 4
_CONTINUED = 15
"""A length in a token that more bytes add to."""


def _periodic_lanes(period: Value) -> Value:
    """Each lane's number, modulo a period of 1 to 16."""
    builder, lanes = period.builder, ir.VectorType(I8, _VECTOR)
    if (table := builder.module.globals.get("periodic_lanes")) is None:
        rows = [lanes([lane % max(own, 1) for lane in range(_VECTOR)]) for own in range(_VECTOR + 1)]
        table = ir.GlobalVariable(builder.module, ir.ArrayType(lanes, len(rows)), "periodic_lanes")
        table.initializer, table.global_constant, table.linkage = table.value_type(rows), True, "internal"
    return Value(builder, builder.load(builder.gep(table, [I32(0), period.llvm]), align=1))


@instructions
def _repeat(out: Memory, at: Value, period: Value, to: Value) -> None:
    """A vector of the `period` bytes from `at` on, over and over."""
    out.store(to, out.load(I8, at, _VECTOR).looked_up(_periodic_lanes(period)))


@compiled
def _continued(stream: Buffer, at: int, length: int) -> tuple[int, int]:
    """A length with the bytes that add to it, and where those end. If the stream ends first, that is past its end."""
    while at < stream[1]:
        byte = load8(stream, at)
        at, length = at + 1, length + byte
        if byte != 255:
            return length, at
    return length, at + 1


@compiled
def _finish_match(out: Buffer, to: int, offset: int, length: int) -> None:
    """All but its first vector."""
    if offset >= _VECTOR:
        for done in range(_VECTOR, length, _VECTOR):
            copy16(out, to + done - offset, out, to + done)
    else:
        step = _VECTOR - _VECTOR % offset
        for number in range(1, -(-length // step)):
            _repeat(out, to - offset, offset, to + number * step)


@compiled
def decode(stream: Buffer, out: Buffer, size: int, wanted: int) -> bool:
    """At least the first `wanted` bytes of a stream that holds `size`. `out` has `SLACK` more than that."""
    at, to, end = 0, 0, stream[1]
    while to < wanted and at < end:
        token = load8(stream, at)
        literals, length = token >> 4, (token & 15) + _SHORTEST_MATCH
        if rarely((literals == _CONTINUED) | (at + 1 + _VECTOR > end)):
            literals, at = _continued(stream, at + 1, literals) if literals == _CONTINUED else (literals, at + 1)
            if at + literals > end or to + literals > size:
                return False
            if at + literals + 64 > end:
                copy_bytes(stream, at, out, to, literals)
                if at + literals + 2 > end:  # the last sequence has no match
                    return at + literals == end and to + literals == size
            else:
                for done in range(0, literals, 64):
                    copy32(stream, at + done, out, to + done)
                    copy32(stream, at + done + 32, out, to + done + 32)
        else:
            at += 1
            copy16(stream, at, out, to)
        offset = load16(tail(stream, at + literals), 0)
        at, to = at + literals + 2, to + literals
        if rarely((offset == 0) | (offset > to)):
            return False
        _repeat(out, to - offset, min(offset, _VECTOR), to)
        if rarely(length > _VECTOR):
            if length == _CONTINUED + _SHORTEST_MATCH:
                length, at = _continued(stream, at, length)
            if at > end or to + length > size:
                return False
            _finish_match(out, to, offset, length)
        to += length
    return wanted <= to < size
