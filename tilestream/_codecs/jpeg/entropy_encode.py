"""Baseline entropy coding of rectangles of MCUs (F.1.2), with a restart marker after every segment."""

import numpy as np
from numba import njit

from tilestream._codecs.jpeg.huffman import Integer
from tilestream._codecs.jpeg.jit import compiled

# Multiplying a power of two by a de Bruijn number leaves a different pattern in the top six bits for each power.
_DE_BRUIJN = 0x03F79D71B4CB0A89
_EXPONENTS = np.argsort([(_DE_BRUIJN << k) % 2**64 >> 58 for k in range(64)]).astype(np.int64)
_BIT_LENGTHS = np.array([n.bit_length() for n in range(1 << 15)], np.uint8)

_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0


@njit(inline="always")
def _lowest_bit(bits: int) -> int:
    return _EXPONENTS[np.uint64(np.int64(bits & -bits) * _DE_BRUIJN >> 58 & 63)]


@njit(inline="always")
def _flush(out: np.ndarray, size: int, pending: int, count: int) -> tuple[int, int]:
    """Write the whole bytes among the low `count` bits of `pending`, a zero after each 0xFF (F.1.2.3)."""
    while count >= 8:
        count -= 8
        byte = pending >> count & 0xFF
        out[np.uint64(size)] = byte
        out[np.uint64(size + 1)] = 0
        size += 1 + (byte == 0xFF)
    return size, count


@njit(inline="always")
def _put(
    table: np.ndarray, run: int, value: Integer, out: np.ndarray, state: tuple[int, int, int], counting: bool
) -> tuple[int, int, int]:
    """Code one value after a run of zeros (Figure F.3), or only count its symbol."""
    size, pending, count = state
    width = np.int64(_BIT_LENGTHS[np.uint64(abs(value))])
    symbol = np.uint64(run << 4 | width)
    if counting:
        table[symbol] += 1
        return state
    code = table[symbol]
    length = (code & 31) + width
    pending = pending << length | code >> 5 << width | (value + (value >> 63)) & ((1 << width) - 1)
    count += length
    if count >= 32:
        size, count = _flush(out, size, pending, count)
    return size, pending, count


@compiled
def code_regions(
    blocks: np.ndarray,
    nonzero: np.ndarray,
    stride: int,
    components: np.ndarray,
    regions: np.ndarray,
    segment: int,
    tables: np.ndarray,
    out: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Code each region (a box in MCUs) as a scan with `segment` MCUs to a restart interval.

    `components` gives the component of each block of an MCU, and `stride` the MCUs in a row of the image; MCUs
    further right are flat padding. `tables` has DC and AC for the first component, then for the others. With an empty
    `out` they receive symbol counts. Otherwise they hold codes, and `ends` receives where each segment ends.
    """
    counting = len(out) == 0
    predictions = np.zeros(4, np.int64)
    size = written = 0
    for top, left, bottom, right in regions:
        restarts = 0
        for y in range(top, bottom):
            for start in range(left, right, segment):
                predictions[:] = 0
                state = (size, 0, 0)
                for x in range(start, start + segment):
                    for member in range(len(components)):
                        component = components[member]
                        dc, ac = tables[2 * min(component, 1)], tables[2 * min(component, 1) + 1]
                        b = (y * stride + min(x, stride - 1)) * len(components) + member
                        level = np.int64(blocks[b, 0]) if x < stride else predictions[component]
                        state = _put(dc, 0, level - predictions[component], out, state, counting)
                        predictions[component] = level
                        remaining, previous = nonzero[b] if x < stride else 0, 0
                        while remaining:
                            k = _lowest_bit(remaining)
                            remaining &= remaining - 1
                            run, previous = k - previous - 1, k
                            while run > 15:
                                state = _put(ac, _SIXTEEN_ZEROS >> 4, 0, out, state, counting)
                                run -= 16
                            state = _put(ac, run, np.int64(blocks[b, np.uint64(k)]), out, state, counting)
                        if previous < 63:
                            state = _put(ac, _END_OF_BLOCK, 0, out, state, counting)
                if counting:
                    continue
                size, pending, count = state
                size, _ = _flush(out, size, pending << 7 | 0x7F, count + 7)  # ones up to the byte's end
                final = y == bottom - 1 and start + segment >= right
                out[size], out[size + 1] = 0xFF, 0xD9 if final else 0xD0 + restarts % 8
                size += 2
                ends[written] = size
                written += 1
                restarts += 1
