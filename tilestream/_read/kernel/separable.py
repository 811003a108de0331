"""What the two kernels share: working memory, and weighted sums of rows."""

from typing import NamedTuple

import numpy as np

from tilestream._kernels.machine import (
    GROUP,
    I8,
    I16,
    I32,
    I64,
    Buffer,
    Memory,
    Value,
    compiled,
    instructions,
    libc,
    load8,
    load64,
    store8,
    summed,
)
from tilestream._kernels.output import ByteImage

VECTOR = 16 * GROUP
"""In bytes."""
_malloc, _free = libc("malloc", I64, I64), libc("free", I32, I64)


class Taps(NamedTuple):
    first: Buffer
    """Each result's first pixel. The others follow it."""
    weights: Buffer
    stride: int
    """The pairs of weights that each result has room for."""
    pairs: int
    """And those that any result needs."""
    bits: int


@instructions
def _allocate(size: Value) -> Value:
    return _malloc(size)


@instructions
def release(address: Value) -> None:
    _free(address)


@compiled
def allocate(sizes: tuple[int, ...]) -> int:
    """Room for buffers that lie `after` each other, or 0."""
    total = 0
    for size in sizes:
        total += size + 64
    return _allocate(total)


@compiled
def after(previous: Buffer, size: int) -> Buffer:
    end = previous[0] + previous[1]
    return end + (-end & 63), size


@compiled
def load_float(buffer: Buffer, index: int) -> float:
    return float(np.int64(load64(buffer, index)).view(np.float64))


@compiled
def padded(memory: Buffer, source: ByteImage, height: int, width: int) -> ByteImage:
    """A planar copy, in the corner of a larger image."""
    for channel in range(source.channels):
        for y in range(source.height):
            at, to = source.corner + channel * source.channel + y * source.row, (channel * height + y) * width
            for x in range(source.width):
                store8(memory, to + x, load8(source.buffer, at + x * source.column))
    return ByteImage(memory, 0, height, width, source.channels, width, 1, height * width)


def factors(weights: Memory, pair: Value) -> Value:
    return weights.load(I32, pair, 1).picked([0] * (VECTOR // 4)).viewed(I16)


def weighed(
    rows: Memory, at: Value, pitch: Value, weights: Memory, first: Value, pairs: Value, shift: Value
) -> tuple[Value, Value]:
    """A vector of bytes from rows that are `pitch` apart, summed with weights and rounded by `shift` bits.

    The two vectors of 16-bit results are in the order that `zipped` gives.
    """

    def terms(pair: Value) -> list[Value]:
        upper, lower = (rows.load(I8, at + pitch * (pair * 2 + y), VECTOR) for y in range(2))
        own = factors(weights, first + pair)
        return [part.viewed(I16).products(own) for half in upper.zipped(lower) for part in half.zipped(half * 0)]

    shift = shift.spread(I32, VECTOR // 4)
    a, b, c, d = (total >> shift for total in summed((shift * 0 + 1) << (shift - 1), terms, pairs))
    return a.packed(b), c.packed(d)


def turned(rows: list[Value]) -> list[Value]:
    """As many vectors as a 128-bit piece has lanes, with each piece transposed as a block of its own."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [part for y in range(half) for part in rows[y].zipped(rows[y + half])]
    return rows


def stacked(source: Memory, item: object, at: Value, pitch: Value, side: int) -> list[Value]:
    """A block of `side` rows and columns in each piece, the pieces' blocks lying one below the other."""
    lines = ([at + pitch * (y + side * n) for n in range(GROUP)] for y in range(side))
    return [side_by_side([source.load(item, start, side) for start in own]) for own in lines]


def side_by_side(pieces: list[Value]) -> Value:
    while len(pieces) > 1:
        pieces = [a.joined(b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]
