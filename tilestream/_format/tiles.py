"""Pixels from encoded tiles, for both codecs, and zstd tiles from pixels."""

from collections.abc import Iterator, Sequence

import numpy as np

from tilestream._format import chunks
from tilestream._format.jpeg import splice
from tilestream._format.part import Part


def margin(part: Part) -> int:
    """Pixels around a window that have to be read with it."""
    return splice.MARGIN if part.codec == "jpeg" else 0


def encode_zstd(pixels: np.ndarray, tile: int) -> Iterator[tuple[int, int, bytes]]:
    """The tile row, tile column and bytes of each tile. A Zarr chunk is always whole, so edges are padded."""
    height, width, channels = pixels.shape
    for y in range(0, height, tile):
        for x in range(0, width, tile):
            chunk = piece = pixels[y : y + tile, x : x + tile]
            if piece.shape[:2] != (tile, tile):
                chunk = np.zeros((tile, tile, channels), pixels.dtype)
                chunk[: piece.shape[0], : piece.shape[1]] = piece
            yield y // tile, x // tile, chunks.compress(chunk)


def decode_whole_tiles(part: Part, tiles: Sequence[bytes]) -> np.ndarray:
    """Sealed zstd tiles as (tiles, tile, tile, channels)."""
    return chunks.decompress(tiles, (part.tile, part.tile, part.channels), np.dtype(part.dtype))


def decode_window(
    part: Part, tiles: Sequence[bytes], window: Sequence[int], size: Sequence[int], shrink: int = 1, rgbx: bool = False
) -> np.ndarray:
    """The window (y0, x0, y1, x1) of an image of `size`, from the sealed tiles that it touches with its margin.

    JPEG tiles can `shrink` by 2, 4 or 8 as they decode; the window then starts at multiples of that. With
    `rgbx`, colour ones come with a fourth, meaningless channel.
    """
    if part.codec == "jpeg":
        return _jpeg_window(tiles, part.tile, window, size, shrink, rgbx)
    y0, x0, y1, x1 = window
    tile = part.tile
    down, across = (y1 - 1) // tile - y0 // tile + 1, (x1 - 1) // tile - x0 // tile + 1
    grid = decode_whole_tiles(part, tiles).reshape(down, across, tile, tile, part.channels)
    pixels = grid.swapaxes(1, 2).reshape(down * tile, across * tile, part.channels)
    return pixels[y0 % tile : y0 % tile + y1 - y0, x0 % tile : x0 % tile + x1 - x0]


def _jpeg_window(
    tiles: Sequence[bytes], tile: int, window: Sequence[int], size: Sequence[int], shrink: int, rgbx: bool
) -> np.ndarray:
    y0, x0, y1, x1 = window
    height, width = size
    left, right = max(x0 - splice.MARGIN, 0), min(x1 + splice.MARGIN, width)
    top, bottom = max(y0 - splice.MARGIN, 0), min(y1 + splice.MARGIN, height)
    across = (right - 1) // tile - left // tile + 1
    decoded, y, x = splice.read_window(tiles, across, tile, (top, left, bottom, right), shrink, rgbx)
    rows, columns = -(-(y1 - y0) // shrink), -(-(x1 - x0) // shrink)
    y, x = y0 // shrink - y, x0 // shrink - x
    pixels = decoded[y : y + rows, x : x + columns]
    if pixels.shape[:2] != (rows, columns):
        raise ValueError("JPEG tiles that are smaller than their image")
    if x1 == width and shrink == 1 and len(edge := splice.last_column(tiles[across - 1 :: across])):
        first = y0 - top // tile * tile
        pixels[:, -1, :3] = edge[first : first + rows]
    return pixels
