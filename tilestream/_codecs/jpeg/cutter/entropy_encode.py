"""Baseline entropy coding of rectangles of MCUs (F.1.2), with a restart marker after every segment."""

from typing import NamedTuple

from llvmlite import ir

from tilestream._codecs.jpeg.cutter.layout import SLACK
from tilestream._kernels.machine import (
    I8,
    I64,
    Buffer,
    Memory,
    Value,
    compiled,
    instructions,
    load16,
    load64,
    rarely,
    region,
    store8,
    store64,
    trailing_zeros,
)

_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0
_TABLE_BYTES = 8 * 256

State = tuple[int, int, int]
"""The bytes written, a word whose low bits are still to be written, and their number."""


class Blocks(NamedTuple):
    coefficients: Buffer
    nonzero: Buffer
    components: Buffer
    """The component of each block of an MCU."""
    stride: int
    """The MCUs in a row of the image. Those further right are flat padding."""


@instructions
def _bit_length(number: Value) -> Value:
    builder = number.builder
    return Value(builder, builder.sub(I64(64), builder.ctlz(number.llvm, ir.IntType(1)(0))))


@instructions
def _store_bits(out: Memory, byte: Value, word: Value) -> Value:
    """As eight big-endian bytes. Returns whether any is 0xFF."""
    piece = word.byte_swapped().spread(I64, 1).viewed(I8)
    out.store(byte, piece)
    return piece.where("==", -1)


@compiled
def _flush(out: Buffer, size: int, pending: int, count: int) -> tuple[int, int]:
    """Write the whole bytes among the low `count` bits of `pending`, a zero after each 0xFF (F.1.2.3)."""
    if not rarely(_store_bits(out, size, pending << 64 - count) != 0):
        return size + (count >> 3), count & 7
    while count >= 8:
        count -= 8
        byte = pending >> count & 0xFF
        store8(out, size, byte)
        store8(out, size + 1, 0)
        size += 1 + (byte == 0xFF)
    return size, count


@compiled
def _put(table: Buffer, run: int, value: int, out: Buffer, state: State, counting: bool) -> State:
    """Code one value after a run of zeros (Figure F.3), or only count its symbol."""
    size, pending, count = state
    width = _bit_length(abs(value)) & 15
    symbol = (run << 4 | width) & 255
    if counting:
        store64(table, symbol, load64(table, symbol) + 1)
        return state
    code = load64(table, symbol)
    length = (code & 31) + width
    pending = pending << length | code >> 5 << width | (value + (value >> 63)) & ((1 << width) - 1)
    count += length
    if count >= 32:
        size, count = _flush(out, size, pending, count)
    return size, pending, count


@compiled
def _coefficient(block: Buffer, k: int) -> int:
    return load16(block, k) << 48 >> 48


@compiled
def _put_ac(table: Buffer, block: Buffer, remaining: int, out: Buffer, state: State, counting: bool) -> State:
    """Figure F.2, for the coefficients whose bits are set."""
    previous = 0
    while remaining:
        k = trailing_zeros(remaining)
        remaining &= remaining - 1
        run, previous = k - previous - 1, k
        while rarely(run > 15):
            state = _put(table, _SIXTEEN_ZEROS >> 4, 0, out, state, counting)
            run -= 16
        state = _put(table, run, _coefficient(block, k), out, state, counting)
    if previous < 63:
        state = _put(table, _END_OF_BLOCK, 0, out, state, counting)
    return state


@compiled
def _code_segment(
    image: Blocks,
    y: int,
    columns: tuple[int, int],
    tables: Buffer,
    out: Buffer,
    size: int,
    predictions: Buffer,
    counting: bool,
) -> int:
    """Returns the bytes written so far, or -1 if a block lies outside the image or might not fit."""
    members, block_count = image.components[1] >> 3, min(image.coefficients[1] >> 7, image.nonzero[1] >> 3)
    for component in range(4):
        store64(predictions, component, 0)
    state = (size, 0, 0)
    for x in range(columns[0], columns[1]):
        for member in range(members):
            component = load64(image.components, member) & 3
            b, start = (y * image.stride + min(x, image.stride - 1)) * members + member, 2 * min(component, 1)
            fits = counting or state[0] + 2 * SLACK <= out[1]  # even if every byte needs stuffing
            if rarely(not (fits and 0 <= b < block_count and (start + 2) * _TABLE_BYTES <= tables[1])):
                return -1
            dc = region(tables, (start * _TABLE_BYTES, _TABLE_BYTES))
            ac = region(tables, ((start + 1) * _TABLE_BYTES, _TABLE_BYTES))
            block, prediction = region(image.coefficients, (128 * b, 128)), load64(predictions, component)
            level = _coefficient(block, 0) if x < image.stride else prediction
            store64(predictions, component, level)
            state = _put(dc, 0, level - prediction, out, state, counting)
            state = _put_ac(ac, block, load64(image.nonzero, b) if x < image.stride else 0, out, state, counting)
    if counting:
        return 0
    size, pending, count = state
    return _flush(out, size, pending << 7 | 0x7F, count + 7)[0]  # ones up to the byte's end


@compiled
def code_regions(
    image: Blocks,
    regions: Buffer,
    segment: int,
    tables: Buffer,
    out: Buffer,
    ends: Buffer,
    predictions: Buffer,
    counting: bool,
) -> bool:
    """Code each region (a box in MCUs) as a scan with `segment` MCUs to a restart interval. False if they do not fit.

    `tables` has DC and AC for the first component, then for the others. When `counting`, they receive symbol counts.
    Otherwise they hold codes, `ends` receives where each segment ends, and `out` has twice SLACK to spare.
    """
    size = written = 0
    for number in range(regions[1] >> 5):
        box, restarts = region(regions, (32 * number, 32)), 0
        for y in range(load64(box, 0), load64(box, 2)):
            start = load64(box, 1)
            while start < load64(box, 3):
                size = _code_segment(image, y, (start, start + segment), tables, out, size, predictions, counting)
                start += segment
                if size < 0 or written >= ends[1] >> 3:
                    return False
                if not counting:
                    final = y == load64(box, 2) - 1 and start >= load64(box, 3)
                    store8(out, size, 0xFF)
                    store8(out, size + 1, 0xD9 if final else 0xD0 + (restarts & 7))
                    size += 2
                    store64(ends, written, size)
                written += 1
                restarts += 1
    return True
