"""What a run found out."""

import statistics
from dataclasses import dataclass, field

from .contenders import Settings
from .workloads import Workload


@dataclass
class Row:
    """One contender on one workload."""

    name: str
    label: str
    settings: Settings
    absent: str = ""
    """Why it has no figures."""
    size_ratio: float | None = None
    ingest_seconds: float | None = None
    gets_per_crop: float | None = None
    bytes_per_crop: float | None = None
    runs: list[dict[str, float]] = field(default_factory=list)

    def values(self, key: str) -> list[float]:
        return [run[key] for run in self.runs if key in run]

    def median(self, key: str) -> float | None:
        return statistics.median(values) if (values := self.values(key)) else None


@dataclass
class Table:
    workload: Workload
    images: int
    source_bytes: int
    rows: list[Row]

    def ranked(self) -> list[Row]:
        return sorted(self.rows, key=lambda row: -(row.median("rate") or 0))
