"""Decode a window of a tiled JPEG: join the segments under it into one small JPEG, and decode that once."""

import struct
from collections.abc import Sequence

import numpy as np
import simplejpeg

from tilestream._format.jpeg.tile import DIRECTORY, DIRECTORY_START, EOI, SIGNATURE, SOI, frame_size_offset

MARGIN = 1
"""Chroma is interpolated between neighbouring samples, so a pixel is exact only if the next one is decoded too."""

_LENGTHS = np.dtype(">u2")
_RESTARTS = np.resize(np.arange(0xD0, 0xD8, dtype=np.uint8), 4096)


def splice(
    tiles: Sequence[bytes], across: int, tile: int, window: Sequence[int]
) -> tuple[bytearray, int, int, int, int]:
    """A JPEG of the segments under a window (y0, x0, y1, x1), and its top, left, height and width in the image.

    `tiles` are those that the window touches, row by row and `across` to a row. This holds the GIL once for every
    crop, so it takes a tile's share of each MCU row as one slice, and renumbers the restart markers afterwards.
    """
    signature, channels, mcu, segment, _, _, _, _, markers_size = DIRECTORY.unpack_from(tiles[0], DIRECTORY_START)
    if signature != SIGNATURE:
        raise ValueError("not a tilestream JPEG tile")
    y0, x0, y1, x1 = window
    first_row, end_row, first_column, end_column = y0 // mcu, -(-y1 // mcu), x0 // segment, -(-x1 // segment)
    lengths = np.zeros((end_row - first_row, end_column - first_column), np.intp)
    pieces: list[bytes | memoryview] = [b""] * (1 + len(lengths) * across)

    for number, data in enumerate(tiles):
        down, over = divmod(number, across)
        tile_y, tile_x = (y0 // tile + down) * tile, (x0 // tile + over) * tile
        _, _, _, _, rows, columns, height, width, _ = DIRECTORY.unpack_from(data, DIRECTORY_START)
        row, column = tile_y // mcu - first_row, tile_x // segment - first_column  # of the tile's corner, in `lengths`
        top, bottom = -row if row < 0 else 0, min(len(lengths) - row, rows)
        left, right = -column if column < 0 else 0, min(lengths.shape[1] - column, columns)
        # The directory ends with the length of the markers, so the running sum from there is each segment's start.
        table = np.frombuffer(data, _LENGTHS, 1 + bottom * columns, DIRECTORY_START + DIRECTORY.size - 2).astype(
            np.intp
        )
        bounds = np.add.accumulate(table)
        lengths[row + top : row + bottom, column + left : column + right] = table[1:].reshape(-1, columns)[
            top:, left:right
        ]
        body = memoryview(data)[4 + (data[4] << 8 | data[5]) :]
        starts, stops = bounds[top * columns + left : -1 : columns], bounds[top * columns + right :: columns]
        place = slice(1 + (row + top) * across + over, 1 + (row + bottom) * across, across)
        pieces[place] = [body[a:b] for a, b in zip(starts.tolist(), stops.tolist())]  # noqa: B905 - strict is slow

    top, left = first_row * mcu, first_column * segment
    height, width = min(end_row * mcu, tile_y + height) - top, min(end_column * segment, tile_x + width) - left
    pieces[0] = SOI + body[:markers_size]
    joined = bytearray().join(pieces)
    struct.pack_into(">HH", joined, len(SOI) + markers_size - frame_size_offset(channels), height, width)
    ends = np.add.accumulate(lengths.ravel())
    numbers = _RESTARTS[: len(ends)] if len(ends) <= len(_RESTARTS) else np.resize(_RESTARTS, len(ends))
    np.frombuffer(joined, np.uint8, -1, len(SOI) + markers_size - 1)[ends] = numbers
    joined[-1] = EOI[1]
    return joined, top, left, height, width


def read_window(
    tiles: Sequence[bytes], across: int, tile: int, window: Sequence[int], reduction: int = 1, rgbx: bool = False
) -> tuple[np.ndarray, int, int]:
    """Decoded pixels that cover a window, and their top and left. A reduction of 2, 4 or 8 divides all three.

    Pixels within MARGIN of the window's border are exact only where the image ends there.
    """
    data, top, left, height, width = splice(tiles, across, tile, window)
    colours = "GRAY" if tiles[0][DIRECTORY_START + len(SIGNATURE)] == 1 else "RGBX" if rgbx else "RGB"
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
