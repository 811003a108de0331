"""Copies of bytes, a vector at a time."""

from typing import Any

from tilestream._kernels.machine import I8, Buffer, Memory, Value, compiled, instructions, load8, store8


def _copier(count: int) -> Any:
    def copy(source: Memory, at: Value, target: Memory, to: Value) -> None:
        target.store(to, source.load(I8, at, count))

    return instructions(copy)


copy2, copy4, copy8, copy16, copy32 = map(_copier, (2, 4, 8, 16, 32))


@compiled
def tail(buffer: Buffer, start: int) -> Buffer:
    return buffer[0] + start, buffer[1] - start


@compiled
def copy_bytes(source: Buffer, at: int, target: Buffer, to: int, count: int) -> None:
    """It touches no others. The last vector overlaps the one before."""
    if count >= 32:
        for done in range(0, count - 32, 32):
            copy32(source, at + done, target, to + done)
        copy32(source, at + count - 32, target, to + count - 32)
    elif count >= 8:
        for done in range(0, count - 8, 8):
            copy8(source, at + done, target, to + done)
        copy8(source, at + count - 8, target, to + count - 8)
    else:
        for done in range(count):
            store8(target, to + done, load8(source, at + done))
