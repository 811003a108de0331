"""Entropy decoding of one scan into quantised coefficients (F.2.2 and G.2).

The input is untrusted, so every array access is bounds-checked, and anything irregular ends the scan with a status.
A block is 64 coefficients in zigzag order. Bit k of its entry in `nonzero` is set if AC coefficient k is not zero.
"""

import numpy as np
from numba import njit

from tilestream._codecs.jpeg.huffman import FAST_BITS, LIMITS, SHIFTS, SYMBOLS, Integer
from tilestream._codecs.jpeg.jit import compiled

OK, IRREGULAR, ENDS_EARLY = 0, 1, 2

SLACK = 512
"""Zero bytes that must follow the data. A block takes fewer, so that the end is checked once a block."""

_SOF0, _RST0, _RST7 = 0xC0, 0xD0, 0xD7
_LARGEST = 1 << 14  # so that the difference of two coefficients has at most the 15 bits that a code can announce


@compiled
def unstuff(data: np.ndarray, start: int, plain: np.ndarray, ends: np.ndarray) -> tuple[int, int]:
    """Copy a scan to `plain` without its stuffed bytes and restart markers (B.1.1.5), noting where intervals end.

    Any marker ends an interval's data. Which one starts the next is as in libjpeg's `jpeg_resync_to_restart`.

    Returns a status and the position of the marker that ends the scan. IRREGULAR means that data was left out which
    libjpeg might use, and that is harmless if the scan decodes without it.
    """
    status, i, size, interval = OK, start, 0, 0
    while True:
        while i < len(data):
            byte = data[i]
            if byte == 0xFF and (i + 1 == len(data) or data[i + 1] != 0):
                break
            plain[size] = byte
            size += 1
            i += 2 if byte == 0xFF else 1
        ends[interval] = size
        after_fill = i
        while after_fill < len(data) and data[after_fill] == 0xFF:
            after_fill += 1
        if after_fill < len(data) and data[after_fill] == 0:  # fill bytes before a stuffed zero
            status = IRREGULAR
        if interval == len(ends) - 1:
            return status, i
        i, ahead = _next_restart(data, i, interval)
        if ahead < 0 or ahead in (1, 2):  # the scan ends here, or intervals are lost
            ends[interval:] = size
            return status if ahead < 0 else IRREGULAR, i
        interval += 1
        i += 2


@njit(inline="always")
def _next_restart(data: np.ndarray, start: int, expected: int) -> tuple[int, int]:
    """Where the next restart marker is, and how far its number is ahead of the expected one; -1 if the scan ends.

    Junk, reserved markers and repeats of the last two restart markers are passed over.
    """
    for i in range(start, len(data) - 1):
        marker = np.int64(data[i + 1])
        if data[i] != 0xFF or marker == 0xFF or marker < _SOF0:
            continue
        if not _RST0 <= marker <= _RST7:
            return i, -1
        ahead = (marker - _RST0 - expected) % 8
        if ahead < 6:
            return i, int(ahead)
    return len(data), -1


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


@compiled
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
) -> tuple[int, int]:
    """Decode a scan whose unit (y, x) starts at block `rows[y] + columns[x]`, `interval` units to a restart.

    `members` has a row for each block of a unit: its offset, component, DC table and AC table. `progression` is Ss,
    Se, Ah and Al; a sequential scan is a first scan of all 64 coefficients. Returns the status and the bits used.
    """
    first, last, high, low = progression
    predictions = np.zeros(4, np.int64)
    position = end = skip = left = restarts = unused = 0
    for row in rows:
        for column in columns:
            if left == 0:
                unused += end - position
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
                        return ENDS_EARLY if position + 16 > end else IRREGULAR, 0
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
                    return ENDS_EARLY if before + 8 * SLACK // 2 > end else IRREGULAR, 0
                if position > end:
                    return ENDS_EARLY, 0
                nonzero[b] |= found
    return OK, position - unused
