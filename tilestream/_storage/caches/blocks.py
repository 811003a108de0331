"""The units that caches hold."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from tilestream._storage.base import Range

BLOCK = 256 << 10
"""Bytes in a block. Only the last block of an object is shorter."""

WHOLE = -1
"""The block number of an object that is held in one piece."""

TO_THE_END = 1 << 62

LONGEST_READ = 8 << 20

Block = tuple[str, int]
"""Key and block number."""


class Cache(Protocol):
    """Never raises: what it cannot keep or find is fetched from the store."""

    def room(self) -> int:
        """Bytes that it can still take; 0 once a block did not fit."""

    def get(self, key: str, block: int, start: int, stop: int) -> bytes | None:
        """A slice of a block, or None if the block is not held."""

    def put(self, key: str, block: int, data: bytes) -> None: ...

    def forget(self, key: str) -> None: ...


def numbers(start: int, length: int) -> range:
    """The blocks under a range."""
    return range(start // BLOCK, (start + length - 1) // BLOCK + 1) if length else range(0)


def blocks_under(ranges: Iterable[Range]) -> Iterator[Block]:
    return ((key, number) for key, start, length in ranges for number in numbers(start, length))


def reads_for(blocks: Iterable[Block]) -> list[Range]:
    """Ranges that cover distinct blocks, with neighbours joined."""
    reads: list[Range] = []
    for key, number in sorted(blocks):
        last_key, start, length = reads[-1] if reads else ("", 0, 0)
        if last_key == key and start + length == number * BLOCK and length < LONGEST_READ:
            reads[-1] = key, start, length + BLOCK
        else:
            reads.append((key, number * BLOCK, BLOCK))
    return reads
