"""Decode a window of a tiled JPEG: join the segments under it into one small JPEG, and decode that once."""

import struct
from collections.abc import Sequence

import numpy as np
import simplejpeg

from tilestream._format.jpeg.tile import DIRECTORY, DIRECTORY_START, EOI, SIGNATURE, SOI, frame_size_offset

MARGIN = 1
"""Chroma is interpolated between neighbouring samples, so a pixel is exact only if the next one is decoded too."""

_TABLE_START = DIRECTORY_START + DIRECTORY.size
_HEAD = np.dtype([("size", ">u2"), ("signature", "S4"), ("channels", "u1"), ("mcu", "u1"), ("sizes", ">u2", 6)])


class Splicer:
    """Windows (y0, x0, y1, x1) of images of these sizes, from the tiles that each touches with its margin, row by row.

    Splicing holds the GIL, so where every byte goes is worked out for all windows at once. What is left for each is to
    join its *strips* (a tile's share of an MCU row), and to renumber the restart markers.
    """

    def __init__(self, tiles: Sequence[bytes], tile: np.ndarray, windows: np.ndarray, sizes: np.ndarray) -> None:
        low, high = np.maximum(windows[:, :2] - MARGIN, 0), np.minimum(windows[:, 2:] + MARGIN, sizes)
        corner = low // tile[:, None]
        down, across = ((high - 1) // tile[:, None] - corner + 1).T
        owner, number, first = _expand(down * across)
        heads = np.frombuffer(b"".join([data[DIRECTORY_START - 2 : _TABLE_START] for data in tiles]), _HEAD, len(owner))
        segment, rows, columns, heights, widths, markers_size = heads["sizes"].T.astype(np.int64)
        if (heads["signature"] != SIGNATURE).any() or not (heads["mcu"].all() and segment.all()):
            raise ValueError("not a tilestream JPEG tile")
        tables = [
            data[_TABLE_START : _TABLE_START + 2 * n] for data, n in zip(tiles, (rows * columns).tolist(), strict=True)
        ]
        bounds = np.append(0, np.frombuffer(b"".join(tables), ">u2").cumsum(dtype=np.int64))
        table = (rows * columns).cumsum() - rows * columns
        body = DIRECTORY_START - 2 + heads["size"] + markers_size

        # The segments that each window takes, and those of them that each tile has.
        unit = np.stack([heads["mcu"], segment], axis=1)[first[:-1]]
        start, stop = low // unit, -(-high // unit)
        origin = (corner[owner] + np.stack(np.divmod(number, across[owner]), axis=1)) * tile[owner, None]
        offset = origin // unit[owner]
        top, left = np.maximum(start[owner] - offset, 0).T
        bottom, right = np.minimum(stop[owner] - offset, np.stack([rows, columns], axis=1)).T

        source, row, _ = _expand(bottom - top)
        row += top[source]
        order = np.lexsort((row + offset[source, 0], owner[source]))  # stable, so a row's tiles stay in order
        source, row = source[order], row[order]
        begin = table[source] + row * columns[source] + left[source]
        count = (right - left)[source]
        shift = (body - bounds[table])[source]
        strips = np.stack([source, bounds[begin] + shift, bounds[begin + count] + shift], axis=1)
        strip, place, _ = _expand(count)
        ends = np.diff(bounds)[begin[strip] + place].cumsum()

        last = first[1:] - 1
        coded_end = np.minimum(stop * unit, origin[last] + np.stack([heights, widths], axis=1)[last])
        counts = stop - start
        spans = np.stack([counts[:, 0] * across, counts.prod(axis=1)], axis=1).cumsum(axis=0)
        if spans[-1].tolist() != [len(strips), len(ends)]:
            raise ValueError("JPEG tiles that do not fit together")
        self._tiles, self._views = tiles, [memoryview(data) for data in tiles]
        self._strips, self._ends = strips, np.append(0, ends)
        self._spans = [[0, 0], *spans.tolist()]
        self._headers = np.column_stack([last, body[last], markers_size[last], heads["channels"][last]]).tolist()
        self._frames = np.hstack([start * unit, coded_end - start * unit]).tolist()
        self._windows = np.column_stack(
            [windows, sizes[:, 1], first[:-1] + across - 1, across, corner[:, 0] * tile]
        ).tolist()
        self._restarts = (0xD0 + np.arange(counts.prod(axis=1).max()) % 8).astype(np.uint8)

    def jpeg(self, i: int) -> bytearray:
        """The segments under a window, as a JPEG of their own."""
        (first_strip, first_segment), (end_strip, end_segment) = self._spans[i : i + 2]
        last, body, markers_size, channels = self._headers[i]
        views = self._views
        strips = [views[tile][a:b] for tile, a, b in self._strips[first_strip:end_strip].tolist()]
        joined = bytearray().join([SOI, views[last][body - markers_size : body], *strips])
        start = len(SOI) + markers_size
        struct.pack_into(">HH", joined, start - frame_size_offset(channels), *self._frames[i][2:])
        ends = self._ends[first_segment + 1 : end_segment + 1] + (start - 1 - int(self._ends[first_segment]))
        np.frombuffer(joined, np.uint8)[ends] = self._restarts[: len(ends)]
        joined[-1] = EOI[1]
        return joined

    def pixels(self, i: int, shrink: int = 1, rgbx: bool = False) -> np.ndarray:
        """A window, decoded. It can `shrink` by 2, 4 or 8, if it starts at multiples of that.

        With `rgbx`, colour comes with a fourth, meaningless channel.
        """
        last, _, _, channels = self._headers[i]
        top, left, height, width = self._frames[i]
        y0, x0, y1, x1, image_width, first_at_edge, across, tiles_top = self._windows[i]
        colours = "GRAY" if channels == 1 else "RGBX" if rgbx else "RGB"
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        decoded = simplejpeg.decode_jpeg(self.jpeg(i), colours, **smallest)
        y, x, rows, columns = (
            (y0 - top) // shrink,
            (x0 - left) // shrink,
            -((y0 - y1) // shrink),
            -((x0 - x1) // shrink),
        )
        pixels = decoded[y : y + rows, x : x + columns]
        if pixels.shape[:2] != (rows, columns):
            raise ValueError("JPEG tiles that are smaller than their image")
        if x1 == image_width and shrink == 1 and (edge := _last_column(self._tiles[first_at_edge : last + 1 : across])):
            pixels[:, -1, :3] = np.frombuffer(edge, np.uint8).reshape(-1, channels)[y0 - tiles_top : y1 - tiles_top]
        return pixels


def one_window(tiles: Sequence[bytes], tile: int, window: Sequence[int], size: Sequence[int]) -> Splicer:
    return Splicer(tiles, np.array([tile]), np.array([window]), np.array([size]))


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end: each item's group, its place in that, and the groups' bounds."""
    bounds = np.append(0, counts.cumsum())
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - bounds[group], bounds


def _last_column(tiles: Sequence[bytes]) -> bytes:
    """The image's last pixel column, from tiles down its right edge. Empty if they need none."""
    pieces = []
    for data in tiles:
        _, _, _, _, rows, columns, *_ = DIRECTORY.unpack_from(data, DIRECTORY_START)
        pieces.append(data[_TABLE_START + 2 * rows * columns : 4 + (data[4] << 8 | data[5])])
    return b"".join(pieces)
