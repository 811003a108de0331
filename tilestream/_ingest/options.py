"""The arguments of `ingest` that decide what is stored, checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilestream._common import whole_number
from tilestream._format.manifest import MAX_CHANNELS
from tilestream._format.part import MAX_TILE, MIN_TILE


@dataclass(frozen=True)
class Options:
    codec: str
    """"exact", "zstd" or "jpeg"."""
    quality: int
    tile: int | None
    overviews: bool
    channels: int | None
    classes: tuple[str, ...] | None
    colours: dict[tuple[int, ...], int] | None
    """The id of each colour in colour masks."""

    @property
    def keeps_tiles(self) -> bool:
        """Whether it asks for nothing that the tiles of a store might lack."""
        return (self.codec, self.tile, self.overviews, self.channels) == ("exact", None, True, None)

    @classmethod
    def check(cls, codec: Any, tile: Any, overviews: Any, channels: Any, classes: Any) -> "Options":
        match = re.fullmatch(r"exact|zstd|jpeg(?::(100|[1-9]\d?))?", str(codec))
        if not match:
            raise ValueError(f"codec must be 'exact', 'zstd', 'jpeg' or 'jpeg:<quality from 1 to 100>', not {codec!r}")
        if tile is not None:
            tile = whole_number("tile", tile)
            if tile % MIN_TILE or not MIN_TILE <= tile <= MAX_TILE:
                raise ValueError(f"tile must be a multiple of {MIN_TILE} up to {MAX_TILE}, not {tile}")
        if channels is not None and (channels := whole_number("channels", channels, 1)) > MAX_CHANNELS:
            raise ValueError(f"channels must be at most {MAX_CHANNELS}, not {channels}")
        return cls(codec.partition(":")[0], int(match[1] or 90), tile, bool(overviews), channels, *_classes(classes))


def _classes(classes: Any) -> tuple[tuple[str, ...] | None, dict[tuple[int, ...], int] | None]:
    """Names in the order of their ids, and the ids of mask colours."""
    if classes is None:
        return None, None
    if isinstance(classes, str | set | frozenset) or not hasattr(classes, "__iter__"):
        raise TypeError(f"classes must be a list of names, or a dict from names or colours to ids, not {classes!r}")
    colours = {}
    if isinstance(classes, Mapping):
        ids = {key: whole_number(f"the id of class {key!r}", value, 0) for key, value in classes.items()}
        colours = {tuple(map(int, key)): ids.pop(key) for key in list(ids) if isinstance(key, tuple)}
        for colour in colours:
            if len(colour) not in (3, 4) or not all(0 <= value <= 255 for value in colour):
                raise ValueError(f"a colour in classes is (r, g, b) or (r, g, b, a) from 0 to 255, not {colour}")
        if sorted(ids.values()) != list(range(len(ids))):
            raise ValueError(f"the ids in classes must count up from 0 with no gap or repeat, not {list(ids.values())}")
        classes = sorted(ids, key=ids.__getitem__)
    names = tuple(map(str, classes))
    if len(set(names)) < len(names):
        raise ValueError(f"classes names {next(n for n in names if names.count(n) > 1)!r} twice")
    return names or None, colours or None
