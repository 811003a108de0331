"""Lossless tiles, in Zarr's `zstd` codec."""

from dataclasses import dataclass

import numpy as np

from tilestream._codecs.base import Out
from tilestream._codecs.whole_tiles import decode_whole, padded_tiles
from tilestream._format import chunks
from tilestream._index.base import TileBytes

_TINY_TILE_BYTES = 4096
_NO_HUFFMAN_LEVEL = -1


@dataclass(frozen=True)
class ZstdCodec:
    channels: int
    dtype: str
    side: int

    margin, max_shrink = 0, 1

    def decode_into(self, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
        decode_whole(self._stack, self.side, self.channels * np.dtype(self.dtype).itemsize, windows, tiles, out)

    def _stack(self, tiles: TileBytes) -> np.ndarray:
        return chunks.decompress(list(tiles), (self.side, self.side, self.channels), np.dtype(self.dtype))


def encode_zstd(pixels: np.ndarray, side: int) -> list[bytes]:
    return list(map(_compress, padded_tiles(pixels, side)))


def _compress(tile: np.ndarray) -> bytes:
    """A tiny tile takes longer to build its Huffman table than for all else, so it has one only if that saves much."""
    data = chunks.compress(tile)
    if tile.nbytes <= _TINY_TILE_BYTES and len(quick := chunks.compress(tile, _NO_HUFFMAN_LEVEL)) < 1.5 * len(data):
        return quick
    return data
