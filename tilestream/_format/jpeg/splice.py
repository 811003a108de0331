"""Decode a window of a tiled JPEG: join the segments under it into one small JPEG, and decode that once."""

import struct
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import simplejpeg

from tilestream._format.jpeg.tile import DIRECTORY, DIRECTORY_START, EOI, SIGNATURE, SOI, frame_size_offset

MARGIN = 1
"""Chroma is interpolated between neighbouring samples, so a pixel is exact only if the next one is decoded too."""

_RESTARTS = [piece for number in range(8) for piece in (b"", bytes([0xFF, 0xD0 + number]))]


def splice(
    tiles: Sequence[bytes], across: int, tile: int, y0: int, y1: int, x0: int, x1: int
) -> tuple[bytes, int, int, int, int]:
    """A JPEG of the segments under a window, and its top, left, height and width in the image.

    `tiles` are those that the window touches, row by row and `across` to a row.
    """
    signature, channels, mcu, segment, *_, markers_size = DIRECTORY.unpack_from(tiles[0], DIRECTORY_START)
    if signature != SIGNATURE:
        raise ValueError("not a tilestream JPEG tile")
    first_row, end_row, first_column, end_column = y0 // mcu, -(-y1 // mcu), x0 // segment, -(-x1 // segment)
    step = 2 * (end_column - first_column)
    size = step * (end_row - first_row)
    pieces = _RESTARTS * (size // 16 + 1)  # a segment goes into each even place; the markers are numbered already
    del pieces[size:]

    for number, data in enumerate(tiles):
        tile_y, tile_x = (y0 // tile + number // across) * tile, (x0 // tile + number % across) * tile
        *_, rows, columns, height, width, _ = DIRECTORY.unpack_from(data, DIRECTORY_START)
        start = 4 + (data[4] << 8 | data[5]) + markers_size
        row, column = tile_y // mcu, tile_x // segment
        top, bottom = max(first_row - row, 0), min(end_row - row, rows)
        lengths = struct.unpack_from(f">{bottom * columns}H", data, DIRECTORY_START + DIRECTORY.size)
        bounds = list(accumulate(lengths[top * columns :], initial=start + sum(lengths[: top * columns])))
        place = (row + top - first_row) * step + 2 * (column - first_column)
        for c in range(max(first_column - column, 0), min(end_column - column, columns)):
            spans = zip(bounds[c::columns], bounds[c + 1 :: columns], strict=False)
            at = place + 2 * c
            pieces[at : at + (bottom - top) * step : step] = [data[a : b - 2] for a, b in spans]

    top, left = first_row * mcu, first_column * segment
    height, width = min(end_row * mcu, tile_y + height) - top, min(end_column * segment, tile_x + width) - left
    sized = start - frame_size_offset(channels)
    markers = data[start - markers_size : sized] + struct.pack(">HH", height, width) + data[sized + 4 : start]
    pieces[0] = SOI + markers + pieces[0]
    pieces[-1] = EOI
    return b"".join(pieces), top, left, height, width


def read_window(
    tiles: Sequence[bytes], across: int, tile: int, y0: int, y1: int, x0: int, x1: int, reduction: int = 1
) -> tuple[np.ndarray, int, int]:
    """Decoded pixels that cover a window, and their top and left. A reduction of 2, 4 or 8 divides all three.

    Pixels within MARGIN of the window's border are exact only where the image ends there.
    """
    data, top, left, height, width = splice(tiles, across, tile, y0, y1, x0, x1)
    colours = "GRAY" if tiles[0][DIRECTORY_START + len(SIGNATURE)] == 1 else "RGB"
    if reduction == 1:
        return simplejpeg.decode_jpeg(data, colours), top, left
    smallest = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)}
    return simplejpeg.decode_jpeg(data, colours, **smallest), top // reduction, left // reduction


def last_column(tiles: Sequence[bytes]) -> np.ndarray:
    """The image's last pixel column, (rows, channels), from tiles down its right edge. Empty if they need none."""
    pieces = []
    for data in tiles:
        _, channels, _, _, rows, columns, *_ = DIRECTORY.unpack_from(data, DIRECTORY_START)
        pieces.append(data[DIRECTORY_START + DIRECTORY.size + 2 * rows * columns : 4 + (data[4] << 8 | data[5])])
    return np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, channels)
