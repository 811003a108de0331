"""A clock that stands still while the parent has this process stopped."""

import mmap
import struct
import time
from functools import cache
from pathlib import Path

FILE = "paused"
"""In the process's home folder: the seconds for which it has been stopped so far."""
SECONDS = struct.Struct("d")

_PATH = Path.home() / FILE  # now, since a peer may move its home


@cache
def _paused() -> mmap.mmap:
    with open(_PATH, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def now() -> float:
    while True:
        paused, reading = _paused()[:], time.perf_counter()
        if paused == _paused()[:]:
            return reading - SECONDS.unpack(paused)[0]
