"""Proof of how users' code has moved an image, from its pixels before and after. The code is not run again.

A *motion* is a 3x3 matrix from (y, x, 1) in the result to the same in the image, each in shares of its own sides.
A result that matches its image in no position proves nothing: its values may have been changed in any way.
"""

from functools import cached_property
from itertools import product

import numpy as np
import torch

from tilestream._transforms.lazy.graph import placing

Motion = np.ndarray

STILL = np.eye(3)
_MIRRORS = [placing(1 - 2 * rows, 1 - 2 * columns, rows, columns) for rows, columns in product((0, 1), repeat=2)]
_TURNS = np.array([*_MIRRORS, *(mirror[:, [1, 0, 2]] for mirror in _MIRRORS)])
_POINTS = (np.arange(1, 769) * np.array([[0.7548776662], [0.5698402910]])) % 1
"""Spread evenly, and in step with no pattern."""
_NEIGHBOURS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]])[..., None]
_DIAGONALS = np.array([[0, 0], [1, 1], [1, -1], [-1, 1], [-1, -1]])[..., None]
_FIRST_POINTS = 96  # which discard most motions
_FEWEST_POINTS = 6  # so many must stand out from the rest, since fewer could match by chance
_FEWEST_EDGES = 100  # between a crop's pixels. One with fewer is found somewhere by chance.
_MATCH, _MISMATCH = np.array([0.985, 0.5]), np.array([0.9, 0.4])
"""Correlations of the pixels' values, and of their steps to the next pixel, which outlast a change of colours."""
_EXACT, _INEXACT = 1 - 1e-6, 0.998
_NEAREST = ("nearest", False), ("nearest-exact", False)
_MOST_PIXELS, _ANGLES = 1 << 20, 2880


