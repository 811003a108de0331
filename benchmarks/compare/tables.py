"""The results as Markdown."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .job import CORES
from .results import Row, Table

Cells = dict[str, str]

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
    workload, rows = table.workload, table.ranked()
    ours = next((row.median("rate") for row in rows if row.name == "tilestream"), None)
    sizes = f"{table.images:,} images, {table.source_bytes / 1e6:,.0f} MB, batches of {workload.batch_size}"
    details = [_details(row, workload.remote) for row in rows]
    return layout(f"**{workload.title}** ({sizes})", [_summary(row, ours) for row in rows], details)


def layout(title: str, summary: list[Cells], details: list[Cells]) -> str:
    """What a reader decides by, and the rest folded away."""
    folded = f"<details><summary>Spread, CPU, memory and settings</summary>\n\n{_table(details)}\n\n</details>"
    return f"{title}\n\n{_table(summary)}\n\n{folded}"


def _table(rows: list[Cells]) -> str:
    alignment = ["---" if name in ("loader", "pixels", "settings") else "--:" for name in rows[0]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (rows[0], alignment, *(row.values() for row in rows)))


def _label(row: Row) -> str:
    return f"**{row.label}**" if row.name == "tilestream" else row.label


def _summary(row: Row, ours: float | None) -> Cells:
    rate = row.median("rate")
    return {
        "loader": _label(row),
        "crops a second": row.absent or _shown(rate, "{:,.0f}"),
        "tilestream's speed": _shown(ours / rate if ours and rate else None, "{:,.2f} times"),
        "first batch": _shown(row.median("first_batch_seconds"), "{:,.0f} ms", 1e3),
        "store size": _shown(row.size_ratio, "{:.2f} times"),
    }


def _details(row: Row, remote: bool) -> Cells:
    rates, errors = row.values("rate"), row.values("max_error")
    costs = [_shown(row.median("cpu_seconds"), "{:,.3g} ms of CPU", 1e3)]
    if remote and row.gets_per_crop is not None:
        costs.append(f"{row.gets_per_crop:.2f} requests, {_shown(row.bytes_per_crop, '{:,.0f} KB', 1e-3)}")
    exact = "exact" if errors else ""
    return {
        "loader": _label(row),
        "slowest and fastest run": f"{min(rates):,.0f} to {max(rates):,.0f}"
        if len(rates) > 1
        else "one run" * len(rates),
        "one crop takes": "; ".join(filter(None, costs)),
        "memory": _shown(row.median("memory_bytes"), "{:,.0f} MB", 1e-6),
        "pixels": f"off by {row.median('mean_error'):.2f} on average, at most {max(errors)}" if any(errors) else exact,
        "settings": ", ".join(f"{key}={value}" for key, value in row.settings.items()),
    }


def _shown(value: float | None, template: str, scale: float = 1) -> str:
    return "" if value is None else template.format(value * scale)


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
