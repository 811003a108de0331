"""A chunk of Blosc 1, as c-blosc's README_CHUNK_FORMAT.rst has it.

After a header comes the start of each block. A block's bytes are *shuffled*: the first of every item, then the second,
and so on. It is one stream, or is *split* into one for each of those.
"""

from typing import Any

from tilestream._codecs.blosc.kernel import lz4
from tilestream._codecs.blosc.kernel.call import SLACK
from tilestream._codecs.blosc.kernel.vectors import copy_bytes, tail
from tilestream._kernels.machine import I8, Buffer, Memory, Value, compiled, instructions, load8, load32, store8

_HEADER, _VERSION, _LZ4_VERSION = 16, 2, 1
_SHUFFLED, _COPIED, _UNSPLIT, _LZ4 = 0x01, 0x02, 0x10, 0x20
_FEWEST_SPLIT_ITEMS = 128
_RUN = 32


def _unshuffler(item: int) -> Any:
    def unshuffle(shuffled: Memory, at: Value, pitch: Value, out: Memory) -> None:
        planes = [shuffled.load(I8, at + pitch * byte, _RUN) for byte in range(item)]
        while len(planes) > 1:
            planes = [first.joined(second) for first, second in zip(planes[::2], planes[1::2], strict=True)]
        out.store(at * item, planes[0].picked([byte * _RUN + x for x in range(_RUN) for byte in range(item)]))

    return instructions(unshuffle)


_unshuffle2, _unshuffle4, _unshuffle8 = map(_unshuffler, (2, 4, 8))


@compiled
def _unshuffle(shuffled: Buffer, count: int, item: int, out: Buffer) -> None:
    for at in range(0, count - _RUN + 1, _RUN):
        if item == 2:
            _unshuffle2(shuffled, at, count, out)
        elif item == 4:
            _unshuffle4(shuffled, at, count, out)
        else:
            _unshuffle8(shuffled, at, count, out)
    for at in range(count - count % _RUN, count):
        for byte in range(item):
            store8(out, at * item + byte, load8(shuffled, byte * count + at))


@compiled
def _decode_streams(chunk: Buffer, at: int, streams: int, size: int, wanted: int, out: Buffer) -> bool:
    """The first `wanted` of each stream's `size` bytes. A stream that is as long as that is not compressed."""
    for number in range(streams):
        if at + 4 > chunk[1]:
            return False
        length = load32(tail(chunk, at), 0)
        if at + 4 + length > chunk[1]:
            return False
        stream, own = (chunk[0] + at + 4, length), (out[0] + number * size, size + SLACK)
        if length == size:
            copy_bytes(stream, 0, own, 0, wanted)
        elif not lz4.decode(stream, own, size, wanted):
            return False
        at += 4 + length
    return True


@compiled
def decode(chunk: Buffer, size: int, item: int, start: int, stop: int, scratch: int) -> int:
    """The address of a chunk's `size` bytes, of which at least those from `start` to `stop` are decoded; or 0."""
    if chunk[1] < _HEADER or load8(chunk, 0) != _VERSION or load8(chunk, 1) != _LZ4_VERSION or load8(chunk, 3) != item:
        return 0
    flags, block_size = load8(chunk, 2), load32(chunk, 2)
    if flags & ~(_COPIED | _UNSPLIT) != _LZ4 | _SHUFFLED or load32(chunk, 1) != size or load32(chunk, 3) != chunk[1]:
        return 0
    if not 0 < block_size <= size or block_size % item:
        return 0
    if flags & _COPIED:
        return chunk[0] + _HEADER if chunk[1] == _HEADER + size else 0
    if _HEADER + 4 * -(-size // block_size) > chunk[1]:
        return 0
    shuffled = scratch + size + SLACK, size + SLACK
    for block in range(start // block_size, -(-stop // block_size)):
        first = block * block_size
        length = min(block_size, size - first)
        split = length == block_size and length >= _FEWEST_SPLIT_ITEMS * item and not flags & _UNSPLIT
        streams, out = item if split else 1, (scratch + first, length + SLACK)
        wanted = min(stop - first, length) // item if streams == item else length
        at = load32(chunk, _HEADER // 4 + block)
        if not _decode_streams(chunk, at, streams, length // streams, wanted, out if item == 1 else shuffled):
            return 0
        if item > 1:
            _unshuffle(shuffled, length // item, item, out)
    return scratch
