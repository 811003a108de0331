"""The kernel's entry: each window, tile by tile. Tiles are not trusted; the other arguments are the caller's own."""

from typing import NamedTuple

from tilestream._codecs.blosc.kernel import chunk
from tilestream._codecs.blosc.kernel.call import BLOSC_WINDOW
from tilestream._codecs.blosc.kernel.output import Strided, copy
from tilestream._kernels.machine import Buffer, compiled, load64, span, store64

_BOX, _FIRST_TILE, _OUT, _STRIDES, _DECODED = (offset // 8 for _, offset, *_ in (BLOSC_WINDOW.fields or {}).values())
_RECORD_BYTES = BLOSC_WINDOW.itemsize


class _Tiles(NamedTuple):
    spans: Buffer
    """Where each starts and ends."""
    side: int
    channels: int
    item: int
    planar: int


@compiled
def _output(window: Buffer, height: int, width: int, tiles: _Tiles) -> Strided:
    row, column, channel = load64(window, _STRIDES), load64(window, _STRIDES + 1), load64(window, _STRIDES + 2)
    down, across, deep = (height - 1) * row, (width - 1) * column, (tiles.channels - 1) * channel
    before, size = min(down, 0) + min(across, 0) + min(deep, 0), abs(down) + abs(across) + abs(deep) + tiles.item
    return Strided((load64(window, _OUT) + before, size), -before, row, column, channel)


@compiled
def _decode_window(window: Buffer, tiles: _Tiles, scratch: int) -> bool:
    y0, x0, y1, x1 = load64(window, _BOX), load64(window, _BOX + 1), load64(window, _BOX + 2), load64(window, _BOX + 3)
    out, number = _output(window, y1 - y0, x1 - x0, tiles), load64(window, _FIRST_TILE)
    side, channels, item = tiles.side, tiles.channels, tiles.item
    column, channel = (item, side * side * item) if tiles.planar else (channels * item, item)
    row, size = side * column, side * side * channels * item
    for down in range(y0 // side, -(-y1 // side)):
        for across in range(x0 // side, -(-x1 // side)):
            y, x = down * side, across * side
            top, left = max(y0, y), max(x0, x)
            height, width = min(y1, y + side) - top, min(x1, x + side) - left
            start = (top - y) * row + (left - x) * column
            stop = start + (height - 1) * row + (width - 1) * column + (channels - 1) * channel + item
            pixels = chunk.decode(span(tiles.spans, number), size, item, start, stop, scratch)
            if not pixels:
                return False
            corner = out.corner + (top - y0) * out.row + (left - x0) * out.column
            target = Strided(out.buffer, corner, out.row, out.column, out.channel)
            copy(Strided((pixels, stop), start, row, column, channel), target, height, width, channels, item)
            number += 1
    return True


def decode_blosc(
    windows: int,
    count: int,
    spans: int,
    tile_count: int,
    side: int,
    channels: int,
    item: int,
    planar: int,
    scratch: int,
) -> int:
    tiles = _Tiles((spans, 16 * tile_count), side, channels, item, planar)
    for number in range(count):
        window = windows + number * _RECORD_BYTES, _RECORD_BYTES
        store64(window, _DECODED, _decode_window(window, tiles, scratch))
    return 0


ENTRIES = [decode_blosc]
