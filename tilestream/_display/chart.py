"""A loader's statistics as a small chart."""

from collections.abc import Mapping

from tilestream._common import counted, format_bytes
from tilestream._display import markup

_STAGES = ("fetch", "decode", "transform")


def stats_html(figures: Mapping[str, float], verdict: str) -> str:
    if not figures["batches"]:
        return markup.page(markup.div("No batches yet: the figures appear once the loader has run."))
    heading = (
        f"<b>{figures['samples_per_second']:,.0f} samples a second</b>: {counted(int(figures['samples']), 'sample')} "
        f"in {counted(int(figures['batches']), 'batch', 'batches')}, "
        f"the first after {figures['first_batch_seconds']:.3f} s"
    )
    waiting = figures["wait_share"]
    loop = [(name, share, f"{share:.0%}") for name, share in (("working", 1 - waiting), ("waiting", waiting))]
    seconds = {stage: figures[f"{stage}_seconds"] for stage in _STAGES}
    work = [(stage, spent / (sum(seconds.values()) or 1), f"{spent:.2f} s") for stage, spent in seconds.items()]
    charts = [
        markup.div(markup.div("Your loop", markup.FAINT) + markup.bars(loop)),
        markup.div(markup.div("The loader, summed over workers", markup.FAINT) + markup.bars(work, markup.ORANGE)),
    ]
    return markup.page(
        markup.div(heading),
        markup.side_by_side(charts, 40),
        markup.div(_traffic(figures), markup.FAINT),
        markup.div(markup.escape(verdict), f"border-left:3px solid {markup.BLUE};padding-left:8px"),
    )


def _traffic(figures: Mapping[str, float]) -> str:
    notes = [f"{format_bytes(figures['bytes'])} in {counted(int(figures['requests']), 'request')}"]
    if figures["retries"]:
        notes.append(counted(int(figures["retries"]), "retry", "retries"))
    if asked := figures["cache_hits"] + figures["cache_misses"]:
        notes.append(f"{figures['cache_hits'] / asked:.0%} of reads from a cache")
    return "; ".join([*notes, f"buffer {figures['buffer_fill']:.0%} full"])
