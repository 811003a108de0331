"""The inverse DCT (T.81, A.3.3) in libjpeg's "accurate integer" arithmetic, for several blocks at once.

That is Loeffler, Ligtenberg and Moschytz's factorisation with 13-bit constants, down the columns and then along the
rows. Only the end of each pass rounds, so a pass is a product with an integer matrix, which is how it is done here.
"""

from functools import reduce
from itertools import product
from operator import or_
from typing import Any

import numpy as np

from tilestream._codecs.jpeg.kernel.scratch import STRIDE
from tilestream._kernels.machine import GROUP, I16, I32, I64, LANES, Memory, Value, instructions

_CONSTANT_BITS, _EXTRA_BITS = 13, 2
_LIMIT = 1 << 14
"""Between the passes. From here on libjpeg's own 16-bit sums overflow, each processor's in its own way."""


def _matrix() -> np.ndarray:
    """The factor of each of the 8 inputs in the first 4 outputs. The other 4 mirror those, with odd inputs negated."""
    x, cosine = np.eye(8, dtype=np.int64), np.cos(np.arange(8) * np.pi / 16)

    def fixed(*terms: int) -> int:
        """The sum of cos(n pi / 16), negated for a negative n, scaled as the transform is."""
        return round(sum(np.sign(n) * cosine[abs(n)] for n in terms) * 2**0.5 * 2**_CONSTANT_BITS)

    rotation = (x[2] + x[6]) * fixed(6)
    outer, inner = rotation + x[2] * fixed(2, -6), rotation - x[6] * fixed(2, 6)
    total, difference = (x[0] + x[4]) << _CONSTANT_BITS, (x[0] - x[4]) << _CONSTANT_BITS
    even = [total + outer, difference + inner, difference - inner, total - outer]
    shared = (x[1] + x[3] + x[5] + x[7]) * fixed(3)
    p, q = (x[7] + x[1]) * fixed(7, -3), (x[5] + x[3]) * fixed(-1, -3)
    r, s = shared + (x[7] + x[3]) * fixed(-3, -5), shared + (x[5] + x[1]) * fixed(5, -3)
    odd = [
        x[1] * fixed(1, 3, -5, -7) + p + s,
        x[3] * fixed(1, 3, 5, -7) + q + r,
        x[5] * fixed(1, 3, -5, 7) + q + s,
        x[7] * fixed(-1, 3, 5, -7) + p + r,
    ]
    return np.array(even) + np.array(odd)


_MATRIX = _matrix().tolist()


def _pass(x: list[Value], shift: int, offset: int, halves: int = 2) -> list[Value]:
    """Transform the 8 values that each lane has in `x`, or 4 that zeros follow. One of the `halves` may be left out."""
    pairs = ((0, 4), (2, 6), (1, 3), (5, 7)) if len(x) == 8 else ((0, 2), (1, 3))
    rounding, results = (1 << shift - 1) + (offset << shift), []
    for zipped in list(zip(*(x[a].zipped(x[b]) for a, b in pairs), strict=True))[:halves]:
        terms = [[own.dot(row[a], row[b]) for row in _MATRIX] for own, (a, b) in zip(zipped, pairs, strict=True)]
        if len(x) == 8:
            level, turn = [term + rounding for term in terms[0][:2]], terms[1]
            even = [level[0] + turn[0], level[1] + turn[1], level[1] - turn[1], level[0] - turn[0]]
            odd = [first + second for first, second in zip(terms[2], terms[3], strict=True)]
        else:
            even, odd = [term + rounding for term in terms[0]], terms[1]
        results.append([even[i] + odd[i] for i in range(4)] + [even[i] - odd[i] for i in reversed(range(4))])
    return [(low >> shift).packed(high >> shift) for low, high in zip(results[0], results[-1], strict=True)]


def _transposed(rows: list[Value]) -> list[Value]:
    for item, apart in ((I16, 1), (I32, 2), (I64, 4)):
        rows = [row.viewed(item) for row in rows]
        rows = [half for y in range(8) if not y & apart for half in rows[y].zipped(rows[y + apart])]
    return [row.viewed(I16) for row in rows]


def _transform(rows: list[Value], samples: Memory, to: Value, pitch: Value) -> Value:
    """Of 8 rows of coefficients, or of 4 rows and columns. Not 0 if the result might differ from libjpeg's."""
    builder, size = to.builder, len(rows)
    rows = _pass(rows, _CONSTANT_BITS - _EXTRA_BITS, 0, size // 4)
    columns = _transposed(rows)[:size]
    outside = reduce(or_, (column + _LIMIT for column in columns))
    rows = [row.clipped(0, 255) for row in _transposed(_pass(columns, _CONSTANT_BITS + _EXTRA_BITS + 3, 128))]
    with builder.if_else(builder.icmp_signed("==", pitch.llvm, I64(8))) as (side_by_side, apart):
        with side_by_side:
            for y, row in enumerate(rows):
                samples.store(to + y * STRIDE, row)
        with apart:
            for (y, row), block in product(enumerate(rows), range(GROUP)):
                samples.store(to + pitch * block + y * STRIDE, row.picked(range(8 * block, 8 * block + 8)))
    return outside.where("<", 0)


def _inverse_dct(size: int) -> Any:
    def inverse_dct(
        coefficients: Memory, at: Value, quantisation: Memory, table: Value, samples: Memory, to: Value, pitch: Value
    ) -> Value:
        steps = [quantisation.load(I16, table * 64 + 8 * y, 8).picked([*range(8)] * GROUP) for y in range(size)]
        rows = [coefficients.load(I16, at + y * STRIDE, LANES) * step for y, step in enumerate(steps)]
        return _transform(rows, samples, to, pitch)

    return instructions(inverse_dct)


inverse_dct, smooth_inverse_dct = _inverse_dct(8), _inverse_dct(4)
"""GROUP blocks that lie side by side, to samples `pitch` apart. The second is for those that have no `detail`."""


@instructions
def detail(coefficients: Memory, at: Value) -> Value:
    """0 if GROUP blocks have nothing outside their first 4 rows and columns, as most of chroma's have not."""
    rows = [coefficients.load(I16, at + y * STRIDE, LANES) for y in range(8)]
    upper, lower = reduce(or_, rows[:4]).viewed(I64), reduce(or_, rows[4:]).viewed(I64)
    return (upper.picked([lane | 1 for lane in range(2 * GROUP)]) | lower).where("!=", 0)
