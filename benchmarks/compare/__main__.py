"""tilestream beside its peers, on the same data and cores.

    python -m benchmarks.compare --photos PHOTOS --work WORK
    python -m benchmarks.compare --photos PHOTOS --work WORK --only large tilestream tensorstore precropped
    python -m benchmarks.compare --photos PHOTOS --work WORK --baseline CHECKOUT --only tilestream baseline
    python -m benchmarks.compare --photos PHOTOS --work WORK --only small --env dali.PYTHONPATH=PEERS/dali

The peers are in benchmarks/requirements.txt, and their settings in contenders.py. The S3 workloads need `nginx` or
`minio` on PATH, which share the contender's cores. Every measurement has a fresh process. Contenders take turns of
0.2 s, except on MinIO, and medians are reported; one that gives under 100 crops a second is measured once, unless
--only names it. Stores are read from the page cache. It needs Linux.
"""

import argparse
import ast
import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tests.support.s3_server import isolate_from_aws

from ..baseline import checkout, compile_kernels
from .contenders import BASELINE, CONTENDERS, Contender
from .contest import Contest
from .plot import plot
from .process import ROOT
from .results import Table
from .stores import discard_stores
from .tables import details, machine, summary, write_sections
from .workloads import WORKLOADS, Workload


def parse_options() -> argparse.Namespace:
    contenders = [contender.name for contender in CONTENDERS]
    names = [workload.name for workload in WORKLOADS] + contenders
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--photos", type=Path, required=True, help="holds aerial/ (12 MP JPEGs) and mixed/ (large JPEGs of any size)")
    add("--bands", type=Path, help="holds 16-bit TIFFs of one band each, such as Sentinel-2's; for bands16")
    add("--work", type=Path, required=True, help="keeps images, stores and results between runs; about 20 GB")
    add("--only", nargs="+", default=[], choices=names, metavar="NAME", help=f"any of {', '.join(names)}")
    add("--rounds", type=int, default=3, help="0 only prepares the stores (default: 3)")
    add("--seconds", type=float, default=3, help="timed in a measurement, doubled on MinIO (default: 3)")
    add("--rebuild", nargs="+", default=[], choices=[*contenders, "all"], metavar="NAME", help="contenders, or all")
    add("--set", nargs="+", default=[], metavar="NAME.KEY=VALUE", help="other settings, such as zarr.tile=128")
    add("--env", nargs="+", default=[], metavar="PEER.KEY=VALUE", help="a variable, such as ffcv.PYTHONPATH=FOLDER")
    add("--baseline", type=checkout, metavar="FOLDER", help="a checkout of another version, to run as a contender")
    add("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error(f"--seconds must be positive, not {options.seconds}")
    if BASELINE.name in options.only and not options.baseline:
        parser.error("--only baseline needs --baseline FOLDER")
    if "bands16" in options.only and not options.bands:
        parser.error("--only bands16 needs --bands FOLDER")
    options.work = options.work.resolve()
    try:
        options.settings = _by_name(options.set, contenders, _literal)
        options.environments = _by_name(options.env, [contender.module for contender in CONTENDERS], str)
    except ValueError as error:
        parser.error(str(error))
    return options


def _by_name(texts: list[str], names: list[str], convert: Callable[[str], Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for text in texts:
        path, _, value = text.partition("=")
        name, _, key = path.partition(".")
        if name not in names or not key or not value:
            raise ValueError(f"{text!r} is not NAME.KEY=VALUE with one of {', '.join(sorted(set(names)))}")
        found.setdefault(name, {})[key] = convert(value)
    return found


def _literal(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def choose(options: argparse.Namespace) -> dict[Workload, list[Contender]]:
    workloads = [workload for workload in WORKLOADS if workload.name in options.only] or WORKLOADS
    workloads = [workload for workload in workloads if options.bands or workload.sources != "bands16"]
    contenders = [contender for contender in CONTENDERS if contender.name in options.only] or CONTENDERS
    contenders = [contender for contender in contenders if options.baseline or contender is not BASELINE]
    chosen = {workload: [one for one in contenders if workload.name in one.settings] for workload in workloads}
    return {workload: entrants for workload, entrants in chosen.items() if entrants}


def report(tables: list[Table], options: argparse.Namespace) -> None:
    stem = options.work / "results" / time.strftime("%Y%m%d-%H%M%S")
    stem.parent.mkdir(exist_ok=True)
    host = machine([path for env in options.environments.values() for path in env.get("PYTHONPATH", "").split(":")])
    raw = {"machine": host, "tables": [asdict(table) for table in tables]}
    stem.with_suffix(".json").write_text(json.dumps(raw, indent=1))
    plot(tables, stem.with_suffix(".png"))
    sections = {table.workload.name: summary(table) for table in tables if table.ranked()[0].runs}
    print(
        host,
        *(f"{sections.get(one.workload.name, one.workload.title)}\n\n{details(one)}" for one in tables),
        sep="\n\n",
    )
    if options.write:
        peers = (replace(one, rows=[row for row in one.rows if row.name != BASELINE.name]) for one in tables)
        sections = {one.workload.name: summary(one) for one in peers if one.workload.name in sections}
        write_sections(ROOT / "docs" / "performance.md", {"machine": host, **sections})


def main() -> None:
    options = parse_options()
    if not (chosen := choose(options)):
        raise SystemExit("none of those contenders runs any of those workloads")
    isolate_from_aws()
    compile_kernels(options.baseline)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that contenders and servers are ended too
    for workload, contenders in chosen.items():
        for contender in contenders:
            if {contender.name, "all"} & set(options.rebuild):
                discard_stores(options.work, workload.sources, contender.module, contender is BASELINE)
    tables = [Contest(workload, options).run(contenders) for workload, contenders in chosen.items()]
    if options.rounds > 0:
        report(tables, options)
    if any(row.absent == "failed" for table in tables for row in table.rows):
        raise SystemExit("a contender failed; its output is above")


if __name__ == "__main__":
    main()
