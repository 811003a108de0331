"""Where tiles lie. A container is one `TileIndex` class, listed here under the name that its parts give."""

from collections.abc import Callable, Sequence

from tilestream._format.part import Part
from tilestream._index.base import TileIndex
from tilestream._index.shards import ShardIndex
from tilestream._storage import Store

INDEXES: dict[str, Callable[[Sequence[Store], Sequence[tuple[int, Part]]], TileIndex]] = {"shards": ShardIndex}
"""Each is made from a field's stores, and the store's number and the part of each of its levels."""
