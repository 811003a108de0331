"""Who waited for whom in a pass, and what to change."""

import time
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

    def __init__(self, scope: Scope, remote: bool, whole_images: bool, workers: int) -> None:
        self._scope = scope
        self._remote, self._whole_images, self._workers = remote, whole_images, workers
        self._started = self._first = self._last = time.perf_counter()
        self._before_first: dict[str, float] = {}
        self._waited = self._fill = 0.0
        self._batches = self._samples = 0

    def _record(self, asked: float, samples: int, fill: float, workers: int) -> None:
        self._last, self._workers = time.perf_counter(), workers
        if self._batches:
            self._waited += self._last - asked
        else:
            self._first, self._before_first = self._last, self._counts()
        self._batches += 1
        self._samples += samples
        self._fill += fill

    def _counts(self) -> dict[str, float]:
        """A crop function is the user's code, as a transform is."""
        counts = self._scope.counts()
        return {**counts, "transform_seconds": counts.get("transform_seconds", 0.0) + counts.get("crop_seconds", 0)}

    def as_dict(self) -> dict[str, float]:
        counts = self._counts()
        return {
            "batches": self._batches,
            "samples": self._samples,
            "first_batch_seconds": self._first - self._started,
            "samples_per_second": _ratio(self._samples, self._last - self._started),
            "wait_share": _ratio(self._waited, self._last - self._first),
            **{f"{stage}_seconds": counts.get(f"{stage}_seconds", 0.0) for stage in _STAGES},
            **{name: int(counts.get(name, 0)) for name in _COUNTS},
            "buffer_fill": _ratio(self._fill, self._batches),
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
        if self._batches < 2:
            return None
        if self["wait_share"] < _TOLERABLE_WAIT:
            return "model"
        counts = self._counts()
        # What the first batch spent on starting up says little about the rest, unless nothing else was spent.
        spent = {s: counts.get(f"{s}_seconds", 0) - 0.99 * self._before_first.get(f"{s}_seconds", 0) for s in _STAGES}
        return max(spent, key=spent.__getitem__)

    @property
    def verdict(self) -> str:
        stage, counts = self.bottleneck, self._counts()
        if stage is None:
            return "Too few batches to tell where the time goes."
        if stage == "model":
            return "The loader keeps up and your model is the bottleneck; nothing to change here."
        if _ratio(counts.get("lazy_share", 0), counts.get("lazy_reads", 0)) > 0.5 or self._whole_images:
            reader = "transform" if counts.get("transform_seconds") else "loader"
            if stage != "transform" or counts.get("decode_seconds", 0) > counts["transform_seconds"] / 4:
                return f"Your {reader} reads whole images; pass crop=, so that only the pixels you use are read."
        if stage == "fetch" and midway_wait(counts):
            return (
                "Your transform needs pixels midway, and a process can only wait for those reads; raise num_workers "
                f"from {self._workers} for more processes, or pass crop=, which is read ahead."
            )
        if stage == "fetch":
            source = "network" if self._remote else "disk"
            return f"The {source} is the bottleneck; raise shuffle_buffer_mb, or open the dataset with disk_cache=."
        more = "raise num_workers" if self._workers < cores() else "use more cores"
        if stage == "transform" and counts.get("crop_seconds", 0) > counts["transform_seconds"] / 2:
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


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
