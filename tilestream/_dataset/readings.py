"""How loaders have read a grid, which `stitch` has to undo but cannot see in a model's outputs."""

from collections.abc import Hashable
from dataclasses import dataclass

from tilestream._sampling.crops import Chain

_GRIDS_KEPT = 16


@dataclass(frozen=True, eq=False)
class Reading:
    """One pass."""

    in_order: bool
    crop: Chain | None
    """None if it is a user's function."""
    transformed: bool
    """Whether a user's code may have padded or resized the windows."""

    @classmethod
    def of(cls, in_order: bool, crop: Chain, transformed: bool) -> "Reading":
        return cls(in_order, None if crop.custom else crop, transformed)


@dataclass
class Passes:
    started: Reading | None = None
    finished: Reading | None = None
    """The latest of each."""


class Readings:
    """The passes over the views of a catalog that were last used."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, Passes] = {}

    def __getitem__(self, key: Hashable) -> Passes:
        self._passes[key] = passes = self._passes.pop(key, None) or Passes()
        for old in list(self._passes)[:-_GRIDS_KEPT]:
            self._passes.pop(old, None)
        return passes
