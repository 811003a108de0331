"""Why whole images were read, in words that name the user's own step."""

import traceback
from typing import NamedTuple

from tilestream._common import warn

LARGE = 1 << 20
"""The pixels from which it is worth a warning that an image is read whole."""
CROP_FIRST = "Crop before it, or pass crop=."


class Cause(NamedTuple):
    operation: str
    fix: str = CROP_FIRST
    step: str | None = None
    """The pipeline's step, if it is no longer running when the pixels are read."""


class PendingWarnings:
    """A loader's warnings, one of each kind. They are noted wherever users' code runs, and given in the caller."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}
        self._given: set[str] = set()

    def whole_read(self, cause: Cause, height: int, width: int) -> None:
        if "whole read" not in self.messages:
            step = running_step() if cause.step is None else cause.step
            operation = f"{cause.operation} in {step}" if step and step != cause.operation else cause.operation
            self.messages["whole read"] = (
                f"whole images are read ({height}x{width}), which is slow, because of {operation}. {cause.fix}"
            )

    def warn(self) -> None:
        for kind in sorted(self.messages.keys() - self._given):
            self._given.add(kind)
            warn(self.messages[kind])


def running_step() -> str:
    """The class of the innermost callable object that the user's code is in, such as RandomRotation."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "tilestream._transforms.transform":
            break
        if frame.f_code.co_name in ("forward", "__call__") and "self" in frame.f_code.co_varnames[:1]:
            step = frame.f_locals["self"]
            if not hasattr(step, "transforms"):
                return type(step).__name__
    return ""
