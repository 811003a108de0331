"""zstd tiles from pixels."""

import numpy as np

from tilestream._format import chunks

_TINY_TILE_BYTES = 4096
_NO_HUFFMAN_LEVEL = -1


def encode_zstd(pixels: np.ndarray, tile: int) -> list[bytes]:
    """Row by row. A Zarr chunk is always whole, so edges are padded."""
    height, width, channels = pixels.shape
    tiles = []
    for y in range(0, height, tile):
        for x in range(0, width, tile):
            chunk = piece = pixels[y : y + tile, x : x + tile]
            if piece.shape[:2] != (tile, tile):
                chunk = np.zeros((tile, tile, channels), pixels.dtype)
                chunk[: piece.shape[0], : piece.shape[1]] = piece
            tiles.append(_compress(chunk))
    return tiles


def _compress(tile: np.ndarray) -> bytes:
    """A tiny tile takes longer to build its Huffman table than for all else, so it has one only if that saves much."""
    data = chunks.compress(tile)
    if tile.nbytes <= _TINY_TILE_BYTES and len(quick := chunks.compress(tile, _NO_HUFFMAN_LEVEL)) < 1.5 * len(data):
        return quick
    return data
