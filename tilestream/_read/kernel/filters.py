"""Resizing 8-bit images by a separable filter. The weights and integers are those of `_read/filters.py`.

Vectors run along the axis that is not filtered. So a band of rows is turned, filtered across and turned back; once all
bands are done, their rows are filtered down. `shuffled.py` spares the turns where it can.
The records are the caller's own and are trusted.
"""

from typing import NamedTuple

import numpy as np

from tilestream._kernels import output
from tilestream._kernels.machine import (
    GROUP,
    I8,
    Buffer,
    Memory,
    Value,
    compiled,
    instructions,
    load32,
    load64,
    region,
    store16,
    store32,
    store64,
)
from tilestream._kernels.output import ByteImage, Planes, read_view
from tilestream._read.kernel import shuffled
from tilestream._read.kernel.records import CUBIC, MOST_BITS, RESIZE, UNSTRETCHED
from tilestream._read.kernel.separable import (
    VECTOR,
    Taps,
    after,
    allocate,
    load_float,
    padded,
    release,
    stacked,
    turned,
    weighed,
)

_SOURCE, _OUT, _BOX, _FILTER = (offset // 8 for _, offset, *_ in (RESIZE.fields or {}).values())
_RECORD_BYTES = RESIZE.itemsize
_BLOCK = 16


class _Axis(NamedTuple):
    length: int
    results: int
    """Of the source's pixels, and of the results."""
    start: float
    step: float
    kind: int
    stretch: float
    taps: int
    """An even number, and no result has more."""


@compiled
def _axis(record: Buffer, at: int, length: int, count: int) -> _Axis:
    start, kind = load_float(record, at), load64(record, _FILTER)
    step = (load_float(record, at + 2) - start) / count
    stretch = 1.0 if kind == UNSTRETCHED else max(step, 1.0)
    return _Axis(length, count, start, step, kind, stretch, 2 * int(stretch * (2 if kind == CUBIC else 1)) + 4)


@compiled
def _is_whole(axis: _Axis) -> bool:
    return axis.start == 0 and axis.step == 1 and axis.length == axis.results


@compiled
def _weight(kind: int, x: float) -> float:
    if kind != CUBIC:
        return max(1 - x, 0.0)
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((-0.5 * x + 2.5) * x - 4) * x + 2 if x < 2 else 0.0


@compiled
def _taps_bytes(axis: _Axis) -> int:
    return axis.results * (4 + 10 * axis.taps)


@compiled
def _make_taps(memory: Buffer, axis: _Axis) -> Taps:
    items = axis.results * axis.taps
    exact, weights = region(memory, (0, 8 * items)), region(memory, (8 * items, 2 * items))
    first = region(memory, (10 * items, 4 * axis.results))
    support, inverse, largest, most = axis.stretch * (2 if axis.kind == CUBIC else 1), 1 / axis.stretch, 0.0, 1
    for i in range(axis.results):
        centre, total = axis.start + axis.step * (i + 0.5), 0.0
        low = min(max(int(centre - support + 0.5), 0), axis.length - 1)
        used = max(min(int(centre + support + 0.5), axis.length) - low, 1)
        for j in range(used):
            weight = _weight(axis.kind, abs((j + low - centre + 0.5) * inverse))
            store64(exact, i * axis.taps + j, np.float64(weight).view(np.int64))
            total += weight
        for item in range(i * axis.taps, i * axis.taps + used):
            share = load_float(exact, item) / total if total else 1.0
            store64(exact, item, np.float64(share).view(np.int64))
            largest = max(largest, share)
        for item in range(i * axis.taps + used, (i + 1) * axis.taps):
            store64(exact, item, 0)
        store32(first, i, low)
        most = max(most, used)
    bits = 1
    while bits < MOST_BITS and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    for item in range(items):
        scaled = load_float(exact, item) * (1 << bits)
        store16(weights, item, int(scaled - 0.5 if scaled < 0 else scaled + 0.5))
    return Taps(first, weights, axis.taps // 2, (most + 1) // 2, bits)


@instructions
def _weigh(
    rows: Memory,
    at: Value,
    pitch: Value,
    weights: Memory,
    n: Value,
    pairs: Value,
    bits: Value,
    out: Memory,
    to: Value,
) -> None:
    low, high = weighed(rows, at, pitch, weights, n, pairs, bits)
    out.store(to, low.packed_bytes(high))


@compiled
def _filter(rows: Buffer, at: int, pitch: int, taps: Taps, i: int, out: Buffer, to: int, width: int) -> None:
    """The row of result `i`. The usual numbers of taps get code of their own, with no inner loop."""
    at, own = at + pitch * load32(taps.first, i), i * taps.stride
    for start in range(0, width, VECTOR):
        x = min(start, width - VECTOR)
        if taps.pairs == 1:
            _weigh(rows, at + x, pitch, taps.weights, own, 1, taps.bits, out, to + x)
        elif taps.pairs == 2:
            _weigh(rows, at + x, pitch, taps.weights, own, 2, taps.bits, out, to + x)
        else:
            _weigh(rows, at + x, pitch, taps.weights, own, taps.pairs, taps.bits, out, to + x)


@instructions
def _to_columns(source: Memory, at: Value, pitch: Value, columns: Memory, x: Value) -> None:
    """It also asks for a quarter of the next band's rows, since a cache line holds four blocks."""
    for y in range(VECTOR // 4):
        source.prefetch(at + pitch * (((x >> 4) - (x >> 6) * 4) * (VECTOR // 4) + VECTOR + y))
    for number, column in enumerate(turned(stacked(source, I8, at, pitch, _BLOCK))):
        columns.store((x + number) * VECTOR, column)


@instructions
def _to_rows(columns: Memory, x: Value, rows: Memory, to: Value, pitch: Value) -> None:
    for y, row in enumerate(turned([columns.load(I8, (x + n) * VECTOR, VECTOR) for n in range(_BLOCK)])):
        for n in range(GROUP):
            rows.store(to + pitch * (y + _BLOCK * n), row.picked(range(_BLOCK * n, _BLOCK * (n + 1))))


@compiled
def _filter_across(source: ByteImage, taps: Taps, count: int, columns: Buffer, results: Buffer, rows: Planes) -> None:
    """An interleaved band is turned once for all its channels. A last band or block overlaps the one before."""
    interleaved = source.column > 1
    length = source.width * source.column
    for start in range(0, source.height, VECTOR):
        y = min(start, source.height - VECTOR)
        for channel in range(source.channels):
            at = source.corner + y * source.row + channel * source.channel
            for left in range(0, 0 if interleaved and channel else length, _BLOCK):
                x = min(left, length - _BLOCK)
                _to_columns(source.buffer, at + x, source.row, columns, x)
            for x in range(count):
                first = VECTOR * channel * interleaved
                _filter(columns, first, VECTOR * source.column, taps, x, results, x * VECTOR, VECTOR)
            for x in range(0, count, _BLOCK):
                _to_rows(results, x, rows.buffer, channel * rows.plane + y * rows.pitch + x, rows.pitch)


@compiled
def _resize(record: Buffer) -> bool:
    source, out = read_view(record, _SOURCE), read_view(record, _OUT)
    down, across = _axis(record, _BOX, source.height, out.height), _axis(record, _BOX + 1, source.width, out.width)
    if source.column == 1 and source.corner == 0 and _is_whole(down) and _is_whole(across):
        planes = Planes(source.buffer, source.row, source.channel)
        output.copy_planes(planes, source.channels, out, out.corner, out.height, out.width)
        return True
    height, width, channels = max(source.height, VECTOR), max(source.width, _BLOCK), source.channels
    usual = source.column == 1 or (source.column == channels and source.channel == 1)
    usual = usual and height == source.height and width == source.width
    pitch = out.width + -out.width % VECTOR
    plane = (height + down.taps) * pitch
    sizes = (
        _taps_bytes(down),
        _taps_bytes(across),
        (width + across.taps) * channels * VECTOR,
        pitch * VECTOR,
        channels * plane,
        channels * out.height * pitch,
        shuffled.table_bytes(pitch),
        0 if usual else channels * height * width,
    )
    memory = allocate(sizes)
    if not memory:
        return False
    for_down = after((memory, 0), sizes[0])
    for_across = after(for_down, sizes[1])
    columns = after(for_across, sizes[2])
    results = after(columns, sizes[3])
    rows = Planes(after(results, sizes[4]), pitch, plane)
    done = Planes(after(rows.buffer, sizes[5]), pitch, out.height * pitch)
    table = after(done.buffer, sizes[6])
    source = source if usual else padded(after(table, sizes[7]), source, height, width)

    taps = _make_taps(for_across, across)
    if source.column == 1 and shuffled.make_table(table, taps, out.width, source.width):
        shuffled.filter_across(source, table, taps, rows)
    else:
        _filter_across(source, taps, out.width, columns, results, rows)
    taps = _make_taps(for_down, down)
    direct = out.column == 1 and out.width >= VECTOR
    target, corner = (Planes(out.buffer, out.row, out.channel), out.corner) if direct else (done, 0)
    for channel in range(channels):
        for y in range(out.height):
            to = corner + channel * target.plane + y * target.pitch
            _filter(rows.buffer, channel * plane, pitch, taps, y, target.buffer, to, max(out.width, VECTOR))
    if not direct:
        output.copy_planes(done, channels, out, out.corner, out.height, out.width)
    release(memory)
    return True


def resize(records: int, count: int) -> int:
    """Returns 0 if memory ran out."""
    for number in range(count):
        if not _resize((records + number * _RECORD_BYTES, _RECORD_BYTES)):
            return 0
    return 1


ENTRIES = [resize]
