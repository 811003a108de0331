"""How much of the machine this process may use."""

import math
import os
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def open_files() -> int:
    """How many it may have at once. macOS allows 256."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if allowed == resource.RLIM_INFINITY else allowed


@cache
def _quotas() -> list[int]:
    """A container sees all the host's cores, but its control groups, of version 1 or 2, may allow it fewer."""
    folders, found = {_CGROUPS, _CGROUPS / "cpu"}, []
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders |= {_CGROUPS / ("cpu" if controllers else "") / group for group in (own, *own.parents)}
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" stands for no quota, and so does -1
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                found += [math.ceil(quota / period)] if quota > 0 else []
    return found
