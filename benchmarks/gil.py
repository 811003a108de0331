"""The share of a sample's time in which the GIL is held, sampled from outside by py-spy, and the ceiling it sets."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tilestream as ts

from .measuring import arguments, noise_images, stored, table

SECONDS, SAMPLES_A_SECOND = 5, 400


def loader_for(folder: Path, options: dict[str, Any]) -> Any:
    ds = ts.open(folder)
    return (ds[np.arange(20_000) % len(ds)] if len(ds) < 20_000 else ds).pytorch(num_workers=0, **options)


def stream(folder: Path, options: dict[str, Any], count: Any) -> None:
    loader = loader_for(folder, options)
    while True:
        for batch in loader:
            count.value += len(batch["index"])


def measure(folder: Path, options: dict[str, Any]) -> tuple[float, float]:
    """Samples a second in one thread, and the share of the time in which the GIL is held."""
    context = multiprocessing.get_context("spawn")
    count = context.Value("q", 0)
    process = context.Process(target=stream, args=(folder, options, count), daemon=True)
    process.start()
    while process.is_alive() and count.value < 500:
        time.sleep(0.1)
    before, started = count.value, time.perf_counter()
    with tempfile.NamedTemporaryFile("r") as profile:
        flags = f"--gil --nonblocking --format raw --rate {SAMPLES_A_SECOND} --duration {SECONDS} --pid {process.pid}"
        spy = Path(sys.executable).with_name("py-spy")
        subprocess.run([spy, "record", *flags.split(), "--output", profile.name], check=True, capture_output=True)
        held = sum(int(line.rpartition(" ")[2]) for line in profile)
    rate = (count.value - before) / (time.perf_counter() - started)
    process.kill()
    return rate, held / (SECONDS * SAMPLES_A_SECOND)


def main() -> None:
    options = arguments(__doc__, photos=True)
    stored(photos := options.work / "aerial.zarr", options.photos / "aerial")
    stored(tiny := options.work / "32.zarr", noise_images(50_000, 32))
    ways = {
        "224 crops of 12 MP photos": (photos, {"crop": 224}),
        "RandomResizedCrop(224) of them": (photos, {"crop": ts.RandomResizedCrop(224)}),
        "32 x 32 images, batches of 256": (tiny, {"batch_size": 256}),
    }
    rows = []
    for name, way in ways.items():
        rate, share = measure(*way)
        rows.append([name, f"{rate:,.0f}", f"{share:.0%}", f"{rate / share:,.0f}"])
    header = ["samples", "a second in one thread", "GIL held", "ceiling with threads"]
    table(header, rows)


if __name__ == "__main__":
    main()
