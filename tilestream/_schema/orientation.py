"""EXIF orientations: pixels stay as they are stored, so reads map their window and turn the result."""

import numpy as np

# To turn stored pixels upright, flip their rows and columns as these say, then transpose if the orientation is over 4.
_FLIP_ROWS = np.array([0, 0, 0, 1, 1, 0, 1, 1, 0], bool)
_FLIP_COLUMNS = np.array([0, 0, 1, 1, 0, 0, 0, 1, 1], bool)
_INVERSE = (0, 1, 2, 3, 4, 5, 8, 7, 6)


def flipped_axes(orientations: np.ndarray) -> np.ndarray:
    """Rows of whether the stored rows, and the stored columns, are turned round."""
    return np.stack([_FLIP_ROWS[orientations], _FLIP_COLUMNS[orientations]], axis=1)


def turned(sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Rows of (height, width), from the stored frame to the upright one or back."""
    return np.where(orientations[:, None] > 4, sizes[:, ::-1], sizes)


def to_stored(corners: np.ndarray, sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Rows of upright (y0, x0, y1, x1), as they lie in images with these stored sizes."""
    if (orientations == 1).all():
        return corners
    corners = np.where(orientations[:, None] > 4, corners[:, [1, 0, 3, 2]], corners)
    mirrored = np.tile(sizes, 2) - corners[:, [2, 3, 0, 1]]
    flips = flipped_axes(orientations)
    return np.where(np.tile(flips, 2), mirrored, corners)


def stored_origin(sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Where the top left corner of images with these stored sizes lies once they are upright."""
    return turned(sizes * flipped_axes(orientations), orientations)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of stored (height, width, channels) pixels, turned upright."""
    if orientation == 1:
        return pixels
    pixels = pixels[:: -1 if _FLIP_ROWS[orientation] else 1, :: -1 if _FLIP_COLUMNS[orientation] else 1]
    return pixels.swapaxes(0, 1) if orientation > 4 else pixels


def stored(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of upright pixels as they are stored: the inverse of `upright`."""
    return upright(pixels, _INVERSE[orientation])


def to_upright(corners: np.ndarray, sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """The inverse of `to_stored`, for the same stored sizes."""
    return to_stored(corners, turned(sizes, orientations), np.array(_INVERSE)[orientations])


def stored_steps(sizes: np.ndarray, strides: np.ndarray, orientations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`stored` for many arrays of these stored sizes and upright strides: each view's byte offset and strides."""
    strides = turned(strides, orientations)
    flips = flipped_axes(orientations)
    return ((sizes - 1) * strides * flips).sum(axis=1), np.where(flips, -strides, strides)
