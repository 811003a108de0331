"""Entropy decoding of one scan into quantised coefficients (F.2.2 and G.2).

The input is untrusted, so every array access is bounds-checked, and anything irregular ends the scan with a status.
A block is 64 coefficients in zigzag order. Bit k of its entry in `nonzero` is set if AC coefficient k is not zero.
"""

import numpy as np
from numba import njit

from tilestream._format.jpeg.huffman import FAST_BITS, LIMITS, SHIFTS, SYMBOLS, Integer

OK, IRREGULAR, ENDS_EARLY = 0, 1, 2

SLACK = 512
"""Zero bytes that must follow the data. A block takes fewer, so that the end is checked once a block."""

_LARGEST = 1 << 14  # so that the difference of two coefficients has at most the 15 bits that a code can announce


@njit(cache=True, nogil=True, boundscheck=True)
def unstuff(data: np.ndarray, start: int, plain: np.ndarray, ends: np.ndarray) -> tuple[int, int]:
    """Copy a scan to `plain` without its stuffed bytes and restart markers (B.1.1.5), noting where intervals end.

    Returns the status and the position of the marker that ends the scan.
    """
    i, size, interval = start, 0, 0
    while i < len(data) - 1:
        byte = data[i]
        if byte != 0xFF or data[i + 1] == 0:
            plain[size] = byte
            size += 1
            i += 2 if byte == 0xFF else 1
            continue
        while i + 2 < len(data) and data[i + 1] == 0xFF:
            i += 1
        marker = data[i + 1]
        if marker == 0:
            return IRREGULAR, i
        if marker < 0xD0 or marker > 0xD7:
            break
        if marker != 0xD0 + interval % 8:
            return IRREGULAR, i
        if interval < len(ends):  # some cameras put a restart marker after the last interval too
            ends[interval] = size
        interval += 1
        i += 2
    ends[interval:] = size
    return OK, i


@njit(inline="always")
def _peek(words: np.ndarray, position: Integer) -> Integer:
    """The 32 bits from a bit position on."""
    i = np.uint64(position >> 5)
    pair = np.int64(words[i]) << 32 | np.int64(words[i + np.uint64(1)])
    return pair >> (32 - (position & 31)) & 0xFFFFFFFF


@njit(inline="always")
def _symbol(decoders: np.ndarray, table: int, bits: Integer) -> Integer:
    """`length << 8 | symbol` for the code that 32 bits start with, or 0 if there is none (Figure F.16)."""
    entry = np.int64(decoders[np.uint64(table), np.uint64(bits >> (32 - FAST_BITS))])
    length = FAST_BITS
    while entry == 0 and length < 16:
        length += 1
        code = bits >> (32 - length)
        if code < decoders[table, LIMITS + length]:
            entry = length << 8 | decoders[table, SYMBOLS + code + decoders[table, SHIFTS + length]]
    return entry


@njit(inline="always")
def _field(bits: int, skip: int, size: int) -> int:
    return bits >> (32 - skip - size) & ((1 << size) - 1)


@njit(inline="always")
def _extend(value: int, size: int) -> int:
    """Figure F.12: a leading zero bit means a negative number."""
    return value + ((value - (1 << size >> 1)) >> 63 & (1 - (1 << size)))


@njit(inline="always")
def _first_ac(
    words: np.ndarray, position: int, decoders: np.ndarray, table: int, block: np.ndarray, k: int, last: int, low: int
) -> tuple[int, int, int]:
    """Figure F.13 and G.1.2.2. Returns the position (negative if irregular), the bits set and the blocks to skip."""
    found = 0
    while k <= last:
        bits = _peek(words, position)
        entry = _symbol(decoders, table, bits)
        length, run, size = entry >> 8, entry >> 4 & 15, entry & 15
        if size:
            k += run
            if k > last or size + low > 14:
                return -1, 0, 0
            block[np.uint64(k)] = _extend(_field(bits, length, size), size) << low
            found |= 1 << k
            position += length + size
            k += 1
        elif run == 15:
            position += length
            k += 16
        elif entry == 0:
            return -1, 0, 0
        else:
            return position + length + run, found, (1 << run) + _field(bits, length, run) - 1
    return position, found, 0


