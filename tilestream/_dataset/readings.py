"""How loaders have read a grid, which `stitch` has to undo but cannot see in a model's outputs."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tilestream._sampling.crops import Chain

_GRIDS_KEPT = 16


@dataclass
class Moves:
    """What a loader's transforms are known to do to windows. It grows as they run."""

    reframed: bool = False
    """Whether they crop or pad."""
    turns: set[tuple[float, ...]] = field(default_factory=set)
    """The ways in which their results were flipped and turned."""

    def update(self, other: "Moves") -> None:
        self.reframed |= other.reframed
        self.turns |= other.turns


@dataclass(frozen=True, eq=False)
class Reading:
    """One pass."""

    in_order: bool
    crop: Chain | None
    """None if it cannot be undone, as a user's function."""
    transformed: bool
    """Whether a user's code may have padded the windows."""
    moves: Moves
    stitched: set[int] = field(default_factory=set)
    """Checksums of some of its outputs, once they were stitched."""

    @property
    def kind(self) -> tuple[bool, Chain | None, bool]:
        return self.in_order, self.crop, self.transformed

    @classmethod
    def of(cls, in_order: bool, crop: Chain, transformed: bool, at_random: bool, moves: Moves) -> "Reading":
        """`at_random` says that a transform moves the windows in a way of its own each time."""
        return cls(in_order, None if crop.custom or at_random else crop, transformed, moves)


@dataclass
class Passes:
    started: Reading | None = None
    """The latest."""
    finished: list[Reading] = field(default_factory=list)
    """One of each kind, the latest last."""

    def finish(self, reading: Reading) -> None:
        self.finished = [*(own for own in self.finished if own.kind != reading.kind), reading]


class Readings:
    """The passes over the views of a catalog that were last used."""

    def __init__(self) -> None:
        self._passes: dict[Hashable, Passes] = {}

    def __getitem__(self, key: Hashable) -> Passes:
        self._passes[key] = passes = self._passes.pop(key, None) or Passes()
        for old in list(self._passes)[:-_GRIDS_KEPT]:
            self._passes.pop(old, None)
        return passes
