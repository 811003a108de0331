"""Who waited for whom in a pass, and what to change."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tilestream._common import format_bytes
from tilestream._host import cores
from tilestream._storage.scope import Scope

_TOLERABLE_WAIT = 0.1
_SLOW_READ = 0.005  # seconds
_STAGES = ("fetch", "decode", "transform")
_COUNTS = ("bytes", "requests", "retries", "cache_hits", "cache_misses")


class Stats(Mapping[str, float]):
    """The figures of the current pass, or else of the last. A mapping from names to numbers, ready for a logger.

    Seconds of fetch, decode and transform are summed over workers. Fetch counts only the time that someone waited.
    """

    def __init__(self, scope: Scope, remote: bool, whole_images: bool) -> None:
        self._scope, self._remote, self._whole_images = scope, remote, whole_images
        self._first: Counter[str] = Counter()

    def _note_first_batch(self) -> None:
        self._first = self._counts()

    def _counts(self) -> Counter[str]:
        """A crop function is the user's code, as a transform is."""
        counts = Counter(self._scope.counts())
        counts["transform_seconds"] += counts["crop_seconds"]
        return counts

    def as_dict(self) -> dict[str, float]:
        counts = self._counts()
        later = counts - self._first
        return {
            "batches": counts["batches"],
            "samples": counts["samples"],
            "first_batch_seconds": float(self._first["pass_seconds"]),
            "samples_per_second": _ratio(counts["samples"], counts["pass_seconds"]),
            "wait_share": _ratio(later["wait_seconds"], later["pass_seconds"]),
            **{f"{stage}_seconds": float(counts[f"{stage}_seconds"]) for stage in _STAGES},
            **{name: int(counts[name]) for name in _COUNTS},
            "buffer_fill": _ratio(counts["buffer_fill"], counts["batches"]),
        }

    def __getitem__(self, name: str) -> float:
        return self.as_dict()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.as_dict())

    def __len__(self) -> int:
        return len(self.as_dict())

    @property
    def bottleneck(self) -> str | None:
        """ "model", "fetch", "decode" or "transform". None before the second batch."""
        if self["batches"] < 2:
            return None
        if self["wait_share"] < _TOLERABLE_WAIT:
            return "model"
        counts = self._counts()
        # What the first batch spent on starting up says little about the rest, unless nothing else was spent.
        spent = {s: counts[f"{s}_seconds"] - 0.99 * self._first[f"{s}_seconds"] for s in _STAGES}
        return max(spent, key=spent.__getitem__)

    @property
    def verdict(self) -> str:
        stage, counts = self.bottleneck, self._counts()
        if stage is None:
            return "Too few batches to tell where the time goes."
        if stage == "model":
            return "The loader keeps up and your model is the bottleneck; nothing to change here."
        if _ratio(counts["lazy_share"], counts["lazy_reads"]) > 0.5 or self._whole_images:
            reader = "transform" if counts["transform_seconds"] else "loader"
            if stage != "transform" or counts["decode_seconds"] > counts["transform_seconds"] / 4:
                return f"Your {reader} reads whole images; pass crop=, so that only the pixels you use are read."
        if stage == "fetch" and midway_wait(counts):
            return (
                "Your transform needs pixels midway, and a process can only wait for those reads; raise num_workers "
                f"from {counts['workers']} for more processes, or pass crop=, which is read ahead."
            )
        if stage == "fetch":
            source = "network" if self._remote else "disk"
            return f"The {source} is the bottleneck; raise shuffle_buffer_mb, or open the dataset with disk_cache=."
        more = "raise num_workers" if counts["workers"] < cores() else "use more cores"
        if stage == "transform" and counts["crop_seconds"] > counts["transform_seconds"] / 2:
            return "Your crop function is the bottleneck; it runs in one thread, so compute boxes once for ds.windows."
        if stage == "transform":
            return f"Your transform is the bottleneck; {more}, or move work to batch_transform."
        return f"Decoding is the bottleneck; {more}, or open the dataset with a memory_cache_mb that holds it decoded."

    def __repr__(self) -> str:
        figures = self.as_dict()
        lines = [
            "{samples:,} samples at {samples_per_second:,.0f} a second, the first after {first_batch_seconds:.3f} s",
            "the loop waited {wait_share:.0%} of the time; the buffer was {buffer_fill:.0%} full",
            "fetch {fetch_seconds:.2f} s, decode {decode_seconds:.2f} s, transform {transform_seconds:.2f} s",
            format_bytes(figures["bytes"]) + " in {requests:,} requests, {retries:,} retries",
        ]
        if figures["cache_hits"] or figures["cache_misses"]:
            lines.append("{cache_hits:,} cache hits, {cache_misses:,} misses")
        return "\n".join([*(line.format_map(figures) for line in lines), self.verdict])

    def _repr_html_(self) -> str:
        from tilestream._display.chart import stats_html

        return stats_html(self.as_dict(), self.verdict)


def midway_wait(counts: Mapping[str, float]) -> float:
    """How many times as long as it works users' code waits for reads in its middle. 0 if that is not worth hiding."""
    waited = counts.get("midway_seconds", 0)
    ratio = _ratio(waited, counts.get("transform_seconds", 0) + counts.get("decode_seconds", 0))
    return ratio if ratio > 1 and _ratio(waited, counts["midway_reads"]) > _SLOW_READ else 0


def _ratio(share: float, whole: float) -> float:
    return share / whole if whole else 0.0
