"""How users' code has moved an image, found from its pixels before and after. The code is not run again.

A *motion* is a 3x3 matrix from (y, x, 1) in the result to the same in the image, each in shares of its own sides.
Only a match counts as evidence: a result that resembles its image in no position has no known motion.
"""

from functools import cache, cached_property
from itertools import product
from typing import Any

import numpy as np

Motion = np.ndarray
Size = tuple[int, int]

STILL = np.eye(3)
_CORNERS = np.array([[0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]])
_POINTS = np.vstack([(np.arange(1, 257) * np.array([[0.7548776662], [0.5698402910]])) % 1, np.ones(256)])
"""Spread evenly, and in step with no pattern."""
_CELLS = 48
"""A side of a *sketch*: an image's means over cells."""
_SAME, _ALIKE, _FOUND = 0.995, 0.5, 0.65
"""Correlations: of pixels that were only scaled, of sketches in a likely position, and of the best among very many."""
_RIM = 0.07
"""The share of a side in which the edge against a rotation's fill drowns the image's own detail."""
_NUDGES = np.array(
    [
        sign * np.array([*rows, [0, 0, 0]])
        for rows in ([[0, 0, 1], [0, 0, 0]], [[0, 0, 0], [0, 0, 1]], [[2, 0, -1], [0, 2, -1]], [[0, 2, -1], [-2, 0, 1]])
        for sign in (-1, 0, 1)
    ]
)
"""Shifts, a zoom and a rotation."""
_MOST_PIXELS_SEARCHED = 1 << 19


def scaling(down: float, across: float, top: float = 0, left: float = 0) -> Motion:
    return np.array([[down, 0, top], [0, across, left], [0, 0, 1]])


def turning(mirrors_rows: bool, mirrors_columns: bool, swaps: bool) -> Motion:
    mirror = scaling(1 - 2 * mirrors_rows, 1 - 2 * mirrors_columns, mirrors_rows, mirrors_columns)
    return mirror[:, [1, 0, 2]] if swaps else mirror


_TURNS = np.array([turning(rows, columns, swaps) for swaps, rows, columns in product((False, True), repeat=3)])


def distance(first: Motion, second: Motion) -> float:
    """How far they take a corner apart."""
    return float(np.abs((first - second) @ _CORNERS).max())


