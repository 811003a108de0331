"""All that a contender's process is told."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .sources import Sources
from .workloads import Workload

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Job:
    module: str
    workload: Workload
    sources: Sources
    settings: dict[str, Any]
    store: str
    """A folder, or an s3:// URL."""
    s3: dict[str, Any] | None = None
    """Storage options, as s3fs takes them."""
    crops: int = 1 << 20
    """The length of a pass, for contenders that draw crops at will. For the others it is an epoch."""
    seconds: float = 0
    seed: int = 0
    checkout: Path | None = None
    """Where to import tilestream from, if it is not this version."""
    environment: dict[str, str] = field(default_factory=dict)
    """Variables that its process gets, such as the PYTHONPATH of a peer that is installed apart."""
