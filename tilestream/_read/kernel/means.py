"""Weighted means of 8-bit planes, for downsampled views. The integers are those of `_read/reduce.py`.

Eight rows of the result are made at a time: summed down, turned so that a vector is a column, summed across, and turned
back. Weights may be negative. Its arguments are the caller's own and are trusted.
"""

from tilestream._kernels.machine import I8, I16, I32, Buffer, Memory, Value, compiled, instructions, load64
from tilestream._read.kernel.call import MEANS, MEANS_RUN

_PLANES, _OUT, _DOWN, _ACROSS = (offset // 8 for _, offset, *_ in (MEANS.fields or {}).values())
_RECORD_BYTES = MEANS.itemsize


@instructions
def _add_row(planes: Memory, at: Value, weight: Value, keep: Value, total: Memory) -> None:
    """`keep` is 0 for a sum's first term, and else 1."""
    term = planes.load(I8, at, MEANS_RUN).widened(I32) * weight.spread(I32, MEANS_RUN)
    total.store(at * 0, total.load(I32, at * 0, MEANS_RUN) * keep.spread(I32, MEANS_RUN) + term)


@instructions
def _narrow(total: Memory, rows: Memory, to: Value) -> None:
    """Two bits are dropped, to leave room for a sign and for overshoot."""
    rows.store(to, ((total.load(I32, to * 0, MEANS_RUN) + 2) >> 2).resized(I16))


def _transposed(source: Memory, at: Value, pitch: Value | int) -> list[Value]:
    rows = [source.load(I16, at + pitch * y, 8) for y in range(8)]
    for _ in range(3):
        rows = [half for y in range(4) for half in rows[y].zipped(rows[y + 4])]
    return rows


@instructions
def _turn(rows: Memory, x: Value, pitch: Value, columns: Memory) -> None:
    for number, column in enumerate(_transposed(rows, x, pitch)):
        columns.store((x + number) * 8, column)


@instructions
def _add_column(columns: Memory, x: Value, weight: Value, keep: Value, total: Memory, to: Value) -> None:
    term = columns.load(I16, x * 8, 8).resized(I32) * weight.spread(I32, 8)
    total.store(to * 8, total.load(I32, to * 8, 8) * keep.spread(I32, 8) + term)


@instructions
def _round(total: Memory, x: Value, rounded: Memory) -> None:
    rounded.store(x * 8, ((total.load(I32, x * 8, 8) + (1 << 13)) >> 14).clipped(0, 255).resized(I16))


@instructions
def _turn_back(rounded: Memory, first: Value, out: Memory, to: Value, pitch: Value) -> None:
    for number, row in enumerate(_transposed(rounded, first, 8)):
        out.store(to + pitch * number, row.resized(I8))


@compiled
def _array(record: Buffer, at: int, item: int) -> tuple[Buffer, int, int, int]:
    a, b, c = load64(record, at + 1), load64(record, at + 2), load64(record, at + 3)
    return (load64(record, at), item * a * b * c), a, b, c


@compiled
def _means(record: Buffer, scratch: int) -> None:
    planes, channels, height, width = _array(record, _PLANES, 1)
    out, _, out_height, out_width = _array(record, _OUT, 1)
    down, _, taps_down, _ = _array(record, _DOWN, 8)
    across, _, taps_across, _ = _array(record, _ACROSS, 8)
    pitch = width + -width % 8
    total, rounded = (scratch, 256), (scratch + 256, 128)
    rows, columns = (scratch + 384, 16 * pitch), (scratch + 384 + 16 * pitch, 16 * pitch)
    for plane in range(channels):
        for top in range(0, out_height, 8):
            for y in range(8):
                for start in range(0, width, MEANS_RUN):
                    x = min(start, width - MEANS_RUN)  # the last run overlaps the one before
                    for tap in range(taps_down):
                        at = (plane * height + load64(down, tap * out_height + top + y)) * width + x
                        weight = load64(down, (taps_down + tap) * out_height + top + y)
                        _add_row(planes, at, weight, min(tap, 1), total)
                    _narrow(total, rows, y * pitch + x)
            for x in range(0, pitch, 8):
                _turn(rows, x, pitch, columns)
            for left in range(0, out_width, 8):
                for x in range(8):
                    for tap in range(taps_across):
                        weight = load64(across, (taps_across + tap) * out_width + left + x)
                        _add_column(columns, load64(across, tap * out_width + left + x), weight, min(tap, 1), total, x)
                    _round(total, x, rounded)
                _turn_back(rounded, 0, out, (plane * out_height + top) * out_width + left, out_width)


def take_means(record: int, scratch: int) -> int:
    _means((record, _RECORD_BYTES), scratch)
    return 0


ENTRIES = [take_means]
