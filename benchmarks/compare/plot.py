"""The rates as one picture, a panel for each workload."""

from pathlib import Path

from matplotlib.figure import Figure

from .results import Table

_COLOURS = {"tilestream": "#1f6fb2", "floor": "#e2e2e2"}


def plot(tables: list[Table], path: Path) -> None:
    panels = [(table, rows) for table in tables if (rows := [row for row in table.ranked() if row.runs])]
    if not panels:
        return
    heights = [len(rows) + 1 for _, rows in panels]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.4 * len(panels) + 0.4), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (table, rows) in zip(all_axes, panels, strict=True):
        rates = [row.median("rate") or 0 for row in rows]
        colours = [_COLOURS.get(row.name, "#8fbbe0" if "tilestream" in row.label else "#9a9a9a") for row in rows]
        bars = axes.barh([row.label for row in rows], rates, color=colours)
        lossy = [table.workload.sampling == "crop" and any(row.values("max_error")) for row in rows]
        labels = [f"{rate:,.0f}{' (lossy)' * loses}" for rate, loses in zip(rates, lossy, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        axes.set_title(table.workload.title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, max(rates) * 1.2), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    all_axes[-1].set_xlabel("crops a second; each panel has its own scale")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
