"""What reading needs from a codec, and what codecs share."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilestream._arrays import runs
from tilestream._index.base import TileBytes
from tilestream._kernels.views import views
from tilestream._schema import orientation

Out = np.ndarray | Sequence[np.ndarray]
"""An upright (height, width, channels) array for each window, with any strides; or one array that holds them all."""

BYTES_AT_ONCE = 2 << 20


class Codec(Protocol):
    """It is hashable, and the windows of equal codecs are decoded in one call."""

    @property
    def margin(self) -> int:
        """The pixels around a window that have to be read with it."""

    @property
    def max_shrink(self) -> int:
        """It can reduce by any power of two up to this while it decodes."""

    def decode_into(self, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
        """Write each `TILED_WINDOW` to its place in `out`. Tiles that make no sense are a `ValueError`."""


def stored_views(out: Out, turns: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """For a kernel: the `VIEW`s of all outputs or of some, as their pixels lie in images of these orientations."""
    found = views(out, rows)
    if max(turns.tolist()) > 1:
        found["size"] = sizes = orientation.turned(found["size"], turns)
        shift, found["strides"][:, :2] = orientation.stored_steps(sizes, found["strides"][:, :2], turns)
        found["address"] += shift
    return found


def select(windows: np.ndarray, tiles: TileBytes, out: Out, chosen: np.ndarray) -> tuple[np.ndarray, TileBytes, Out]:
    """The windows that a boolean array picks, with their tiles and outputs."""
    numbers = np.flatnonzero(chosen.repeat(windows["tile_count"]))
    return windows[chosen], tiles[numbers], [out[i] for i in np.flatnonzero(chosen).tolist()]


def in_runs(
    windows: np.ndarray, tiles: TileBytes, out: Out, pixel_bytes: float
) -> Iterator[tuple[np.ndarray, TileBytes, Out]]:
    """A library's call costs as much as several small windows, so it takes as many as fit in little memory."""
    first = np.append(0, windows["tile_count"].cumsum())
    for rows in runs(windows["tile_count"] * windows["tile_size"].prod(axis=1) * pixel_bytes, BYTES_AT_ONCE):
        yield windows[rows], tiles[first[rows.start] : first[rows.stop]], out[rows]


def copy_pixels(pixels: np.ndarray, out: np.ndarray) -> None:
    """Copy (..., own channels) to a field's channels and dtype: grey is repeated, and alpha dropped or opaque."""
    if pixels.dtype == bool and out.dtype != bool:
        pixels = pixels * np.uint8(255)
    own, channels = pixels.shape[-1], out.shape[-1]
    words = pixels.dtype == np.uint8 and pixels.strides[1:] == (4, 1) and own == 4 and pixels.strides[0] > 0
    if words and channels == 3 and out.strides[1] == 1 and out.size > 4096:
        # Narrowing 32-bit words to their low bytes is vector code, and twice as fast as a strided copy of bytes. Words
        # that start in the last pixel would reach past it, so the last row is copied as it is.
        out[:-1] = as_strided(pixels.view("<u4"), out[:-1].shape, pixels.strides)
        out[-1] = pixels[-1, :, :3]
    elif own == channels:
        out[...] = pixels
    else:
        colours = 3 if channels > 2 else 1
        for channel in range(colours):
            out[..., channel] = pixels[..., channel if own > 2 else 0]
        if channels > colours:
            opaque = np.iinfo(out.dtype).max if out.dtype.kind in "iu" else 1
            out[..., -1] = pixels[..., -1] if own % 2 == 0 else opaque
