"""What reading needs from a container of tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilestream._kernels.buffers import addresses

TILE = np.dtype([(name, np.int64) for name in ("file", "start", "end", "run_end")])
"""A tile's place in a list of files, its bytes there, and the end of the range in which its window reads it."""


class TileNumbers(NamedTuple):
    """An array of each, with an entry for each tile. A window's tiles follow each other, row by row."""

    window: np.ndarray
    level: np.ndarray
    row: np.ndarray
    """The image's, in its part."""
    y: np.ndarray
    x: np.ndarray


class ByteRanges(NamedTuple):
    files: list[tuple[int, str]]
    """A store's number and a key."""
    tiles: np.ndarray
    """`TILE` records."""


@dataclass(frozen=True)
class TileBytes:
    """Tiles, where they lie in what was read."""

    buffers: list[bytes]
    """One for each tile. Neighbours have the same."""
    starts: np.ndarray
    ends: np.ndarray

    def __getitem__(self, tiles: slice | np.ndarray) -> "TileBytes":
        buffers = self.buffers[tiles] if isinstance(tiles, slice) else [self.buffers[i] for i in tiles.tolist()]
        return TileBytes(buffers, self.starts[tiles], self.ends[tiles])

    def __iter__(self) -> Iterator[bytes]:
        spans = zip(self.buffers, self.starts.tolist(), self.ends.tolist(), strict=True)
        return (buffer[start:end] for buffer, start, end in spans)

    def addresses(self) -> np.ndarray:
        """For a kernel: a row for each tile, with where it starts and ends in memory."""
        spans, first = np.empty((len(self.buffers), 2), np.int64), addresses(self.buffers)
        spans[:, 0], spans[:, 1] = first + self.starts, first + self.ends
        return spans

    def __reduce__(self) -> tuple[Any, ...]:
        """Buffers that mostly hold other samples' tiles stay behind."""
        lengths = self.ends - self.starts
        if 2 * lengths.sum() > sum({id(buffer): len(buffer) for buffer in self.buffers}.values()):
            return TileBytes, (self.buffers, self.starts, self.ends)
        return TileBytes, (list(self), np.zeros_like(lengths), lengths)


class TileIndex(Protocol):
    """One serves all of a field's levels in its kind of container, so that a batch waits for one round of requests."""

    repair: str
    """What to do about a damaged file, for messages."""

    def locate(self, tiles: TileNumbers) -> ByteRanges: ...

    def unwrap(self, ranges: ByteRanges, tiles: TileBytes) -> TileBytes:
        """From what was read at these ranges to what a codec takes, checked as far as the container allows."""
