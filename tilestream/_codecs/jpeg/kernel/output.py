"""Copying rows that were staged to an output that is not three plain planes: turned, interleaved, grey or narrow."""

from typing import Any, NamedTuple

from tilestream._codecs.jpeg.kernel import scratch
from tilestream._codecs.jpeg.kernel.scratch import STAGED_ROWS, STRIDE
from tilestream._kernels.machine import (
    I8,
    Buffer,
    Memory,
    Value,
    compiled,
    instructions,
    load8,
    region,
    store8,
)

STAGED_PLANE = STAGED_ROWS * STRIDE
_ALPHA = 3
_RUN = 16


class Output(NamedTuple):
    buffer: Buffer
    corner: int
    """Where the first pixel goes."""
    row: int
    column: int
    channel: int
    """The bytes to the next row, column and channel."""
    channels: int


@compiled
def prepare(memory: Buffer) -> None:
    """An output that has alpha is opaque."""
    for i in range(STAGED_PLANE):
        store8(region(memory, scratch.STAGED), _ALPHA * STAGED_PLANE + i, 255)


@instructions
def _copy(staged: Memory, at: Value, out: Memory, to: Value) -> None:
    out.store(to, staged.load(I8, at, _RUN))


@instructions
def _mirror(staged: Memory, at: Value, out: Memory, to: Value) -> None:
    out.store(to - (_RUN - 1), staged.load(I8, at, _RUN).picked(range(_RUN)[::-1]))


def _interleaver(channels: int) -> Any:
    def interleave(staged: Memory, at: Value, out: Memory, to: Value) -> None:
        r, g, b, a = (staged.load(I8, at + plane * STAGED_PLANE, _RUN) for plane in range(4))
        out.store(to, r.joined(g).picked([c * _RUN + x for x in range(_RUN) for c in range(channels)], b.joined(a)))

    return instructions(interleave)


_interleave_rgb, _interleave_rgba = _interleaver(3), _interleaver(4)


@instructions
def _transpose(staged: Memory, at: Value, down: Value, out: Memory, to: Value, across: Value) -> None:
    """8 rows that are `down` apart, as the columns of 16 rows that are `across` apart."""
    rows = [staged.load(I8, at + down * y, _RUN) for y in range(8)]
    for _ in range(3):
        rows = [half for y in range(4) for half in rows[y].zipped(rows[y + 4])]
    for x in range(_RUN):
        out.store(to + across * x, rows[x // 2].picked(range(x % 2 * 8, x % 2 * 8 + 8)))


@compiled
def copy_staged(memory: Buffer, components: int, out: Output, corner: int, height: int, width: int) -> None:
    """Where a size is no multiple of a vector's, the last vector overlaps the one before."""
    staged, runs = region(memory, scratch.STAGED), -(-width // _RUN)
    packed = components == 3 and out.channel == 1 and out.column == out.channels and width >= _RUN
    for channel in range(1 if packed else out.channels):
        alpha = channel == out.channels - 1 and out.channels % 2 == 0
        plane = (_ALPHA if alpha else min(channel, components - 1)) * STAGED_PLANE
        first = corner + channel * out.channel
        if abs(out.row) == 1 and height >= 8 and width >= _RUN and not packed:
            for block in range(-(-height // 8)):
                y = min(8 * block, height - 8) + (7 if out.row < 0 else 0)
                for run in range(runs):
                    x = min(_RUN * run, width - _RUN)
                    to = first + y * out.row + x * out.column
                    _transpose(staged, plane + y * STRIDE + x, out.row * STRIDE, out.buffer, to, out.column)
            continue
        for y in range(height):
            at, to = plane + y * STRIDE, first + y * out.row
            if not packed and (abs(out.column) != 1 or width < _RUN):
                for x in range(width):
                    store8(out.buffer, to + x * out.column, load8(staged, at + x))
                continue
            for run in range(runs):
                x = min(_RUN * run, width - _RUN)
                if out.column == 1:
                    _copy(staged, at + x, out.buffer, to + x)
                elif out.column == -1:
                    _mirror(staged, at + x, out.buffer, to - x)
                elif out.column == 3:
                    _interleave_rgb(staged, at + x, out.buffer, to + 3 * x)
                else:
                    _interleave_rgba(staged, at + x, out.buffer, to + 4 * x)
