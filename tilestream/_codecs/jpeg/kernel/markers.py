"""A tile's markers (T.81, B.2), which nothing vouches for: whatever is unusual makes the kernel leave the window."""

from typing import NamedTuple

import numpy as np

from tilestream._codecs.jpeg.kernel import scratch
from tilestream._codecs.jpeg.kernel.entropy import ZIGZAG, build_codes
from tilestream._codecs.jpeg.tile import DIRECTORY, DIRECTORY_START, RGB_MARKER, SIGNATURE
from tilestream._kernels.machine import Buffer, compiled, load8, region, store16

_SOF0, _DHT, _SOS, _DQT, _DRI = 0xC0, 0xC4, 0xDA, 0xDB, 0xDD
_SIGNATURE = int.from_bytes(SIGNATURE)
_LENGTHS = DIRECTORY_START + DIRECTORY.size
_RGB_MARKER = np.frombuffer(RGB_MARKER, np.uint8).astype(np.int64)
_RGB_MARKER_SIZE = len(RGB_MARKER)


class Directory(NamedTuple):
    """What a tile's APP9 says. It has no rows if it does not fit in the tile."""

    rows: int
    columns: int
    segment_width: int
    markers: int
    data: int
    """Where the other markers start, and where the first segment does."""


class Frame(NamedTuple):
    """What an image's tiles share. It has no components if the kernel does not take it."""

    components: int
    h: int
    v: int
    """The luma blocks across and down an MCU. Chroma has one block each."""
    segment: int
    """MCUs in a segment."""
    slots: int
    """Each component's quantisation table, in a byte each."""
    rgb: int
    """1 if the components are R, G and B, which then stand where Y, Cb and Cr would."""


@compiled
def _number(tile: Buffer, at: int) -> int:
    return load8(tile, at) << 8 | load8(tile, at + 1)


@compiled
def read_directory(tile: Buffer) -> Directory:
    if tile[1] < _LENGTHS or _number(tile, DIRECTORY_START) << 16 | _number(tile, DIRECTORY_START + 2) != _SIGNATURE:
        return Directory(0, 0, 0, 0, 0)
    rows, columns = _number(tile, DIRECTORY_START + 8), _number(tile, DIRECTORY_START + 10)
    markers = DIRECTORY_START - 2 + _number(tile, DIRECTORY_START - 2)
    data = markers + _number(tile, _LENGTHS - 2)
    if _LENGTHS + 2 * rows * columns > markers or data > tile[1]:
        return Directory(0, 0, 0, 0, 0)
    return Directory(rows, columns, _number(tile, DIRECTORY_START + 6), markers, data)


@compiled
def segment_length(tile: Buffer, number: int) -> int:
    """With the marker that ends it."""
    return _number(tile, _LENGTHS + 2 * number)


@compiled
def _read_quantisation(memory: Buffer, tile: Buffer, at: int, end: int) -> int:
    """B.2.4.1. Returns a bit for each table that is defined. Tables of 16-bit steps are not."""
    defined = 0
    while at + 65 <= end and load8(tile, at) < 4:
        slot = load8(tile, at)
        for k in range(64):
            store16(region(memory, scratch.QUANTISATION), 64 * slot + ZIGZAG[np.uint64(k)], load8(tile, at + 1 + k))
        defined |= 1 << slot
        at += 65
    return defined if at == end else 0


@compiled
def _read_huffman(memory: Buffer, tile: Buffer, at: int, end: int) -> int:
    """B.2.4.2. Returns a bit for each table that is defined: DC and AC of the first component, then of the others."""
    defined = 0
    while at + 17 <= end and load8(tile, at) & 0xEE == 0:
        table, count = load8(tile, at) >> 4 | (load8(tile, at) & 1) << 1, 0
        for length in range(1, 17):
            count += load8(tile, at + length)
        if count > 256 or at + 17 + count > end or not build_codes(memory, table, region(tile, (at + 1, 16 + count))):
            return 0
        defined |= 1 << table
        at += 17 + count
    return defined if at == end else 0


@compiled
def _says_rgb(tile: Buffer, directory: Directory) -> int:
    if directory.markers + _RGB_MARKER_SIZE > directory.data:
        return 0
    differences = 0
    for i in range(_RGB_MARKER_SIZE):
        differences |= load8(tile, directory.markers + i) ^ _RGB_MARKER[np.uint64(i)]
    return 0 if differences else 1


@compiled
def read_frame(memory: Buffer, tile: Buffer) -> Frame:
    """Also builds the tables. The markers must be those that `cut` writes, in its order."""
    refused = Frame(0, 1, 1, 1, 0, 0)
    directory = read_directory(tile)
    rgb = _says_rgb(tile, directory)
    at, quantisation, huffman, components, h, v, slots = directory.markers + rgb * _RGB_MARKER_SIZE, 0, 0, 0, 0, 0, 0
    for expected in (_DQT, _DHT, _DRI, _SOF0, _SOS):
        if at + 6 > directory.data or _number(tile, at) != 0xFF00 | expected:
            return refused
        start, at = at + 4, at + 2 + _number(tile, at + 2)
        if at > directory.data:
            return refused
        if expected == _DQT:
            quantisation = _read_quantisation(memory, tile, start, at)
        elif expected == _DHT:
            huffman = _read_huffman(memory, tile, start, at)
        elif expected == _SOF0:
            components = 1 if at - start == 9 else 3 if at - start == 15 else 0
            for c in range(components):
                factors, slot = load8(tile, start + 7 + 3 * c), load8(tile, start + 8 + 3 * c)
                usual = factors == 0x11 or (c == 0 and components == 3 and factors in (0x21, 0x22))
                if not usual or slot > 3 or not quantisation >> slot & 1:
                    return refused
                if c == 0:
                    h, v = factors >> 4, factors & 15
                slots |= slot << 8 * c
    width = directory.segment_width
    if not components or huffman != (3 if components == 1 else 15) or not 0 < width <= scratch.WIDEST_SEGMENT:
        return refused
    return refused if width % (8 * h) else Frame(components, h, v, width // (8 * h), slots, rgb)
