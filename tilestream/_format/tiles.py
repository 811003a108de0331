"""zstd tiles from pixels, and pixels from them."""

from collections.abc import Iterator, Sequence

import numpy as np

from tilestream._format import chunks
from tilestream._format.part import Part

_TINY_TILE_BYTES = 4096
_NO_HUFFMAN_LEVEL = -1


def encode_zstd(pixels: np.ndarray, tile: int) -> Iterator[tuple[int, int, bytes]]:
    """The tile row, tile column and bytes of each tile. A Zarr chunk is always whole, so edges are padded."""
    height, width, channels = pixels.shape
    for y in range(0, height, tile):
        for x in range(0, width, tile):
            chunk = piece = pixels[y : y + tile, x : x + tile]
            if piece.shape[:2] != (tile, tile):
                chunk = np.zeros((tile, tile, channels), pixels.dtype)
                chunk[: piece.shape[0], : piece.shape[1]] = piece
            yield y // tile, x // tile, _compress(chunk)


def _compress(tile: np.ndarray) -> bytes:
    """A tiny tile takes longer to build its Huffman table than for all else, so it has one only if that saves much."""
    data = chunks.compress(tile)
    if tile.nbytes <= _TINY_TILE_BYTES and len(quick := chunks.compress(tile, _NO_HUFFMAN_LEVEL)) < 1.5 * len(data):
        return quick
    return data


def decode_whole_tiles(part: Part, tiles: Sequence[bytes]) -> np.ndarray:
    """Sealed zstd tiles as (tiles, tile, tile, channels)."""
    return chunks.decompress(tiles, (part.tile, part.tile, part.channels), np.dtype(part.dtype))


def decode_window(part: Part, tiles: Sequence[bytes], window: Sequence[int]) -> np.ndarray:
    """The window (y0, x0, y1, x1) of an image, from the sealed zstd tiles that it touches."""
    y0, x0, y1, x1 = window
    tile = part.tile
    down, across = (y1 - 1) // tile - y0 // tile + 1, (x1 - 1) // tile - x0 // tile + 1
    grid = decode_whole_tiles(part, tiles).reshape(down, across, tile, tile, part.channels)
    pixels = grid.swapaxes(1, 2).reshape(down * tile, across * tile, part.channels)
    return pixels[y0 % tile : y0 % tile + y1 - y0, x0 % tile : x0 % tile + x1 - x0]
