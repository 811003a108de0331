"""Copying pixels between arrays of any strides, by vectors where each is planar or has its channels packed."""

from typing import Any, NamedTuple

from llvmlite import ir

from tilestream._codecs.blosc.kernel.vectors import copy2, copy4, copy8, copy_bytes
from tilestream._kernels.machine import I8, Buffer, Memory, Value, compiled, instructions, load8, store8

_RUN = 16


class Strided(NamedTuple):
    buffer: Buffer
    corner: int
    """Where the first pixel is."""
    row: int
    column: int
    channel: int
    """The bytes to the next row, column and channel."""


def _unpacker(channels: int) -> Any:
    def unpack(source: Memory, at: Value, out: Memory, to: Value, pitch: Value) -> None:
        packed = source.load(I8, at, _RUN * channels)
        for channel in range(channels):
            out.store(to + pitch * channel, packed.picked(range(channel, _RUN * channels, channels)))

    return instructions(unpack)


def _packer(channels: int, item: int) -> Any:
    def pack(source: Memory, at: Value, pitch: Value, out: Memory, to: Value) -> None:
        planes = [source.load(I8, at + pitch * min(c, channels - 1), _RUN * item) for c in range(4)]
        a, b, c, d = (plane.viewed(ir.IntType(8 * item)) for plane in planes)
        lanes = [channel * _RUN + x for x in range(_RUN) for channel in range(channels)]
        out.store(to, a.joined(b).picked(lanes, c.joined(d)).viewed(I8))

    return instructions(pack)


_unpack3, _unpack4 = _unpacker(3), _unpacker(4)
_pack3, _pack4 = _packer(3, 2), _packer(4, 2)


@compiled
def _copy_rows(source: Strided, out: Strided, planes: int, height: int, row_bytes: int) -> None:
    for plane in range(planes):
        at, to = source.corner + plane * source.channel, out.corner + plane * out.channel
        for y in range(height):
            copy_bytes(source.buffer, at + y * source.row, out.buffer, to + y * out.row, row_bytes)


@compiled
def _regroup(source: Strided, out: Strided, height: int, width: int, channels: int, item: int) -> None:
    """8-bit pixels to planes, or 16-bit planes to pixels. A row's last vector overlaps the one before."""
    for y in range(height):
        for start in range(0, width, _RUN):
            x = min(start, width - _RUN)
            at, to = source.corner + y * source.row + x * source.column, out.corner + y * out.row + x * out.column
            if item == 1 and channels == 3:
                _unpack3(source.buffer, at, out.buffer, to, out.channel)
            elif item == 1:
                _unpack4(source.buffer, at, out.buffer, to, out.channel)
            elif channels == 3:
                _pack3(source.buffer, at, source.channel, out.buffer, to)
            else:
                _pack4(source.buffer, at, source.channel, out.buffer, to)


@compiled
def _copy_items(source: Strided, out: Strided, height: int, width: int, channels: int, item: int) -> None:
    for y in range(height):
        for channel in range(channels):
            at = source.corner + y * source.row + channel * source.channel
            to = out.corner + y * out.row + channel * out.channel
            for _ in range(width):
                if item == 1:
                    store8(out.buffer, to, load8(source.buffer, at))
                elif item == 2:
                    copy2(source.buffer, at, out.buffer, to)
                elif item == 4:
                    copy4(source.buffer, at, out.buffer, to)
                else:
                    copy8(source.buffer, at, out.buffer, to)
                at, to = at + source.column, to + out.column


@compiled
def _is_packed(array: Strided, channels: int, item: int) -> bool:
    return array.channel == item and array.column == channels * item


@compiled
def copy(source: Strided, out: Strided, height: int, width: int, channels: int, item: int) -> None:
    from_packed, to_packed = _is_packed(source, channels, item), _is_packed(out, channels, item)
    from_planes, to_planes = source.column == item, out.column == item
    regrouped = (item == 1 and from_packed and to_planes) or (item == 2 and from_planes and to_packed)
    if (from_planes and to_planes) or (from_packed and to_packed):
        _copy_rows(source, out, channels if from_planes else 1, height, width * source.column)
    elif regrouped and 3 <= channels <= 4 and width >= _RUN:
        _regroup(source, out, height, width, channels, item)
    else:
        _copy_items(source, out, height, width, channels, item)
