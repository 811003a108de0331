"""The kernel's entry: for each window, band by band, from segments to coefficients to samples to pixels.

The `TILED_WINDOW` and `VIEW` records are the caller's own and are trusted. The tiles are not.
"""

from typing import NamedTuple

from tilestream._codecs.jpeg.kernel import entropy, scratch
from tilestream._codecs.jpeg.kernel.colour import RUN, interpolate, keep_rgb, to_grey, to_rgb
from tilestream._codecs.jpeg.kernel.idct import detail, inverse_dct, smooth_inverse_dct
from tilestream._codecs.jpeg.kernel.markers import Frame, read_directory, read_frame, segment_length
from tilestream._codecs.jpeg.kernel.scratch import BAND, SCRATCH_BYTES, STAGED_PLANE, STRIDE, STRIP
from tilestream._codecs.jpeg.tile import MARGIN
from tilestream._codecs.tiled_window import TILED_WINDOW
from tilestream._kernels.machine import (
    GROUP,
    I16,
    LANES,
    Buffer,
    Memory,
    Value,
    compiled,
    instructions,
    load16,
    load64,
    region,
    span,
    store8,
    store16,
    store64,
)
from tilestream._kernels.output import ALPHA, ByteImage, Planes, copy_planes, read_view
from tilestream._kernels.views import VIEW

_BOX, _IMAGE_SIZE, _TILE, _TILE_COUNT, _SHRINK, _ = (
    offset // 8 for _, offset, *_ in (TILED_WINDOW.fields or {}).values()
)
_RECORD_BYTES, _VIEW_BYTES = TILED_WINDOW.itemsize, VIEW.itemsize
_PLANE = 32 * STRIDE
_PAD = 32
"""Samples before a row's first, so that the one to the left of the image has a place."""


class Image(NamedTuple):
    height: int
    width: int
    tile: int
    tiles: Buffer
    """The start and end address of each tile that the call has."""
    origin: int
    across: int
    """The tile in row y and column x is number `origin + y * across + x`."""


class Strip(NamedTuple):
    """Some columns of a window."""

    top: int
    left: int
    bottom: int
    right: int
    first_mcu: int
    """The first that is decoded, at the start of a segment. Coefficients are placed from here."""
    shown_mcu: int
    """The first whose samples are needed. Samples are placed from here."""
    stop_mcu: int


@compiled
def _tile(image: Image, row: int, column: int) -> Buffer:
    return span(image.tiles, image.origin + row * image.across + column)


@compiled
def _blocks(frame: Frame) -> int:
    return frame.h * frame.v + frame.components - 1


@compiled
def _queue_band(
    memory: Buffer, image: Image, frame: Frame, strip: Strip, first_row: int, stop_row: int, fresh: bool
) -> int:
    """Queue the segments under a strip in some MCU rows. Returns their number, or -1.

    CURSORS keeps where each tile's next row starts, unless the band is `fresh`.
    """
    cursors, down, across = region(memory, scratch.CURSORS), image.tile // (8 * frame.v), image.tile // (8 * frame.h)
    first_tile, stop_tile = strip.first_mcu // across, (strip.stop_mcu - 1) // across + 1
    count = size = 0
    for mcu_row in range(first_row, stop_row):
        tile_row, row = divmod(mcu_row, down)
        corner = (mcu_row - first_row) * entropy.mcu_row_size(_blocks(frame))
        mcu = strip.first_mcu
        for tile_column in range(first_tile, stop_tile):
            tile = _tile(image, tile_row, tile_column)
            directory = read_directory(tile)
            if row >= directory.rows or directory.segment_width != 8 * frame.h * frame.segment:
                return -1
            at = load64(cursors, tile_column - first_tile)
            if row == 0 or (fresh and mcu_row == first_row):
                at = directory.data
                for number in range(row * directory.columns):
                    at += segment_length(tile, number)
            stop = min(strip.stop_mcu, (tile_column + 1) * across)
            for column in range(directory.columns):
                end = at + segment_length(tile, row * directory.columns + column)
                if tile_column * across + column * frame.segment == mcu < stop:
                    start, size = size, entropy.unstuff(memory, size, tile, at, end - 2)
                    if size < 0:
                        return -1
                    skipped = max(mcu + frame.segment - stop, 0)
                    entropy.enqueue(
                        memory, count, start, size, corner + 8 * (mcu - strip.first_mcu), skipped, _blocks(frame)
                    )
                    count, mcu = count + 1, mcu + frame.segment
                at = end
            if mcu < stop:
                return -1
            store64(cursors, tile_column - first_tile, at)
    return count


