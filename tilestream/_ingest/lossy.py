"""JPEG tiles from pixels. numba is imported late, since that takes a while and only JPEGs need it."""

from itertools import product

import numpy as np
import simplejpeg

_MCU, _GREY = 16, 128


def photo_tiles(pixels: np.ndarray, quality: int, tile: int) -> list[bytes]:
    """Of one JPEG, row by row."""
    from tilestream._format.jpeg import cut

    return cut.cut(_encoded(pixels, quality), tile)[1]


def independent_tiles(pixels: np.ndarray, quality: int, tile: int) -> list[bytes]:
    """Each coded alone, row by row. Past the image, its edge is repeated to the end of an MCU, and the rest is flat."""
    from tilestream._format.jpeg import independent, parse

    if pixels.shape[0] % _MCU or pixels.shape[1] % _MCU:
        pixels = np.pad(pixels, [(0, -pixels.shape[0] % _MCU), (0, -pixels.shape[1] % _MCU), (0, 0)], "edge")
    corners, tiles = list(product(range(0, pixels.shape[0], tile), range(0, pixels.shape[1], tile))), []
    for start in range(0, len(corners), step := independent.TALLEST // tile):
        stack = np.full((len(corners[start : start + step]), tile, tile, pixels.shape[2]), _GREY, np.uint8)
        for place, (y, x) in zip(stack, corners[start : start + step], strict=True):
            piece = pixels[y : y + tile, x : x + tile]
            place[: piece.shape[0], : piece.shape[1]] = piece
        tiles += independent.cut_stack(parse.parse(_encoded(stack.reshape(-1, *stack.shape[2:]), quality)))
    return tiles


def _encoded(pixels: np.ndarray, quality: int) -> bytes:
    grey = pixels.shape[2] == 1
    sampling = "Gray" if grey else "444" if quality >= 90 or pixels.shape[1] < _MCU else "420"
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, "GRAY" if grey else "RGB", sampling, False)
