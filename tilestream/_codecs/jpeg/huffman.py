"""Huffman tables: for decoding from a DHT marker, and for encoding from symbol counts."""

from typing import Any

import numpy as np

from tilestream._codecs.jpeg.jit import compiled

Integer = Any
"""In a kernel, Python's and NumPy's integers are both machine words."""

FAST_BITS = 10
LIMITS = 1 << FAST_BITS
SHIFTS = LIMITS + 17
SYMBOLS = SHIFTS + 17
DECODER_SIZE = SYMBOLS + 256


@compiled
def fill_decoder(counts: np.ndarray, symbols: np.ndarray, decoder: np.ndarray) -> bool:
    """Build the tables of C.2 and F.2.2.3 in one array. False if the lengths are no prefix code.

    Entry `b` below LIMITS is `length << 8 | symbol` for the code that the bits `b` start with, or 0 if it is longer.
    For longer codes, LIMITS + n is one past the last code of length n, and SHIFTS + n turns a code into a position
    among the SYMBOLS.
    """
    decoder[:] = 0
    decoder[SYMBOLS : SYMBOLS + len(symbols)] = symbols
    code = position = 0
    for length in range(1, 17):
        decoder[SHIFTS + length] = position - code
        for _ in range(counts[length - 1]):
            if code + 1 >= 1 << length:  # the code of all ones is reserved
                return False
            if length <= FAST_BITS:
                spare = FAST_BITS - length
                decoder[code << spare : (code + 1) << spare] = length << 8 | np.int64(symbols[position])
            code += 1
            position += 1
        decoder[LIMITS + length] = code
        code <<= 1
    return True


@compiled
def _code_sizes(frequencies: np.ndarray) -> np.ndarray:
    """Figure K.1: merge the two rarest trees until one is left."""
    weight = frequencies.copy()
    size = np.zeros(len(weight), np.int64)
    tree = np.arange(len(weight))
    for _ in range(len(weight) - 1):
        rarest = second = -1
        for i in range(len(weight)):
            if weight[i] == 0:
                continue
            if rarest < 0 or weight[i] <= weight[rarest]:
                rarest, second = i, rarest
            elif second < 0 or weight[i] <= weight[second]:
                second = i
        weight[rarest] += weight[second]
        weight[second] = 0
        for i in range(len(weight)):
            if tree[i] == rarest or tree[i] == second:
                tree[i] = rarest
                size[i] += 1
    return size


@compiled
def fill_encoder(frequencies: np.ndarray, encoder: np.ndarray) -> np.ndarray:
    """Build the shortest code for these symbol counts (K.2), and return the body of its DHT entry.

    `encoder[symbol]` becomes `code << 5 | length`.
    """
    used = np.flatnonzero(frequencies)
    weights = np.ones(len(used) + 1, np.int64)  # the extra symbol takes the reserved code of all ones
    for i in range(len(used)):
        weights[i] = frequencies[used[i]]
    size = _code_sizes(weights)

    counts = np.zeros(258, np.int64)
    for length in size:
        counts[length] += 1
    for length in range(257, 16, -1):  # Figure K.3: no code may be longer than 16 bits
        while counts[length] > 0:
            shorter = length - 2
            while counts[shorter] == 0:
                shorter -= 1
            counts[length] -= 2
            counts[length - 1] += 1
            counts[shorter + 1] += 2
            counts[shorter] -= 1
    counts[np.flatnonzero(counts)[-1]] -= 1

    body = np.zeros(16 + len(used), np.uint8)
    position = 16
    for length in range(1, size.max() + 1):  # Figure K.4: symbols in the order of their code sizes
        for i in range(len(used)):
            if size[i] == length:
                body[position] = used[i]
                position += 1
    code, position = 0, 16
    for length in range(1, 17):
        body[length - 1] = counts[length]
        for _ in range(counts[length]):
            encoder[body[position]] = code << 5 | length
            code += 1
            position += 1
        code <<= 1
    return body
