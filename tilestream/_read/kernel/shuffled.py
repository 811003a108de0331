"""Filtering planes across by a small factor, with no turning: four results' pixels lie within 16 bytes of a row.

A byte shuffle brings each pair of them to its weights. Results go in *strips* of a vector, made of four *quarters*.
"""

from typing import Any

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
    load32,
    region,
    repeated,
    store32,
    store64,
)
from tilestream._kernels.output import ByteImage, Planes
from tilestream._read.kernel.separable import VECTOR, Taps, side_by_side

_PIECE, _MOST_PAIRS, _BAND = 16, 3, 16
_LANES = _MOST_PAIRS * VECTOR
_QUARTER = 2 * _LANES + VECTOR
"""Its table has each pair's shuffle, each pair's weights, and where each piece is loaded from."""
_STRIP = 4 * _QUARTER
_ZEROS = 0x80008000  # in a shuffle, for the high bytes of a pair


@compiled
def table_bytes(pitch: int) -> int:
    return pitch // VECTOR * _STRIP


@compiled
def make_table(table: Buffer, taps: Taps, count: int, width: int) -> bool:
    """False if four results' pixels lie too far apart."""
    if taps.pairs > _MOST_PAIRS:
        return False
    for x in range(0, count + -count % VECTOR, 4):
        strip, inside = divmod(x, VECTOR)
        quarter, piece = region(table, (strip * _STRIP + inside % _PIECE // 4 * _QUARTER, _QUARTER)), inside // _PIECE
        start = min(load32(taps.first, min(x, count - 1)), width - _PIECE)
        store64(quarter, 2 * _LANES // 8 + piece, start)
        for lane in range(4):
            result = min(x + lane, count - 1)
            first = load32(taps.first, result) - start
            if min(first + 2 * taps.pairs, width - start) > _PIECE:
                return False
            for pair in range(_MOST_PAIRS):
                left, right = min(first + 2 * pair, _PIECE - 1), min(first + 2 * pair + 1, _PIECE - 1)
                at = pair * VECTOR // 4 + 4 * piece + lane
                store32(quarter, at, _ZEROS | left | right << 16)
                store32(quarter, _LANES // 4 + at, load32(taps.weights, result * taps.stride + pair))
    return True


def _strip_filter(pairs: int) -> Any:
    def filter_strip(
        table: Memory, bits: Value, source: Memory, at: Value, down: Value, out: Memory, to: Value, pitch: Value
    ) -> None:
        builder, quarters = at.builder, [at * 0 + _QUARTER * n for n in range(4)]
        places = [[own + 2 * _LANES + 8 * piece >> 3 for piece in range(GROUP)] for own in quarters]
        starts = [[Value(builder, builder.bitcast(table.load(I64, n, 1).llvm, I64)) for n in own] for own in places]
        shift = bits.spread(I32, VECTOR // 4)
        with repeated(at * 0 + _BAND) as y:
            source.prefetch(at + (y + _BAND) * down + starts[3][-1])
            totals = []
            for quarter, own in zip(quarters, starts, strict=True):
                pixels = side_by_side([source.load(I8, at + y * down + start, _PIECE) for start in own])
                total = (shift * 0 + 1) << (shift - 1)
                for lanes in (quarter + pair * VECTOR for pair in range(pairs)):
                    weights = table.load(I8, lanes + _LANES, VECTOR).viewed(I16)
                    total += pixels.looked_up(table.load(I8, lanes, VECTOR)).viewed(I16).products(weights)
                totals.append(total >> shift)
            out.store(to + y * pitch, totals[0].packed(totals[1]).packed_bytes(totals[2].packed(totals[3])))

    return instructions(filter_strip)


_two_pairs, _three_pairs = _strip_filter(2), _strip_filter(3)


@compiled
def filter_across(source: ByteImage, table: Buffer, taps: Taps, rows: Planes) -> None:
    """The last band overlaps the one before."""
    for channel in range(source.channels):
        for start in range(0, source.height, _BAND):
            y = min(start, source.height - _BAND)
            at, to = source.corner + channel * source.channel + y * source.row, channel * rows.plane + y * rows.pitch
            for x in range(0, rows.pitch, VECTOR):
                own = region(table, (x // VECTOR * _STRIP, _STRIP))
                if taps.pairs < _MOST_PAIRS:
                    _two_pairs(own, taps.bits, source.buffer, at, source.row, rows.buffer, to + x, rows.pitch)
                else:
                    _three_pairs(own, taps.bits, source.buffer, at, source.row, rows.buffer, to + x, rows.pitch)
