"""tilestream beside its peers, on the same data and cores.

    python -m benchmarks.compare --photos PHOTOS --work WORK
    python -m benchmarks.compare --photos PHOTOS --work WORK --only large tilestream tensorstore precropped
    python -m benchmarks.compare --photos PHOTOS --work WORK --baseline CHECKOUT --only tilestream baseline

The peers are in benchmarks/requirements.txt, and the S3 workload needs `minio` on PATH. Every measurement has a fresh
process. Contenders take turns (from disk, of 0.2 s) and medians are reported; one that gives under 100 crops a second
is measured once, unless --only names it. Local stores are read from the page cache. It needs Linux.
MinIO and the proxy share the contender's cores.
"""

import argparse
import ast
import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from tests.support.s3_server import isolate_from_aws

from ..baseline import checkout, compile_kernels
from .contenders import BASELINE, CONTENDERS, Contender, Settings
from .contest import Contest
from .plot import plot
from .process import ROOT
from .results import Table
from .stores import discard_stores
from .tables import machine, markdown, write_sections
from .workloads import WORKLOADS, Workload


def parse_options() -> argparse.Namespace:
    contenders = [contender.name for contender in CONTENDERS]
    names = [workload.name for workload in WORKLOADS] + contenders
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--photos", type=Path, required=True, help="holds aerial/ (12 MP JPEGs) and mixed/ (large JPEGs of any size)")
    add("--work", type=Path, required=True, help="keeps images, stores and results between runs; about 20 GB")
    add("--only", nargs="+", default=[], choices=names, metavar="NAME", help=f"any of {', '.join(names)}")
    add("--rounds", type=int, default=3, help="0 only prepares the stores (default: 3)")
    add("--seconds", type=float, default=3, help="timed in a measurement, doubled on S3 (default: 3)")
    add("--rebuild", nargs="+", default=[], choices=[*contenders, "all"], metavar="NAME", help="contenders, or all")
    add("--set", nargs="+", default=[], metavar="NAME.KEY=VALUE", help="other settings, such as zarr.tile=128")
    add("--deeplake-python", type=os.path.abspath, help="see benchmarks/requirements-deeplake.txt")
    add("--baseline", type=checkout, metavar="FOLDER", help="a checkout of another version, to run as a contender")
    add("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error(f"--seconds must be positive, not {options.seconds}")
    if BASELINE.name in options.only and not options.baseline:
        parser.error("--only baseline needs --baseline FOLDER")
    options.work = options.work.resolve()
    settings: dict[str, Settings] = {}
    for text in options.set:
        path, _, value = text.partition("=")
        name, _, key = path.partition(".")
        if name not in contenders or not key or not value:
            parser.error(f"--set takes CONTENDER.KEY=VALUE, not {text!r}")
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
        settings.setdefault(name, {})[key] = value
    options.settings = settings
    return options


def choose(only: list[str], with_baseline: bool) -> dict[Workload, list[Contender]]:
    workloads = [workload for workload in WORKLOADS if workload.name in only] or WORKLOADS
    contenders = [contender for contender in CONTENDERS if contender.name in only] or CONTENDERS
    contenders = [contender for contender in contenders if with_baseline or contender is not BASELINE]
    chosen = {workload: [one for one in contenders if workload.name in one.settings] for workload in workloads}
    return {workload: entrants for workload, entrants in chosen.items() if entrants}


def report(tables: list[Table], options: argparse.Namespace) -> None:
    stem = options.work / "results" / time.strftime("%Y%m%d-%H%M%S")
    stem.parent.mkdir(exist_ok=True)
    raw = {"machine": machine(), "tables": [asdict(table) for table in tables]}
    stem.with_suffix(".json").write_text(json.dumps(raw, indent=1))
    plot(tables, stem.with_suffix(".png"))
    sections = {"machine": machine(), **{table.workload.name: markdown(table) for table in tables}}
    if not options.write:
        print(*sections.values(), sep="\n\n")
        return
    write_sections(ROOT / "docs" / "performance.md", sections)


def main() -> None:
    options = parse_options()
    if not (chosen := choose(options.only, with_baseline=bool(options.baseline))):
        raise SystemExit("none of those contenders runs any of those workloads")
    isolate_from_aws()
    compile_kernels(options.baseline)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that contenders and servers are ended too
    for workload, contenders in chosen.items():
        for contender in contenders:
            if {contender.name, "all"} & set(options.rebuild):
                discard_stores(options.work, workload.sources, contender.module)
    tables = [Contest(workload, options).run(contenders) for workload, contenders in chosen.items()]
    if options.rounds > 0:
        report(tables, options)
    if any(row.absent == "failed" for table in tables for row in table.rows):
        raise SystemExit("a contender failed; its output is above")


if __name__ == "__main__":
    main()