@njit(inline="always")
def _correct(words: np.ndarray, position: int, block: np.ndarray, k: int, step: int) -> None:
    if _peek(words, position) >> 31:
        block[k] += step if block[k] > 0 else -step


@njit(inline="always")
def _refine_ac(
    words: np.ndarray,
    position: int,
    decoders: np.ndarray,
    table: int,
    block: np.ndarray,
    known: int,
    k: int,
    last: int,
    low: int,
    skip: int,
) -> tuple[int, int, int]:
    """G.1.2.3: one more bit for each known coefficient, and new ones among the zeros. Returns as `_first_ac`."""
    found, step = 0, 1 << low
    while skip == 0 and k <= last:
        bits = _peek(words, position)
        entry = _symbol(decoders, table, bits)
        length, run, size = entry >> 8, entry >> 4 & 15, entry & 15
        if entry == 0 or size > 1:
            return -1, 0, 0
        if size == 0 and run < 15:
            skip = (1 << run) + _field(bits, length, run)
            position += length + run
            break
        position += length + size
        while k <= last and (run > 0 or known >> k & 1):
            if known >> k & 1:
                _correct(words, position, block, k, step)
                position += 1
            else:
                run -= 1
            k += 1
        if size:
            if k > last:
                return -1, 0, 0
            block[k] = step if _field(bits, length, 1) else -step
            found |= 1 << k
        k += 1
    if skip == 0:
        return position, found, 0
    while k <= last and known >> k:
        if known >> k & 1:
            _correct(words, position, block, k, step)
            position += 1
        k += 1
    return position, found, skip - 1


@njit(cache=True, nogil=True, boundscheck=True)
def decode_scan(
    words: np.ndarray,
    ends: np.ndarray,
    interval: int,
    rows: np.ndarray,
    columns: np.ndarray,
    members: np.ndarray,
    decoders: np.ndarray,
    progression: tuple[int, int, int, int],
    blocks: np.ndarray,
    nonzero: np.ndarray,
) -> int:
    """Decode a scan whose unit (y, x) starts at block `rows[y] + columns[x]`, `interval` units to a restart.

    `members` has a row for each block of a unit: its offset, component, DC table and AC table. `progression` is Ss,
    Se, Ah and Al; a sequential scan is a first scan of all 64 coefficients.
    """
    first, last, high, low = progression
    predictions = np.zeros(4, np.int64)
    position = end = skip = left = restarts = 0
    for row in rows:
        for column in columns:
            if left == 0:
                position, end = end, ends[restarts] * 8
                predictions[:] = 0
                skip, left = 0, interval
                restarts += 1
            left -= 1
            for member in range(len(members)):
                b, component = row + column + members[member, 0], members[member, 1]
                block = blocks[b]
                if first == 0 and high == 0:
                    bits = _peek(words, position)
                    entry = _symbol(decoders, members[member, 2], bits)
                    length, size = entry >> 8, entry & 15
                    predictions[component] += _extend(_field(bits, length, size), size)
                    if entry == 0 or abs(predictions[component] << low) >= _LARGEST - (1 << low):
                        return ENDS_EARLY if position + 16 > end else IRREGULAR
                    block[0] = predictions[component] << low
                    position += length + size
                elif first == 0:
                    block[0] |= _peek(words, position) >> 31 << low
                    position += 1
                found, table, before = 0, members[member, 3], position
                if last > 0 and high > 0:
                    known = nonzero[b]
                    position, found, skip = _refine_ac(
                        words, position, decoders, table, block, known, first, last, low, skip
                    )
                elif skip > 0:
                    skip -= 1
                elif last > 0:
                    position, found, skip = _first_ac(words, position, decoders, table, block, max(first, 1), last, low)
                if position < 0 or (first == 0 and skip > 0):
                    return ENDS_EARLY if before + 8 * SLACK // 2 > end else IRREGULAR
                if position > end:
                    return ENDS_EARLY
                nonzero[b] |= found
    return OK
