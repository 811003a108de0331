"""The results as Markdown."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .job import CORES
from .results import Row, Table

_PACKAGES = ("tilestream", "torch", "torchvision", "litdata", "webdataset", "zarr", "tensorstore", "pyvips")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    processor = found[1] if found else platform.machine()
    return f"{CORES} cores of {processor}, {memory:.0f} GiB, {platform.system()}; {', '.join(versions)}."


def markdown(table: Table) -> str:
    workload = table.workload
    ours = next((row.median("rate") for row in table.rows if row.name == "tilestream"), None)
    rows = [_cells(row, ours, workload.remote) for row in table.ranked()]
    alignment = ["---" if name in ("loader", "settings") else "--:" for name in rows[0]]
    lines = [f"| {' | '.join(cells)} |" for cells in (rows[0], alignment, *(row.values() for row in rows))]
    sizes = f"{table.images:,} images, {table.source_bytes / 1e6:,.0f} MB, batches of {workload.batch_size}"
    return "\n".join([f"**{workload.title}** ({sizes})", "", *lines])


def _cells(row: Row, ours: float | None, remote: bool) -> dict[str, str]:
    rate, rates, errors = row.median("rate"), row.values("rate"), row.values("max_error")
    error = f"{row.median('mean_error'):.2f}, {max(errors)}" if any(errors) else "exact" if errors else ""
    traffic = {"GETs a crop": _shown(row.gets_per_crop, ".2f"), "KB a crop": _shown(row.bytes_per_crop, ",.0f", 1e-3)}
    return {
        "loader": f"**{row.label}**" if row.name == "tilestream" else row.label,
        "crops a second": row.absent or _shown(rate, ",.0f"),
        "range": f"{min(rates):,.0f} to {max(rates):,.0f}" if len(rates) > 1 else "one run" if rates else "",
        "tilestream / this": _shown(ours / rate if ours and rate else None, ",.2f"),
        "CPU ms a crop": _shown(row.median("cpu_seconds"), ",.3g", 1e3),
        "first batch, ms": _shown(row.median("first_batch_seconds"), ",.0f", 1e3),
        "memory, MB": _shown(row.median("memory_bytes"), ",.0f", 1e-6),
        "store / sources": _shown(row.size_ratio, ".2f"),
        "pixel error: mean, max": error,
        "ingest, s": _shown(row.ingest_seconds, ".1f"),
        **(traffic if remote else {}),
        "settings": ", ".join(f"{key}={value}" for key, value in row.settings.items()),
    }


def _shown(value: float | None, spec: str, scale: float = 1) -> str:
    return "" if value is None else format(value * scale, spec)


def write_sections(page: Path, sections: dict[str, str]) -> None:
    """Replace what lies between each section's marker comments. One that the page lacks is added at its end."""
    text = page.read_text() if page.exists() else "# Performance\n"
    for name, content in sections.items():
        start, end = f"<!-- compare:{name} -->", f"<!-- /compare:{name} -->"
        if start not in text:
            text += f"\n{start}{end}\n"
        before, rest = text.split(start, 1)
        text = f"{before}{start}\n{content}\n\n{rest[rest.index(end) :]}"
    page.write_text(text)
