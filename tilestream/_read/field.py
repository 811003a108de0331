"""What reading needs to know of an image field."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tilestream._format.bounded_cache import BoundedCache
from tilestream._format.manifest import Role
from tilestream._format.part import Part
from tilestream._read.pixel_cache import PixelCache
from tilestream._schema import nodata
from tilestream._schema.nodata import NoData
from tilestream._schema.validity import Validity, has_alpha
from tilestream._storage import Store

_INDEX_CACHE_BYTES = 64 << 20
_NUMBERS = ("reduction", "tile", "shard_rows", "shard_tiles", "band", "margin")
_FACTS = np.dtype([("jpeg", bool), ("shrinks", bool), ("independent", bool), *((name, np.int64) for name in _NUMBERS)])


_tile_form = attrgetter("tile", "channels", "dtype")


def _facts(level: Part, masked: bool) -> tuple[int, ...]:
    jpeg = level.codec == "jpeg"
    shrinks = jpeg and level.nodata is None and not masked  # libjpeg would blend the gaps in
    return jpeg, shrinks, level.independent, *attrgetter(*_NUMBERS)(level)


class Shard(NamedTuple):
    store: int
    """Its place in `TiledField.stores`."""
    key: str


class TiledField:
    """Its `parts` come with their store's number, in the order in which layouts number them.

    A *level* is a part, one of its overviews, or the mask of either. Levels are numbered through all parts.
    """

    def __init__(
        self, role: Role, channels: int, dtype: np.dtype, stores: Sequence[Store], parts: Sequence[tuple[int, Part]]
    ) -> None:
        self.role, self.channels, self.dtype, self.stores = role, channels, dtype, stores
        self.mask = role is Role.MASK
        self.levels = [(store, level) for store, part in parts for level in part.levels]
        self.nodata = [nodata.value(level.nodata, level.dtype) for _, level in self.levels]
        masked = [part.valid is not None for _, part in parts for _ in part.levels]
        self.facts = np.array([_facts(own, mask) for (_, own), mask in zip(self.levels, masked, strict=True)], _FACTS)
        """Of each level, for looking up many at once."""
        shapes: dict[object, int] = {}
        self.tile_forms = np.array([shapes.setdefault(_tile_form(own), len(shapes)) for _, own in self.levels])
        """Levels with the same number have tiles of one shape and dtype."""
        self.level_counts = counts = np.array([len(part.levels) for _, part in parts])
        self.first_level = counts.cumsum() - counts
        self.reductions = np.full((len(parts), max(len(part.pyramid) for _, part in parts)), np.iinfo(np.int64).max)
        """Of each part's pyramid, rising."""
        self.mask_levels = np.full(len(self.levels), -1)
        """For each level whose pixels do not show which are valid, the one whose last channel does."""
        for number, (_, part) in enumerate(parts):
            own = self.first_level[number] + np.arange(len(part.pyramid))
            self.reductions[number, : len(own)] = self.facts["reduction"][own]
            if part.valid or (part.alpha and part.nodata is None and channels % 2):
                self.mask_levels[own] = own + (len(own) if part.valid else 0)
        self.alpha = has_alpha(dtype, channels, role is not Role.PICTURE)
        self.indexes = BoundedCache(_INDEX_CACHE_BYTES)
        self.cache: PixelCache | None = None

    def part(self, number: int) -> Part:
        return self.levels[self.first_level[number]][1]

    def nodata_of(self, parts: np.ndarray) -> list[NoData]:
        return [self.nodata[level] for level in self.first_level[parts].tolist()]

    def validity(self, level: int, mask: np.ndarray | None) -> Validity:
        """Of some of a level's pixels. `mask` is theirs if it has one."""
        return Validity(self.nodata[level], self.alpha) if mask is None else Validity(None, self.alpha, mask != 0)

    def resizes_by_alpha(self, level: int) -> bool:
        """Only scenes are. A resize of a photo gives what torchvision's does."""
        return self.alpha and self.levels[level][1].alpha

    def describe(self, shard: Shard) -> str:
        return self.stores[shard.store].describe(shard.key)
