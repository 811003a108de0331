"""From samples to rows of pixels: libjpeg's "fancy" chroma interpolation, and JFIF's conversion to RGB."""

from tilestream._kernels.machine import I8, I16, I32, LANES, Memory, Value, instructions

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


@instructions
def to_rgb(
    samples: Memory, luma: Value, chroma: Memory, blue: Value, red: Value, out: Memory, to: Value, plane: Value
) -> None:
    """LANES pixels, to three planes that are `plane` bytes apart."""
    y = samples.load(I16, luma, LANES)
    cb, cr = (chroma.load(I16, at, LANES) - 128 for at in (blue, red))
    low, high = (
        (pairs.dot(round(-0.34414 * _ONE), round(0.28586 * _ONE)) + _ONE // 2) >> 16 for pairs in cb.zipped(cr)
    )
    differences = _times(cr, 0.402) + cr, low.packed(high) - cr, _times(cb, -0.228) + cb + cb
    for channel, difference in enumerate(differences):
        out.store(to + plane * channel, (y + difference).clipped(0, 255).resized(I8))


@instructions
def keep_rgb(
    samples: Memory, red: Value, chroma: Memory, green: Value, blue: Value, out: Memory, to: Value, plane: Value
) -> None:
    """As `to_rgb`, for components that are R, G and B already."""
    for channel, (source, at) in enumerate([(samples, red), (chroma, green), (chroma, blue)]):
        out.store(to + plane * channel, source.load(I16, at, LANES).resized(I8))


@instructions
def to_grey(samples: Memory, luma: Value, out: Memory, to: Value) -> None:
    out.store(to, samples.load(I16, luma, LANES).resized(I8))
