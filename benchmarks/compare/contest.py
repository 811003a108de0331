"""One workload: prepares its contenders, then lets them take turns."""

import math
import re
import shutil
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tests.support.nginx import Nginx
from tests.support.proxy import Proxy
from tests.support.s3_server import options_for

from .accuracy import Reference
from .bucket import Bucket
from .contenders import BASELINE, Contender
from .job import CORES, Job
from .process import Child, ContenderError, run_task
from .results import Row, Table
from .sources import load_sources
from .stores import Store, load_store
from .workloads import Workload

SLOW_RATE = 100
"""Crops a second below which one measurement takes so long that it is repeated only on request."""

COUNTED_CROPS = 8192

TURN_SECONDS = 0.2
"""The machine's speed drifts within seconds, so timed processes take turns this short, and are stopped in between."""


@dataclass
class _Entry:
    contender: Contender
    job: Job
    store: Store
    row: Row


class Contest:
    def __init__(self, workload: Workload, options: Namespace) -> None:
        self._workload, self._options = workload, options
        originals = options.bands if workload.sources == "bands16" else options.photos
        # Loaders that deal the images out to workers need a whole batch for each. None of them reads lossless ones.
        least = 0 if workload.lossless else workload.batch_size * CORES
        self._sources = load_sources(workload.sources, originals, options.work, least)
        self._reference = Reference(self._sources)
        self._entries: list[_Entry] = []

    def run(self, contenders: list[Contender]) -> Table:
        rows = [self._enter(contender) for contender in contenders]
        with ExitStack() as stack:
            proxy = self._serve(stack) if self._workload.server and self._entries else None
            for number in range(self._options.rounds):
                due = [entry for entry in self._entries[:: -1 if number % 2 else 1] if self._is_due(entry)]
                if proxy and self._workload.server == "minio":
                    for entry in due:  # alone, since a stopped process would have its waits for free
                        proxy.reset()
                        proxy.delay(entry.contender.latency)
                        self._measure([entry], number, turn=600)
                else:
                    self._measure(due, number, TURN_SECONDS)
            for entry in self._entries:
                if proxy and entry.row.runs:
                    with self._noting_failure(entry.row):
                        self._count_traffic(entry, proxy)
        return Table(self._workload, len(self._sources), self._sources.nbytes, rows)

    def _enter(self, contender: Contender) -> Row:
        settings = {**contender.settings[self._workload.name], **self._options.settings.get(contender.name, {})}
        row = Row(contender.name, contender.label, settings)
        if self._workload.server and not shutil.which(self._workload.server):
            row.absent = f"needs {self._workload.server} on PATH"
        else:
            with self._noting_failure(row):
                checkout = self._options.baseline if contender is BASELINE else None
                environment = self._options.environments.get(contender.module, {})
                job = Job(contender.module, self._workload, self._sources, settings, store="")
                job = replace(job, checkout=checkout, environment=environment)
                store = load_store(job, self._options.work)
                if contender.module != "floor":
                    row.size_ratio, row.ingest_seconds = store.nbytes / self._sources.nbytes, store.ingest_seconds
                job = replace(job, store=str(store.folder), seconds=self._options.seconds)
                self._entries.append(_Entry(contender, job, store, row))
        return row

    def _serve(self, stack: ExitStack) -> Proxy | None:
        """Put the stores on the workload's server. The proxy in front of it counts requests, which TLS would hide."""
        work = self._options.work
        if self._workload.server == "nginx":
            nginx = stack.enter_context(Nginx(work, tls=self._workload.tls))
            for entry in self._entries:
                url = f"{nginx.url}/{entry.store.folder.relative_to(work)}"
                entry.job = replace(entry.job, store=url, s3=nginx.options)
            return None if self._workload.tls else stack.enter_context(Proxy(nginx.port))
        bucket = stack.enter_context(Bucket(work))
        proxy = stack.enter_context(Proxy(bucket.port))
        s3 = options_for(proxy.endpoint)
        for entry in self._entries:
            # Longer, since connections take time to open and loaders read further ahead.
            entry.job = replace(entry.job, store=bucket.url_of(entry.store), s3=s3, seconds=2 * entry.job.seconds)
            entry.store = replace(entry.store, folder=bucket.folder_of(entry.store))
        return proxy

    def _is_due(self, entry: _Entry) -> bool:
        slow = (entry.row.median("rate") or SLOW_RATE) < SLOW_RATE
        return not entry.row.absent and (not slow or entry.contender.name in self._options.only)

    def _measure(self, entries: list[_Entry], number: int, turn: float) -> None:
        """Each starts and warms up alone, and then all take turns until each has its rate."""
        with ExitStack() as stack:
            running: deque[tuple[_Entry, Child, dict[str, Any]]] = deque()
            for entry in entries:
                entry.store.warm()
                with self._noting_failure(entry.row):
                    child = stack.enter_context(Child("measure", replace(entry.job, seed=number)))
                    run = child.reply()
                    child.pause()
                    running.append((entry, child, run))
            while running:
                entry, child, run = running.popleft()
                with self._noting_failure(entry.row):
                    if (timed := child.turn(turn)) is None:
                        running.append((entry, child, run))
                        continue
                    if "images" in run:
                        run["memory_bytes"] = child.peak_memory()
                    child.close()
                    self._record(entry.row, run | timed)

    def _record(self, row: Row, run: dict[str, Any]) -> None:
        if "images" in run:
            run.update(self._reference.error(run.pop("images"), run.pop("places")))
        row.runs.append(run)
        print(f"{self._workload.name}, {row.name}: {run['rate']:,.0f} crops a second", file=sys.stderr)

    def _count_traffic(self, entry: _Entry, proxy: Proxy) -> None:
        """In a pass of its own, since a timed run is stopped with its read-ahead unused."""
        wanted = min(max(entry.row.runs[0]["rate"] * self._options.seconds, self._workload.batch_size), COUNTED_CROPS)
        whole_epochs = math.ceil(wanted / len(self._sources)) * len(self._sources)
        proxy.reset()
        crops = run_task("count", replace(entry.job, s3=options_for(proxy.endpoint), crops=whole_epochs))["crops"]
        traffic = proxy.traffic()
        entry.row.gets_per_crop, entry.row.bytes_per_crop = traffic.requests["GET"] / crops, traffic.bytes / crops

    @contextmanager
    def _noting_failure(self, row: Row) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            missing = re.search(r"ModuleNotFoundError: No module named '((?!tilestream|benchmarks).+)'\s*$", str(error))
            row.absent = f"needs {missing[1]}" if missing else "failed"
            print(f"{self._workload.name}, {row.name} {row.absent}", "" if missing else error, file=sys.stderr)
            row.runs.clear()
