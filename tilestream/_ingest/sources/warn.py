"""Warn at the user's own line."""

import sys
import warnings
from types import FrameType


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "tilestream":
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
