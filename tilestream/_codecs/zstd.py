"""Lossless tiles, in Zarr's `zstd` codec."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from tilestream._codecs.base import BYTES_AT_ONCE, Out, copy_pixels, in_runs
from tilestream._format import chunks
from tilestream._index.base import TileBytes
from tilestream._schema import orientation

_TINY_TILE_BYTES = 4096
_NO_HUFFMAN_LEVEL = -1


@dataclass(frozen=True)
class ZstdCodec:
    channels: int
    dtype: str
    side: int

    margin, max_shrink, pads_rgb = 0, 1, False

    def decode_into(self, windows: np.ndarray, tiles: TileBytes, out: Out) -> None:
        pixel_bytes = self.channels * np.dtype(self.dtype).itemsize
        for run in in_runs(windows, tiles, out, pixel_bytes):
            self._decode(*run, tiles_at_once=max(BYTES_AT_ONCE // (self.side**2 * pixel_bytes), 1))

    def _stack(self, tiles: TileBytes) -> np.ndarray:
        return chunks.decompress(list(tiles), (self.side, self.side, self.channels), np.dtype(self.dtype))

    def _decode(self, windows: np.ndarray, tiles: TileBytes, out: Out, tiles_at_once: int) -> None:
        boxes, side, count = windows["decoded"], self.side, len(tiles.buffers)
        alike = count == len(windows) and (boxes == boxes[0]).all() and windows["orientation"].max() == 1
        if alike and isinstance(out, np.ndarray):  # small images, in one step
            y0, x0, y1, x1 = (boxes[0] - np.tile(boxes[0, :2] // side * side, 2)).tolist()
            copy_pixels(self._stack(tiles)[:, y0:y1, x0:x1], out)
            return
        stacks = (self._stack(tiles[at : at + tiles_at_once]) for at in range(0, count, tiles_at_once))
        pieces = chain.from_iterable(stacks)
        for upright, (y0, x0, y1, x1), turn in zip(out, boxes.tolist(), windows["orientation"].tolist(), strict=True):
            target = orientation.stored(upright, turn)
            for y in range(y0 - y0 % side, y1, side):
                for x in range(x0 - x0 % side, x1, side):
                    piece = next(pieces)[max(y0 - y, 0) : y1 - y, max(x0 - x, 0) : x1 - x]
                    copy_pixels(piece, target[max(y - y0, 0) : y + side - y0, max(x - x0, 0) : x + side - x0])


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