class Change:
    """An image and its result, both (height, width, channels)."""

    _resizes: tuple[tuple[str, bool], ...] = ("bilinear", True), ("bilinear", False), *_NEAREST

    def __init__(self, before: np.ndarray, after: np.ndarray) -> None:
        self._before, self._after, self._size = before, after, np.array(after.shape[:2])[:, None]
        self._ratio = after.shape[0] / before.shape[0], after.shape[1] / before.shape[1]
        self._points = np.vstack([((_POINTS * (self._size - 1)) // 1 + 0.5) / self._size, np.ones(_POINTS.shape[1])])
        self._matched: np.ndarray = before
        """The version of the image that `motions` were found in."""

    @cached_property
    def motions(self) -> list[Motion]:
        """Flips and quarter turns, perhaps resized. Crops or paddings at the corner and the centre, and strides."""
        if np.array_equal(self._before, self._after):
            return [STILL]
        down, across = self._ratio
        frames = [placing(down, across, 0, 0), placing(down, across, (1 - down) / 2, (1 - across) / 2)]
        if (step := round(1 / down)) > 1:
            frames.append(placing(down * step, across * step, *(1 - step) / 2 / np.array(self._before.shape[:2])))
        found = self._matching(self._before, [*_TURNS, *(frames if self._ratio != (1, 1) else ())])
        if found or self._ratio == (1, 1) or np.prod(self._before.shape[:2]) > _MOST_PIXELS:
            return found
        planes = torch.from_numpy(self._before.astype(np.float32, order="C")).permute(2, 0, 1)[None]
        for mode, antialias in self._resizes:
            resized = torch.nn.functional.interpolate(planes, self._after.shape[:2], mode=mode, antialias=antialias)
            if found := self._matching(resized[0].permute(1, 2, 0).numpy(), list(_TURNS)):
                break
        return found

    def search(self) -> None:
        """For a crop, a roll, or a rotation about the centre. This takes milliseconds."""
        if not self.motions and max(self._ratio) <= 1 and np.prod(self._before.shape[:2]) <= _MOST_PIXELS:
            self.motions = self._matching(self._before, self._shifts() + self._rotations())

    def _matching(self, image: np.ndarray, motions: list[Motion]) -> list[Motion]:
        self._matched = image
        return self._matches(np.reshape(motions, (-1, 3, 3)))

    def _matches(self, motions: np.ndarray) -> list[Motion]:
        motions = motions[(self._correlations(motions, _FIRST_POINTS, 0) > _MATCH**2).any(axis=1)]
        return list(motions[(self._correlations(motions) > _MATCH).any(axis=1)]) if len(motions) else []

    def rules_out(self, motion: Motion) -> bool:
        """Whether a motion surely is not the one, where `motions` are known. In a symmetric image, several may be."""
        nudged = self.motions[0] @ placing(0.9, 0.9, 0.1, 0.1)  # a smooth image matches this too, which proves little
        own, other, near = self._correlations(np.array([self.motions[0], motion, nudged]))
        far_worse = ((own > _MATCH) & (np.maximum(other, near) < _MISMATCH * own)).any() and other[0] < own[0]
        return bool(far_worse or (own[0] > _EXACT and other[0] < _INEXACT))

    def _correlations(self, motions: np.ndarray, count: int | None = None, fewest: int = _FEWEST_POINTS) -> np.ndarray:
        """For each motion, as in `_MATCH`. An image that was inverted matches too."""
        points = self._points[:, :count] + _NEIGHBOURS / np.vstack([self._size, 1])
        moved = motions[:, None] @ points
        before, after = _at(self._matched, moved), _at(self._after, points[None])
        if before.shape[-1] != after.shape[-1]:
            before, after = before.mean(axis=-1, keepdims=True), after.mean(axis=-1, keepdims=True)
        inside = _inside(moved, 1 / min(self._matched.shape[:2])).min(axis=1)[:, None, None]
        number = np.maximum(inside.sum(axis=-1, keepdims=True), 1)
        pair = [np.moveaxis(own, -1, 1).copy() for own in (before, after)]  # motion, channel, neighbour, point
        values = (own[:, :, :1] - (own[:, :, :1] * inside).sum(axis=-1, keepdims=True) / number for own in pair)
        steps = (own[:, :, 1:] - own[:, :, :1] for own in pair)
        found = [_correlation(first * inside, second * inside, fewest) for first, second in (values, steps)]
        return np.column_stack(found) * (number[:, 0, 0] >= points.shape[-1] / 8)

    def _shifts(self) -> list[Motion]:
        """The one place at which the result, perhaps flipped, lies in the image. That wraps around, for a roll."""
        image, crop = (_finite(own.mean(axis=2, dtype=float)) for own in (self._before, self._after))
        if sum(np.count_nonzero(np.diff(crop, axis=axis)) for axis in range(2)) < _FEWEST_EDGES:
            return []
        image, crop = image - image.mean(), crop - crop.mean()
        spare = image.shape if self._ratio == (1, 1) else np.subtract(image.shape, crop.shape) + 1

        def sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            spectrum = np.fft.rfft2(values) * np.fft.rfft2(weights, values.shape).conj()
            return np.fft.irfft2(spectrum, values.shape)[..., : spare[0], : spare[1]]

        squares, totals = sums(image**2, ones := np.ones_like(crop)), sums(image, ones)
        sizes = np.maximum(squares - totals**2 / crop.size, 1e-9 * (image**2).sum())
        flips = np.array([crop] if self._ratio == (1, 1) else [crop, crop[:, ::-1], crop[::-1], crop[::-1, ::-1]])
        matches = sums(image, flips) / np.sqrt(np.maximum(sizes * (crop**2).sum(), 1e-30))
        if matches.max() < _MATCH[1] / 2 or np.count_nonzero(matches > matches.max() - 1e-6) > 1:
            return []
        if self._ratio == (1, 1) and matches.max() < _EXACT:  # a lopsided blur shifts an image too
            return []
        turn, top, left = np.unravel_index(matches.argmax(), matches.shape)
        corner = np.divide((top, left), image.shape)
        return [placing(*self._ratio, *(corner - corner.round() * (self._ratio == (1, 1)))) @ _TURNS[turn]]

    def _rotations(self) -> list[Motion]:
        """The angle at which rings around the centre agree best."""
        if self._ratio != (1, 1):
            return []
        angles, radii = np.arange(_ANGLES) * 2 * np.pi / _ANGLES, np.linspace(0.2, 0.48, 8)[:, None, None]
        rings = 0.5 + radii * self._size.min() / self._size * [np.sin(angles), np.cos(angles)]
        before, after = (np.fft.rfft(_at(own, rings).mean(axis=-1)) for own in (self._before, self._after))
        angle = angles[np.fft.irfft((before * after.conj()).sum(axis=0) * np.arange(before.shape[1]) ** 0.5).argmax()]
        (height, width), cos, sin = self._after.shape[:2], np.cos(angle), np.sin(angle)
        turn = np.array([[cos, sin * width / height, 0], [-sin * height / width, cos, 0], [0, 0, 1]])
        return [placing(1, 1, 0.5, 0.5) @ turn @ placing(1, 1, -0.5, -0.5)]


class MaskChange(Change):
    """Its ids may have been renamed, merged or made one-hot, but each must have become one thing."""

    _resizes = _NEAREST

    @cached_property
    def _results(self) -> np.ndarray:
        """At each point, a number for what the result holds."""
        values = _at(self._after, self._points)
        return np.unique(values @ np.pi ** -np.arange(values.shape[1]), return_inverse=True)[1]

    def _shifts(self) -> list[Motion]:
        """No rolls: any warp may seem to shift a mask's only blob."""
        return [] if self._ratio == (1, 1) else super()._shifts()

    def _matches(self, motions: np.ndarray) -> list[Motion]:
        return [own for own in motions if self._renamed(own @ self._points)] if self._results.any() else []

    def _renamed(self, points: np.ndarray) -> bool:
        inside = _inside(points)
        ids, results = _at(self._matched, points)[inside, 0], self._results[inside]
        if len(ids) - np.bincount(results, minlength=1).max() < _FEWEST_POINTS:
            return False
        order = ids.argsort()
        repeats = np.diff(ids[order]) == 0
        return bool(repeats.mean() > 0.5 and not np.diff(results[order])[repeats].any())

    def rules_out(self, motion: Motion) -> bool:
        """By points that would hold something else, even if they were a pixel off."""
        points, own = motion @ self._points, self.motions[0] @ self._points
        ids = _at(self._matched, own)[:, 0]
        if not np.array_equal(ids, _at(self._after, self._points)[:, 0]) and self._renamed(points):
            return False
        known, first = np.unique(ids[_inside(own)], return_index=True)
        pixel = 1.01 / np.minimum(self._size, np.array(self._before.shape[:2])[:, None])
        near = _at(self._matched, points[:2] + _DIAGONALS * pixel)
        places = known.searchsorted(near[..., 0]).clip(max=len(known) - 1)
        differs = (known[places] == near[..., 0]) & (self._results[_inside(own)][first][places] != self._results)
        return bool((differs.all(axis=0) & _inside(points)).sum() >= _FEWEST_POINTS / 2)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 1e30, values, 0)


def _at(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    y, x = (np.floor(points[..., n, :] * side + 1e-6).astype(np.intp) % side for n, side in enumerate(image.shape[:2]))
    values = image[y, x].astype(float)
    return _finite(values) if image.dtype.kind == "f" else values


def _inside(points: np.ndarray, rim: float = 0) -> np.ndarray:
    return (np.abs(points[..., :2, :] - 0.5) < 0.5 - rim).all(axis=-2)


def _correlation(first: np.ndarray, second: np.ndarray, fewest: int) -> np.ndarray:
    """For each motion, the mean over the channels in which enough points stand out."""
    squares = [own**2 for own in (first, second)]
    sums = [own.sum(axis=(2, 3)) for own in squares]
    spread = (sums[0] > 1e-12) & (sums[1] > 1e-12) & (sums[1] > fewest * squares[1].max(axis=(2, 3)))
    found = (first * second).sum(axis=(2, 3)) / np.sqrt(np.maximum(sums[0] * sums[1], 1e-30))
    return np.abs((found * spread).sum(axis=1)) / np.maximum(spread.sum(axis=1), 1)
