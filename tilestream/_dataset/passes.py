"""What loaders' passes have done to a grid's windows, which `stitch` must undo but cannot see in the outputs."""

from dataclasses import dataclass, field

from tilestream._sampling.crops import Chain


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
class Pass:
    """One iteration of a loader over a view."""

    in_order: bool
    crop: Chain | None
    """None if it cannot be undone, as a user's function, or with a transform that moves windows at random."""
    transformed: bool
    """Whether a user's code may have padded the windows."""
    moves: Moves
    stitched: set[int] = field(default_factory=set)
    """Checksums of some of its outputs, once they were stitched."""

    @property
    def kind(self) -> tuple[bool, Chain | None, bool]:
        return self.in_order, self.crop, self.transformed


@dataclass
class Passes:
    started: Pass | None = None
    """The latest."""
    finished: list[Pass] = field(default_factory=list)
    """One of each kind, the latest last."""

    def finish(self, done: Pass) -> None:
        self.finished = [*(own for own in self.finished if own.kind != done.kind), done]
