"""What changing a dataset costs, beside ingesting it: time, bytes written, and memory while values stream."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilestream as ts

from .measuring import arguments, in_fresh_process, noise_images, peak_memory, table

SAMPLES, FIXED, DIMENSIONS = 300_000, 100, 512


def sizes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def measured(folder: Path, change: Callable[[], object]) -> tuple[float, int, int]:
    """Seconds, and the bytes that were written to shards and to all else."""
    before, started = sizes(folder), time.perf_counter()
    change()
    seconds = time.perf_counter() - started
    new = {path: size for path, size in sizes(folder).items() if path not in before}
    tiles = sum(size for path, size in new.items() if path.relative_to(folder).parts[0].startswith("tiles"))
    return seconds, tiles, sum(new.values()) - tiles


def compare(title: str, work: Path, source: object, changes: dict[str, Callable[[ts.Dataset, Path], object]]) -> None:
    folder, copy = work / "changing.zarr", work / "copy.zarr"
    for path in (folder, copy):
        shutil.rmtree(path, ignore_errors=True)
    results = {f"ingest {title}": measured(folder, lambda: ts.ingest(source, folder, progress=False))}
    results["copy every other sample"] = measured(copy, lambda: ts.ingest(ts.open(folder)[::2], copy, progress=False))
    for name, change in changes.items():
        results[name] = measured(folder, lambda change=change: change(ts.open(folder), folder))
    ingest = results[f"ingest {title}"][0]
    rows = [
        [name, f"{seconds:.3f}", f"1/{ingest / seconds:.0f}", f"{tiles / 1e6:.1f}", f"{rest / 1e3:.0f}"]
        for name, (seconds, tiles, rest) in results.items()
    ]
    table(["", "seconds", "of the ingest", "tiles written, MB", "table written, KB"], rows)


def some(ds: ts.Dataset) -> np.ndarray:
    return np.random.default_rng(0).choice(len(ds), FIXED, replace=False)


def drop(ds: ts.Dataset, folder: Path) -> None:
    ts.ingest(ds[np.delete(np.arange(len(ds)), some(ds))], folder, mode="overwrite", progress=False)


def add_embeddings(folder: Path, dimensions: int) -> int:
    ds, rng = ts.open(folder), np.random.default_rng(0)
    ds.update({"embedding": (rng.random(dimensions, np.float32) for _ in range(len(ds)))}, progress=False)
    return peak_memory()


def main() -> None:
    options = arguments(__doc__, photos=True)
    photos = sorted((options.photos / "aerial").glob("*.jpg"))
    ts.ingest(photos[:1], options.work / "warm.zarr", mode="overwrite", progress=False)  # loads the compiled kernels
    compare(f"{len(photos)} photos of 12 MP", options.work, photos, {})
    changes = {
        f"fix {FIXED} labels": lambda ds, _: ds[some(ds)].update({"labels": [0] * FIXED}, progress=False),
        f"drop {FIXED} samples": drop,
    }
    compare(f"{SAMPLES:,} images of 32 x 32", options.work, noise_images(SAMPLES, 32), changes)
    rows = [
        [
            f"{SAMPLES * 4 * n / 1e6:.0f}",
            f"{in_fresh_process(add_embeddings, options.work / 'changing.zarr', n) / 1e6:.0f}",
        ]
        for n in (DIMENSIONS // 8, DIMENSIONS)
    ]
    table(["embeddings from a generator, MB", "peak memory, MB"], rows)


if __name__ == "__main__":
    main()
