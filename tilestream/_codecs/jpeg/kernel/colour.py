"""From samples to rows of pixels: libjpeg's "fancy" chroma interpolation, and JFIF's conversion to RGB."""

from tilestream._kernels.machine import GROUP, I8, I16, I32, I64, LANES, Memory, Value, instructions

RUN = 2 * LANES
"""The pixels that are converted at once."""
_ONE = 1 << 16


@instructions
def interpolate(samples: Memory, near: Value, far: Value, v: Value, chroma: Memory, to: Value) -> None:
    """LANES samples to twice as many, each 3/4 of its nearest and 1/4 of the next, both across and down.

    For 4:2:2 the `far` row is the `near` one. The two pixels of a sample round in opposite ways, which `v` settles.
    """
    left, middle, right = (
        samples.load(I16, near + x, LANES) * 3 + samples.load(I16, far + x, LANES) for x in (-1, 0, 1)
    )
    even = (middle * 3 + left + (v * 4).spread(I16, LANES)) >> 4
    odd = (middle * 3 + right + (v * -1 + 9).spread(I16, LANES)) >> 4
    chroma.store(to, even.picked([lane + side for lane in range(LANES) for side in (0, LANES)], odd))


def _times(x: Value, fraction: float) -> Value:
    """Rounded as libjpeg's 16-bit fixed point would round it, for a fraction below one half."""
    doubled = ((x + x).resized(I32) * round(fraction * _ONE) >> 16).resized(I16)
    return (doubled + 1) >> 1


def _bytes(low: Value, high: Value) -> Value:
    """Two vectors, one after the other, saturated."""
    return low.packed_bytes(high).viewed(I64).picked([*range(0, 2 * GROUP, 2), *range(1, 2 * GROUP, 2)]).viewed(I8)


def _rgb(y: Value, cb: Value, cr: Value) -> list[Value]:
    low, high = (
        (pairs.dot(round(-0.34414 * _ONE), round(0.28586 * _ONE)) + _ONE // 2) >> 16 for pairs in cb.zipped(cr)
    )
    return [y + _times(cr, 0.402) + cr, y + low.packed(high) - cr, y + _times(cb, -0.228) + cb + cb]


def _halves(samples: Memory, at: Value) -> list[Value]:
    return [samples.load(I16, at + x, LANES) for x in (0, LANES)]


@instructions
def to_rgb(
    samples: Memory, luma: Value, chroma: Memory, blue: Value, red: Value, out: Memory, to: Value, plane: Value
) -> None:
    """RUN pixels, to three planes that are `plane` bytes apart."""
    halves = zip(_halves(samples, luma), _halves(chroma, blue), _halves(chroma, red), strict=True)
    low, high = (_rgb(y, cb - 128, cr - 128) for y, cb, cr in halves)
    for channel in range(3):
        out.store(to + plane * channel, _bytes(low[channel], high[channel]))


@instructions
def keep_rgb(
    samples: Memory, red: Value, chroma: Memory, green: Value, blue: Value, out: Memory, to: Value, plane: Value
) -> None:
    """As `to_rgb`, for components that are R, G and B already."""
    for channel, (source, at) in enumerate([(samples, red), (chroma, green), (chroma, blue)]):
        out.store(to + plane * channel, _bytes(*_halves(source, at)))


@instructions
def to_grey(samples: Memory, luma: Value, out: Memory, to: Value) -> None:
    out.store(to, _bytes(*_halves(samples, luma)))