@instructions
def _clear(coefficients: Memory, at: Value) -> None:
    """A row of GROUP blocks, and the 7 rows below it."""
    for y in range(8):
        coefficients.store(at + y * STRIDE, (at * 0).spread(I16, LANES))


@compiled
def _sample_row(frame: Frame, component: int, y: int) -> int:
    """Where a row starts. Each component keeps two MCU rows, since chroma is interpolated from the row before."""
    return component * _PLANE + (y & (16 if component else 16 * frame.v) - 1) * STRIDE + _PAD


@compiled
def _transform_row(memory: Buffer, image: Image, frame: Frame, strip: Strip, mcu_row: int, corner: int) -> bool:
    """From an MCU row's coefficients, which start at `corner`, to its samples."""
    coefficients, samples = region(memory, scratch.COEFFICIENTS), region(memory, scratch.SAMPLES)
    steps, luma_blocks, overflow = region(memory, scratch.QUANTISATION), frame.h * frame.v, 0
    entropy.add_predictions(
        memory, corner, strip.stop_mcu - strip.first_mcu, frame.segment, luma_blocks, _blocks(frame)
    )
    for block in range(_blocks(frame)):
        component = max(block - luma_blocks + 1, 0)
        if component:
            to, pitch = _sample_row(frame, component, 8 * mcu_row), 8
        else:
            y, x = block >> frame.h - 1, block & frame.h - 1
            to, pitch = _sample_row(frame, 0, 8 * (mcu_row * frame.v + y)) + 8 * x, 8 * frame.h
        at, table = corner + 8 * (block * STRIDE + strip.shown_mcu - strip.first_mcu), frame.slots >> 8 * component & 3
        for _ in range(-(-(strip.stop_mcu - strip.shown_mcu) // GROUP)):
            if component and not detail(coefficients, at):
                overflow |= smooth_inverse_dct(coefficients, at, steps, table, samples, to, 8)
            else:
                overflow |= inverse_dct(coefficients, at, steps, table, samples, to, pitch)
            at, to = at + LANES, to + GROUP * pitch
        if component and frame.h == 2:  # beyond the image's sides, its outermost chroma is repeated
            last = (image.width - 1) // 2 - 8 * strip.shown_mcu
            for y in range(8):
                row = _sample_row(frame, component, 8 * mcu_row + y)
                if strip.left == 0:
                    store16(samples, row - 1, load16(samples, row))
                if strip.right == image.width:
                    store16(samples, row + last + 1, load16(samples, row + last))
    return overflow == 0


@compiled
def _convert_rows(
    memory: Buffer, image: Image, frame: Frame, strip: Strip, out: ByteImage, top: int, bottom: int
) -> None:
    """From samples to the output's pixels."""
    samples, width = region(memory, scratch.SAMPLES), strip.right - strip.left
    offset, corner = strip.left - 8 * frame.h * strip.shown_mcu, out.corner + (top - strip.top) * out.row
    direct = frame.components == out.channels == 3 and out.column == 1 and width >= RUN
    target, to, row, plane = out.buffer, corner, out.row, out.channel
    if not direct:
        target, to, row, plane = region(memory, scratch.STAGED), 0, STRIDE, STAGED_PLANE
    for y in range(top, bottom):
        luma, chroma = _sample_row(frame, 0, y) + offset, samples
        blue = _sample_row(frame, 1, y >> frame.v - 1) + (offset >> frame.h - 1)
        red = blue + _PLANE
        if frame.h == 2:
            far = y if frame.v == 1 else min(max((y >> 1) + 2 * (y & 1) - 1, 0), (image.height - 1) >> 1)
            far, chroma = _sample_row(frame, 1, far) + (offset >> 1), region(memory, scratch.CHROMA)
            for x in range(0, width // 2 + 1, LANES):
                interpolate(samples, blue + x, far + x, frame.v, chroma, 2 * x)
                interpolate(samples, red + x, far + _PLANE + x, frame.v, chroma, STRIDE + 2 * x)
            blue, red = offset & 1, STRIDE + (offset & 1)
        for start in range(0, width, RUN):
            x = min(start, width - RUN) if direct else start
            if frame.components == 1:
                to_grey(samples, luma + x, target, to + x)
            elif frame.rgb:
                keep_rgb(samples, luma + x, chroma, blue + x, red + x, target, to + x, plane)
            else:
                to_rgb(samples, luma + x, chroma, blue + x, red + x, target, to + x, plane)
        to += row
    if not direct:
        copy_planes(Planes(target, STRIDE, STAGED_PLANE), frame.components, out, corner, bottom - top, width)


@compiled
def _decode_strip(memory: Buffer, image: Image, frame: Frame, strip: Strip, out: ByteImage) -> bool:
    mcu_height, margin, blocks = 8 * frame.v, frame.v - 1, _blocks(frame)
    start_row, end_row = (
        max(strip.top - margin, 0) // mcu_height,
        -(-min(strip.bottom + margin, image.height) // mcu_height),
    )
    first_row, done = start_row, strip.top
    while first_row < end_row:
        stop_row = min(first_row + BAND // mcu_height, end_row)
        for row in range(stop_row - first_row):
            for block in range(blocks):
                for x in range(0, 8 * (strip.stop_mcu - strip.first_mcu + GROUP - 1), LANES):
                    _clear(
                        region(memory, scratch.COEFFICIENTS),
                        row * entropy.mcu_row_size(blocks) + 8 * block * STRIDE + x,
                    )
        count = _queue_band(memory, image, frame, strip, first_row, stop_row, first_row == start_row)
        if count < 0 or not entropy.decode_queue(memory, count, frame.segment * blocks):
            return False
        for row in range(first_row, stop_row):
            if not _transform_row(memory, image, frame, strip, row, (row - first_row) * entropy.mcu_row_size(blocks)):
                return False
            ready = strip.bottom if row == end_row - 1 else min((row + 1) * mcu_height - margin, strip.bottom)
            if ready > done:
                _convert_rows(memory, image, frame, strip, out, done, ready)
                done = ready
        first_row = stop_row
    return True


@compiled
def _decode_window(memory: Buffer, record: Buffer, whole: ByteImage, tiles: Buffer, first_tile: int) -> bool:
    top, left = load64(record, _BOX), load64(record, _BOX + 1)
    bottom, right = load64(record, _BOX + 2), load64(record, _BOX + 3)
    height, width, tile = load64(record, _IMAGE_SIZE), load64(record, _IMAGE_SIZE + 1), load64(record, _TILE)
    tile_row, tile_column = max(top - MARGIN, 0) // tile, max(left - MARGIN, 0) // tile
    across = (min(right + MARGIN, width) - 1) // tile - tile_column + 1
    image = Image(height, width, tile, tiles, first_tile - tile_row * across - tile_column, across)
    if load64(record, _SHRINK) != 1 or whole.height != bottom - top or whole.width != right - left:
        return False
    frame = read_frame(memory, _tile(image, tile_row, tile_column))
    if not 0 < frame.components <= whole.channels <= 4 or tile % scratch.SMALLEST_TILE:
        return False
    if tile < width and tile % (8 * frame.h * frame.segment):  # a segment would start in a tile that is not given
        return False
    entropy.build_places(memory, frame.h * frame.v, _blocks(frame), frame.segment)
    mcu_width, margin = 8 * frame.h, frame.h - 1
    for start in range(left, right, STRIP):
        stop = min(start + STRIP, right)
        shown, stop_mcu = max(start - margin, 0) // mcu_width, -(-min(stop + margin, width) // mcu_width)
        strip = Strip(top, start, bottom, stop, shown - shown % frame.segment, shown, stop_mcu)
        out = ByteImage(whole.buffer, whole.corner + (start - left) * whole.column, *whole[2:])
        if not _decode_strip(memory, image, frame, strip, out):
            return False
    return True


def decode_windows(
    records: int, stride: int, count: int, views: int, tiles: int, tile_count: int, working_memory: int
) -> int:
    """Returns how many it left. Their numbers follow the `SCRATCH_BYTES` of working memory."""
    memory = (working_memory + (-working_memory & 63), SCRATCH_BYTES - 64)
    entropy.prepare(memory)
    for i in range(STAGED_PLANE):  # an output that has alpha is opaque
        store8(region(memory, scratch.STAGED), ALPHA * STAGED_PLANE + i, 255)
    refused = first_tile = 0
    for number in range(count):
        record, out = (records + number * stride, _RECORD_BYTES), (views + number * _VIEW_BYTES, _VIEW_BYTES)
        if not _decode_window(memory, record, read_view(out, 0), (tiles, 16 * tile_count), first_tile):
            store64((working_memory + SCRATCH_BYTES, 8 * count), refused, number)
            refused += 1
        first_tile += load64(record, _TILE_COUNT)
    return refused


ENTRIES = [decode_windows]