class Change:
    """An image and its result, both (height, width, channels)."""

    def __init__(self, before: np.ndarray, after: np.ndarray) -> None:
        self._before, self._after = before, after
        self._ratio = after.shape[0] / before.shape[0], after.shape[1] / before.shape[1]

    @cached_property
    def unchanged(self) -> bool:
        before, after = self._before, self._after
        return np.array_equal(before[::16, ::16], after[::16, ::16]) and np.array_equal(before, after)

    @property
    def blank(self) -> bool:
        return not self._sketches[0].any()

    @cached_property
    def _likely(self) -> np.ndarray:
        """Flips and quarter turns, with or without a resize. Then crops or paddings at the corner and the centre."""
        down, across = self._ratio
        if self._ratio == (1, 1):
            return _TURNS
        return np.array([*_TURNS, scaling(down, across), scaling(down, across, (1 - down) / 2, (1 - across) / 2)])

    def exact(self) -> Motion | None:
        """If each channel was at most scaled, which a few pixels show."""
        if self.unchanged or (abs(self._pixel_matches(STILL[None])[0]) > _SAME and not self._mirrored()):
            return STILL
        matches = self._pixel_matches(self._likely)
        return self._likely[matches.argmax()] if matches.max() > _SAME else None

    def _mirrored(self) -> bool:
        """A gradient that is flipped looks as if it were inverted, except by its values."""
        if self._pixel_matches(STILL[None])[0] > 0:
            return False
        total = _at(self._before, _POINTS).mean() + _at(self._after, _POINTS).mean()
        return not np.isclose(total, [1, 255]).any()

    def roughly(self) -> Motion | None:
        """Also after a change of colours, blur, noise or erasing. In doubt, it has not moved."""
        matches = np.abs(self._sketch_matches(self._likely))
        if matches[0] >= max(_ALIKE * matches.max(), _ALIKE / 2) and matches[0] >= matches[len(_TURNS) :].max(
            initial=0
        ):
            return STILL
        return self._likely[matches.argmax()] if matches.max() > _ALIKE else None

    def fits(self, motion: Motion, own: Motion, exactly: bool, signed: bool) -> bool:
        """Whether another motion explains the result about as well as its `own`, as it does if that is symmetric."""
        both = np.array([motion, own])
        sketches, pixels = self._sketch_matches(both), self._pixel_matches(both)
        sketches, pixels = (sketches, pixels) if signed else (abs(sketches), abs(pixels))
        if exactly and pixels[1] > _SAME:
            return pixels[0] > _SAME - 0.1 and (sketches[0] >= _FOUND * sketches[1] or sketches[1] < _ALIKE)
        return sketches[0] >= _ALIKE * sketches[1]

    def _pixel_matches(self, motions: np.ndarray) -> np.ndarray:
        points = motions @ _POINTS
        before, after = _at(self._before, points), _at(self._after, _POINTS)
        if before.shape[-1] != after.shape[-1]:
            before, after = before.mean(axis=-1, keepdims=True), after.mean(axis=-1, keepdims=True)
        weights = _inside(points)[..., None]
        before, after = (_centred(own, weights) for own in (before, after))
        sizes = np.sqrt((before**2).sum(axis=1) * (after**2).sum(axis=1))
        matches = ((before * after).sum(axis=1) / np.maximum(sizes, 1e-30)).sum(axis=1)
        enough = weights.sum(axis=(1, 2)) >= len(_POINTS.T) / 8
        # A few pixels that differ from the rest could match by chance.
        spread = (before**2).sum(axis=(1, 2)) > 8 * (before**2).sum(axis=2).max(axis=1)
        return matches / np.maximum((sizes > 0).sum(axis=1), 1) * enough * spread

    @cached_property
    def _sketches(self) -> tuple[np.ndarray, np.ndarray]:
        first, second = (own - own.mean() for own in map(_sketch, (self._before, self._after)))
        return first, _detail(second)

    def _warped(self, motions: np.ndarray, rim: float) -> np.ndarray:
        """The image's detail, as each motion would leave it. There is none in its `rim`, nor outside it."""
        points = motions @ _cell_centres()
        cells = (points[:, :2] * _CELLS - 0.5).clip(0, _CELLS - 1.001)
        (y, x), (down, across) = cells.astype(np.intp).swapaxes(0, 1), (cells % 1).swapaxes(0, 1)
        sketch = self._sketches[0]
        upper, lower = (sketch[row, x] * (1 - across) + sketch[row, x + 1] * across for row in (y, y + 1))
        shape = len(motions), _CELLS, _CELLS
        return _detail((upper * (1 - down) + lower * down).reshape(shape)) * _inside(points, rim).reshape(shape)

    def _sketch_matches(self, motions: np.ndarray, rim: float = 0) -> np.ndarray:
        """Only where the image has detail, so that padding, and what was drawn on a plain ground, do not count."""
        warped, after = self._warped(motions, rim), self._sketches[1]
        sizes = (warped**2).sum(axis=(1, 2)) * ((warped != 0) * after**2).sum(axis=(1, 2))
        return (warped * after).sum(axis=(1, 2)) / np.sqrt(np.maximum(sizes, 1e-30))

    def located(self) -> Motion | None:
        """The one place at which a crop, perhaps flipped, lies in its image. This takes milliseconds."""
        if max(self._ratio) > 1 or np.prod(self._before.shape[:2]) > _MOST_PIXELS_SEARCHED:
            return None
        image, crop = (_finite(own.mean(axis=2, dtype=float)) for own in (self._before, self._after))
        image, crop = image - image.mean(), crop - crop.mean()
        spare = np.subtract(image.shape, crop.shape) + 1

        def sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            spectrum = np.fft.rfft2(values) * np.fft.rfft2(weights, values.shape).conj()
            return np.fft.irfft2(spectrum, values.shape)[..., : spare[0], : spare[1]]

        ones = np.ones_like(crop)
        sizes = np.maximum(sums(image**2, ones) - sums(image, ones) ** 2 / crop.size, 1e-9 * (image**2).sum())
        flips = np.array([crop, crop[:, ::-1], crop[::-1], crop[::-1, ::-1]])
        matches = sums(image, flips) / np.sqrt(np.maximum(sizes * (crop**2).sum(), 1e-30))
        if matches.max() < _SAME or np.count_nonzero(matches > matches.max() - 1e-6) > 1:
            return None
        turn, top, left = np.unravel_index(matches.argmax(), matches.shape)
        return scaling(*self._ratio, top / len(image), left / image.shape[1]) @ _TURNS[turn]

    def searched(self) -> Motion | None:
        """Any rotation or zoom, with any shift. This takes tens of milliseconds."""
        height, width = self._before.shape[:2]
        cos, sin = (own(np.radians(np.arange(0, 360, 3))) for own in (np.cos, np.sin))
        linear: list[Any] = [[[c, -s * width / height], [s * height / width, c]] for c, s in zip(cos, sin, strict=True)]
        linear += [np.eye(2) * 1.05**step for step in range(-14, 10)]
        motions = np.tile(STILL, (len(linear), 1, 1))
        motions[:, :2, :2], motions[:, :2, 2] = linear, 0.5 - np.sum(linear, axis=2) / 2
        warped, after = self._warped(motions, _RIM), self._sketches[1]
        sums = np.fft.irfft2(np.fft.rfft2(warped) * np.fft.rfft2(after).conj())
        matches = sums / np.sqrt(np.maximum((warped**2).sum(axis=(1, 2)) * (after**2).sum(), 1e-30))[:, None, None]
        number, *shift = np.unravel_index(matches.argmax(), matches.shape)
        found = motions[number] @ scaling(1, 1, *((np.array(shift) / _CELLS + 0.5) % 1 - 0.5))
        if matches.max() < _ALIKE / 2:
            return None
        for step in np.repeat([0.5, 0.25], 3) / _CELLS:
            nearby = found @ (STILL + step * _NUDGES)
            close = self._sketch_matches(nearby, _RIM)
            found = nearby[close.argmax()]
        shown = (self._warped(found[None], _RIM)[0] != 0) * after**2
        return found if close.max() > _FOUND and shown.sum() > (after**2).sum() / 3 else None


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 1e30, values, 0)


