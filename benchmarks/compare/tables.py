"""The results as Markdown."""

import os
import platform
import re
import sys
from importlib.metadata import distributions
from pathlib import Path

from .job import CORES
from .results import Row, Table

Cells = dict[str, str]

_PACKAGES = re.compile(
    r"tilestream|torch|torchvision|litdata|webdataset|zarr|tensorstore|pyvips|blosc2|ffcv|nvidia.dali.*"
)


def machine(paths: list[str]) -> str:
    """`paths` are where peers are installed apart."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    found_at = distributions(path=[*paths, *sys.path])
    installed = {f"{one.name} {one.version}" for one in found_at if _PACKAGES.fullmatch(one.name)}
    versions = [f"Python {platform.python_version()}", *sorted(installed)]
    processor = found[1] if found else platform.machine()
    return f"{CORES} cores of {processor}, {memory:.0f} GiB, {platform.system()}; {', '.join(versions)}."


def summary(table: Table) -> str:
    """What a reader decides by."""
    rows = [_summary(row, table) for row in table.ranked() if row.runs]
    return f"**{table.workload.title}**\n\n{_table(rows)}"


def details(table: Table) -> str:
    sizes = f"{table.images:,} images, {table.source_bytes / 1e6:,.0f} MB, batches of {table.workload.batch_size}"
    return f"{sizes}\n\n{_table([_details(row) for row in table.ranked()])}"


def _table(rows: list[Cells]) -> str:
    """Without the columns that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    alignment = ["---" if name in ("loader", "pixels", "settings") else "--:" for name in names]
    lines = (names, alignment, *([row[name] for name in names] for row in rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _label(row: Row) -> str:
    return f"**{row.label}**" if row.name == "tilestream" else row.label


def _summary(row: Row, table: Table) -> Cells:
    rows, rate = {one.name: one for one in table.rows if one.runs}, row.median("rate")
    ours, flat = rows.get("tilestream"), rows.get("tilestream-flat")
    return {
        "loader": _label(row),
        "crops a second": _shown(rate, "{:,.0f}"),
        "tilestream's speed": _shown(ours and ours.median("rate") / rate, "{:,.2f}"),
        "store size": _shown(row.size_ratio, "{:.2f}"),
        "tilestream's size without overviews": _shown(flat and flat.size_ratio / row.size_ratio, "{:.2f}"),
        "requests a crop": _shown(row.gets_per_crop, "{:.2f}"),
        "KB a crop": _shown(row.bytes_per_crop, "{:,.0f}", 1e-3),
        "mean error": _shown(row.median("mean_error"), "{:.2f}") if any(row.values("max_error")) else "",
    }


def _details(row: Row) -> Cells:
    rates, errors = row.values("rate"), row.values("max_error")
    exact = "exact" if errors else ""
    return {
        "loader": _label(row),
        "each run": row.absent or "; ".join(f"{rate:,.0f}" for rate in rates),
        "CPU a crop": _shown(row.median("cpu_seconds"), "{:,.3g} ms", 1e3),
        "first batch": _shown(row.median("first_batch_seconds"), "{:,.0f} ms", 1e3),
        "memory": _shown(row.median("memory_bytes"), "{:,.0f} MB", 1e-6),
        "pixels": f"off by {row.median('mean_error'):.2f} on average, at most {max(errors)}" if any(errors) else exact,
        "settings": ", ".join(f"{key}={value}" for key, value in row.settings.items()),
    }


def _shown(value: float | None, template: str, scale: float = 1) -> str:
    return "" if value is None else template.format(value * scale)


def write_sections(page: Path, sections: dict[str, str]) -> None:
    """Replace what lies between each section's marker comments, if the page has them."""
    text = page.read_text()
    for name, content in sections.items():
        start, end = f"<!-- compare:{name} -->", f"<!-- /compare:{name} -->"
        if start in text:
            before, rest = text.split(start, 1)
            text = f"{before}{start}\n{content}\n\n{rest[rest.index(end) :]}"
    page.write_text(text)
