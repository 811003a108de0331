"""A first ingest and the first 12,000 crops from an installed wheel: in a new container, beside a warm run.

Each run is a new process. A cold one has a new copy of the installed package, an empty home and no caches. A warm one
has what the cold run before it left behind, and has its kernels linked before its first batch, on the clock.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from .baseline import ROOT
from .measuring import table

RUN = """
import json, sys, time
times = [time.perf_counter()]
import torch, tilestream as ts
times.append(time.perf_counter())
ds = ts.ingest(sys.argv[1], sys.argv[2], progress=False)
times.append(time.perf_counter())
if sys.argv[3] == "warm":
    from tilestream._kernels import loading
    loading.load()
crops = sum(len(batch["images"]) for batch in ds.pytorch(32, crop=224, crops_per_image=-(-12_000 // len(ds))))
times.append(time.perf_counter())
assert crops >= 12_000 and ts.__file__.startswith(sys.argv[4])
print(json.dumps([after - before for before, after in zip(times, times[1:])]))
"""


def install(wheel: Path, folder: Path) -> None:
    """Without its dependencies, which are this environment's. From a checkout, pip builds the wheel first."""
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, wheel], check=True)


def seconds(photos: Path, container: Path, kind: str) -> list[float]:
    """For the imports, the ingest and the crops."""
    site, home = container / "site", container / "home"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "PYTHONPATH": str(site)}
    command = [sys.executable, "-c", RUN, str(photos), str(container / f"{kind}.zarr"), kind, str(site)]
    return json.loads(subprocess.check_output(command, cwd=home, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="holds aerial/, a folder of 12 MP JPEGs")
    parser.add_argument("--wheel", type=Path, default=ROOT, help="a built wheel; by default this checkout is installed")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    runs: dict[str, list[list[float]]] = {"cold": [], "warm": []}
    with tempfile.TemporaryDirectory() as scratch:
        install(options.wheel, installed := Path(scratch, "installed"))
        for _ in range(options.rounds):
            shutil.copytree(installed, (container := Path(scratch, "container")) / "site")
            (container / "home").mkdir()
            for kind, found in runs.items():
                imports, ingest, crops = seconds(options.photos.resolve() / "aerial", container, kind)
                found.append([imports, ingest, crops, ingest + crops, imports + ingest + crops])
            shutil.rmtree(container)
    names = ["imports", "ingest", "12,000 crops", "ingest and crops", "all"]
    medians = zip(names, *(map(statistics.median, zip(*found, strict=True)) for found in runs.values()), strict=True)
    rows = [[name, f"{cold:.2f}", f"{warm:.2f}", f"{cold / warm:.2f}"] for name, cold, warm in medians]
    table(["", "cold, s", "warm, s", "cold over warm"], rows)


if __name__ == "__main__":
    main()
