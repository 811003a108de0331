"""A Zarr shard: an index of (offset, length) for each tile, then the tiles."""

import numpy as np

from tilestream._format.chunks import seal
from tilestream._format.part import Part

ABSENT = -1
"""Zarr marks an absent chunk with 2**64 - 1, which is -1 when read as a signed number."""


def assemble(part: Part, tiles: dict[tuple[int, int, int], bytes]) -> bytes:
    """A shard of encoded tiles, keyed by row, tile row and tile column inside it."""
    index = np.full((part.shard_rows, part.shard_tiles, part.shard_tiles, 2), ABSENT, "<i8")
    band = part.band
    order = sorted(tiles, key=lambda at: (at[0], at[1] // band, at[2], at[1]))
    chunks = [seal(tiles[at]) for at in order]
    lengths = np.array([len(chunk) for chunk in chunks])
    index[tuple(np.array(order).T)] = np.stack([part.index_size + lengths.cumsum() - lengths, lengths], axis=1)
    return b"".join([seal(index.tobytes()), *chunks])


def absent(spans: np.ndarray) -> np.ndarray:
    """Which rows of an index name no tile, or none that could exist."""
    return (spans.min(axis=1) <= 0) | (spans.max(axis=1) > 1 << 40)
