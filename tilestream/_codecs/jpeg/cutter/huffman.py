"""Huffman tables: for decoding from a DHT marker, and for encoding from symbol counts."""

from tilestream._codecs.jpeg.cutter.layout import DECODER_SIZE, FAST_BITS, LIMITS, SHIFTS, SYMBOLS, TREE_SIZE
from tilestream._kernels.machine import Buffer, compiled, load8, load64, region, store8, store32, store64

_ROW = 8 * TREE_SIZE


@compiled
def fill_decoder(table: Buffer, decoder: Buffer) -> bool:
    """Build the tables of C.2 and F.2.2.3 in one array, from 16 counts and the symbols. False for no prefix code.

    Entry `b` below LIMITS is `length << 8 | symbol` for the code that the bits `b` start with, or 0 if it is longer.
    For longer codes, LIMITS + n is one past the last code of length n, and SHIFTS + n turns a code into a position
    among the SYMBOLS.
    """
    if not 16 <= table[1] <= 16 + 256:
        return False
    for i in range(DECODER_SIZE):
        store32(decoder, i, 0)
    code = position = 0
    for length in range(1, 17):
        store32(decoder, SHIFTS + length, position - code)
        for _ in range(load8(table, length - 1)):
            if code + 1 >= 1 << length or 16 + position >= table[1]:  # the code of all ones is reserved
                return False
            symbol = load8(table, 16 + position)
            store32(decoder, SYMBOLS + position, symbol)
            if length <= FAST_BITS:
                for bits in range(code << FAST_BITS - length, code + 1 << FAST_BITS - length):
                    store32(decoder, bits, length << 8 | symbol)
            code += 1
            position += 1
        store32(decoder, LIMITS + length, code)
        code <<= 1
    return True


@compiled
def _add(numbers: Buffer, index: int, amount: int) -> None:
    store64(numbers, index, load64(numbers, index) + amount)


@compiled
def _code_sizes(weight: Buffer, count: int, tree: Buffer, size: Buffer) -> None:
    """Figure K.1: merge the two rarest trees until one is left."""
    for i in range(count):
        store64(tree, i, i)
    for _ in range(count - 1):
        rarest = second = 0
        least = next_least = 1 << 62
        for i in range(count):
            own = load64(weight, i)
            if 0 < own <= least:
                rarest, least, second, next_least = i, own, rarest, least
            elif 0 < own <= next_least:
                second, next_least = i, own
        store64(weight, rarest, least + next_least)
        store64(weight, second, 0)
        for i in range(count):
            if load64(tree, i) == rarest or load64(tree, i) == second:
                store64(tree, i, rarest)
                _add(size, i, 1)


@compiled
def _limit_lengths(counts: Buffer, longest: int) -> None:
    """Figure K.3: no code may be longer than 16 bits, and the last one is reserved."""
    for length in range(longest, 16, -1):
        while load64(counts, length) > 0:
            shorter = length - 2
            while load64(counts, shorter) == 0:
                shorter -= 1
            _add(counts, length, -2)
            _add(counts, length - 1, 1)
            _add(counts, shorter + 1, 2)
            _add(counts, shorter, -1)
    length = 16
    while load64(counts, length) == 0:
        length -= 1
    _add(counts, length, -1)


@compiled
def fill_encoder(frequencies: Buffer, encoder: Buffer, body: Buffer, zeros: Buffer) -> int:
    """Build the shortest code for these symbol counts (K.2) and the body of its DHT entry, whose size it returns.

    `encoder[symbol]` becomes `code << 5 | length`.
    """
    symbols, weights, tree = region(zeros, (0, _ROW)), region(zeros, (_ROW, _ROW)), region(zeros, (2 * _ROW, _ROW))
    sizes, counts = region(zeros, (3 * _ROW, _ROW)), region(zeros, (4 * _ROW, _ROW))
    used = 0
    for symbol in range(256):
        if load64(frequencies, symbol) > 0:
            store64(symbols, used, symbol)
            store64(weights, used, load64(frequencies, symbol))
            used += 1
    store64(weights, used, 1)  # the extra symbol takes the reserved code of all ones
    _code_sizes(weights, used + 1, tree, sizes)

    longest = 0
    for i in range(used + 1):
        _add(counts, load64(sizes, i), 1)
        longest = max(longest, load64(sizes, i))
    _limit_lengths(counts, longest)

    position = 16
    for length in range(1, longest + 1):  # Figure K.4: symbols in the order of their code sizes
        for i in range(used):
            if load64(sizes, i) == length:
                store8(body, position, load64(symbols, i))
                position += 1
    code, position = 0, 16
    for length in range(1, 17):
        store8(body, length - 1, load64(counts, length))
        for _ in range(load64(counts, length)):
            store64(encoder, load8(body, position), code << 5 | length)
            code += 1
            position += 1
        code <<= 1
    return position
