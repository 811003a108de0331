"""A clock that stands still while the parent has this process stopped."""

import os
import struct
import time

FILE = "paused"
"""In the process's home folder: the seconds for which it has been stopped so far."""
SECONDS = struct.Struct("d")


def now() -> float:
    fd = os.open(os.path.expanduser(f"~/{FILE}"), os.O_RDONLY)
    try:
        while True:
            paused, reading = os.pread(fd, SECONDS.size, 0), time.perf_counter()
            if paused == os.pread(fd, SECONDS.size, 0):
                return reading - SECONDS.unpack(paused)[0]
    finally:
        os.close(fd)
