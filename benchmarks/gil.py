"""For how long a crop holds the GIL of the training process, and the ceiling that this sets on any number of cores.

py-spy samples the share of the time in which any thread holds it, while a loader with default options runs flat out.
A thread that holds it while it waits for a core counts too, so run this on an idle machine. It needs `nginx` on PATH,
and shares its stores with `benchmarks.compare`.
"""

import itertools
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.nginx import Nginx
from tests.support.s3_server import isolate_from_aws

from .baseline import ROOT, compile_kernels, figures
from .compare.job import Job
from .compare.sources import load_sources
from .compare.stores import load_store
from .compare.workloads import CROP, WORKLOADS, Workload
from .measuring import arguments, table

WARM_UP_SECONDS, SECONDS, SAMPLES_A_SECOND = 1.5, 4, 400
CROPS = {"large": "plain", "resized": "resized", "nginx": "from S3", "tls": "from S3 with TLS"}


def measure(url: str, storage_options: dict[str, Any] | None, resized: bool) -> dict[str, float]:
    import tilestream as ts

    compile_kernels()
    ds = ts.open(url, storage_options=storage_options)
    loader = ds[np.arange(1 << 18) % len(ds)].pytorch(32, crop=ts.RandomResizedCrop(CROP) if resized else CROP)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    deadline = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        next(batches)

    # Without --idle it would leave out a thread that sleeps with the GIL.
    flags = (
        f"--gil --idle --nonblocking --format raw --output {os.devnull} --rate {SAMPLES_A_SECOND} --duration {SECONDS}"
    )
    command = [Path(sys.executable).with_name("py-spy"), "record", *flags.split(), "--pid", str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as spy:
        crops, started = 0, time.perf_counter()
        while spy.poll() is None:
            crops += len(next(batches)["index"])
        rate, report = crops / (time.perf_counter() - started), spy.stdout.read()
    if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", report)):
        raise RuntimeError(f"py-spy failed:\n{report}")
    # It reads only the stack of the GIL's holder, so a sample that fails is one in which the GIL was held.
    return {"rate": rate, "share": (int(counts[1]) + int(counts[2])) / (SECONDS * SAMPLES_A_SECOND)}


def rows(workload: Workload, photos: Path, work: Path, baseline: Path | None) -> list[list[str]]:
    job = Job("tilestream", workload, load_sources(workload.sources, photos, work), {}, store="")
    stores = {ROOT: load_store(job, work)}
    if baseline:
        stores[baseline] = load_store(replace(job, checkout=baseline), work)
    found = []
    with ExitStack() as stack:
        server = stack.enter_context(Nginx(work, tls=workload.tls)) if workload.server else None
        for folder, store in stores.items():
            store.warm()
            url = f"{server.url}/{store.folder.relative_to(work)}" if server else str(store.folder)
            values = url, server and server.options, workload.sampling == "resized crop"
            rate, share = figures(folder, "gil.measure", values).values()
            name = CROPS[workload.name] + ", baseline" * (folder != ROOT)
            found.append([name, f"{rate:,.0f}", f"{share:.1%}", f"{1e6 * share / rate:.0f}", f"{rate / share:,.0f}"])
    return found


def main() -> None:
    options = arguments(__doc__, photos=True, baseline=True, only=True)
    isolate_from_aws()
    workloads = [workload for workload in WORKLOADS if workload.name in CROPS and options.only in CROPS[workload.name]]
    found = (row for workload in workloads for row in rows(workload, options.photos, options.work, options.baseline))
    table(["224 crop of a 12 MP photo", "crops a second", "GIL held", "microseconds a crop", "ceiling a second"], found)


if __name__ == "__main__":
    main()