def _at(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    y, x = ((points[..., axis, :] * image.shape[axis]).astype(np.intp) % image.shape[axis] for axis in range(2))
    return _finite(image[y, x].astype(float))


def _inside(points: np.ndarray, rim: float = 0) -> np.ndarray:
    return (np.abs(points[:, :2] - 0.5) <= 0.5 - rim).all(axis=1)


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = (values * weights).sum(axis=1, keepdims=True) / np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return np.where(weights & (np.abs(values - mean) > 1e-9 * np.abs(mean)), values - mean, 0)


@cache
def _cell_centres() -> np.ndarray:
    return np.vstack([(np.indices((_CELLS, _CELLS)).reshape(2, -1) + 0.5) / _CELLS, np.ones(_CELLS**2)])


def _sketch(image: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        for axis in range(2):
            edges = np.rint(np.linspace(0, image.shape[axis], _CELLS + 1)).astype(np.intp)
            sums = np.add.reduceat(image, np.minimum(edges[:-1], edges[-1] - 1), axis, dtype=float)
            image = sums / np.maximum(np.diff(edges), 1).reshape(-1, *[1] * (2 - axis))
        sketch = _finite(image.mean(axis=2))
    return sketch if np.ptp(sketch) > 1e-6 * np.abs(sketch).max() else np.zeros_like(sketch)


@cache
def _blur(sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (np.subtract.outer(*[np.arange(_CELLS)] * 2) / sigma) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)


def _detail(sketches: np.ndarray) -> np.ndarray:
    """Without gradients, which match in many positions, and with strong edges capped, so that none decides alone."""
    fine, coarse = _blur(0.8), _blur(2)
    detail = fine @ sketches @ fine.T - coarse @ sketches @ coarse.T
    sizes = np.abs(detail)
    most = sizes.max(axis=(-2, -1), keepdims=True)
    cap = np.maximum(2 * np.median(sizes[..., ::3, ::3], axis=(-2, -1), keepdims=True), most / 20)
    return np.where(sizes > np.maximum(most / 1000, 1e-12), detail.clip(-cap, cap), 0)
