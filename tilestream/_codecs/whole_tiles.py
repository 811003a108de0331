"""What lossless codecs share: cutting pixels into tiles, and putting windows together from tiles decoded whole."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from tilestream._codecs.base import BYTES_AT_ONCE, Out, copy_pixels, in_runs
from tilestream._index.base import TileBytes
from tilestream._schema import orientation

Stack = Callable[[TileBytes], np.ndarray]
"""Decodes tiles to (tiles, side, side, channels)."""


def padded_tiles(pixels: np.ndarray, side: int) -> Iterator[np.ndarray]:
    """Row by row. A Zarr chunk is always whole, so edges are padded."""
    height, width, channels = pixels.shape
    for y in range(0, height, side):
        for x in range(0, width, side):
            tile = piece = pixels[y : y + side, x : x + side]
            if piece.shape[:2] != (side, side):
                tile = np.zeros((side, side, channels), pixels.dtype)
                tile[: piece.shape[0], : piece.shape[1]] = piece
            yield tile


def decode_whole(stack: Stack, side: int, pixel_bytes: int, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
    for run in in_runs(windows, tiles, out, pixel_bytes):
        _paste(stack, side, max(BYTES_AT_ONCE // (side**2 * pixel_bytes), 1), *run)


def _paste(stack: Stack, side: int, tiles_at_once: int, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
    boxes, count = windows["decoded"], int(windows["tile_count"].sum())
    alike = count == len(windows) and (boxes == boxes[0]).all() and windows["orientation"].max() == 1
    if alike and isinstance(out, np.ndarray):  # small images, in one step
        y0, x0, y1, x1 = (boxes[0] - np.tile(boxes[0, :2] // side * side, 2)).tolist()
        copy_pixels(stack(tiles)[:, y0:y1, x0:x1], out)
        return
    pieces = chain.from_iterable(stack(tiles[at : at + tiles_at_once]) for at in range(0, count, tiles_at_once))
    for upright, (y0, x0, y1, x1), turn in zip(out, boxes.tolist(), windows["orientation"].tolist(), strict=True):
        target = orientation.stored(upright, turn)
        for y in range(y0 - y0 % side, y1, side):
            for x in range(x0 - x0 % side, x1, side):
                piece = next(pieces)[max(y0 - y, 0) : y1 - y, max(x0 - x, 0) : x1 - x]
                copy_pixels(piece, target[max(y - y0, 0) : y + side - y0, max(x - x0, 0) : x + side - x0])
