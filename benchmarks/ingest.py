"""What ingest costs: CPU beside Pillow's decode, memory against the number of images, and a TIFF larger than 4 GB."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import tilestream as ts

from .baseline import beside
from .measuring import arguments, in_fresh_process, medians, peak_memory, table

SIDE, TILE = 40_000, 512


def cpu_seconds(function: Callable[[], object]) -> float:
    started = time.process_time()
    function()
    return time.process_time() - started


def ingest(paths: list[Path], work: Path, overviews: bool = True) -> tuple[float, int, int]:
    """Seconds, the store's bytes, and the process's peak memory."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        started = time.perf_counter()
        ts.ingest(paths, folder, overviews=overviews, progress=False)
        seconds = time.perf_counter() - started
        return seconds, sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()), peak_memory()


def seconds_of(photos: Path, work: Path) -> dict[str, float]:
    paths = {name: sorted((photos / name).glob("*.jpg")) for name in ("aerial", "mixed")}
    ingest(paths["aerial"][:1], work)  # loads the compiled kernels
    return {name: ingest(files, work)[0] for name, files in paths.items()}


def decode(paths: list[Path]) -> None:
    for path in paths:
        with Image.open(path) as image:
            image.load()


def make_tiff(photo: Path, path: Path) -> None:
    if not path.exists():
        tile = np.asarray(Image.open(photo))[:TILE, :TILE] & 0xF0  # coarse, to keep the file and the store small
        encoded = tifffile.TIFF.COMPRESSORS[tifffile.COMPRESSION.ZSTD](tile)
        tiles = (encoded for _ in range((-(-SIDE // TILE)) ** 2))
        layout = {"shape": (SIDE, SIDE, 3), "dtype": "uint8", "tile": (TILE, TILE)}
        tifffile.imwrite(path, tiles, compression="zstd", bigtiff=True, **layout)


def main() -> None:
    options = arguments(__doc__, photos=True, baseline=True)
    if options.baseline:
        times = beside(options.baseline, "ingest.seconds_of", options.photos.resolve(), options.work, rounds=3)
        return table(["photos", "seconds", "baseline", "ratio"], times)
    work, rows = options.work, []
    ingest(sorted((options.photos / "aerial").glob("*.jpg"))[:1], work)  # loads the compiled kernels
    for name in ("aerial", "mixed"):
        paths = sorted((options.photos / name).glob("*.jpg"))
        ways = {"pillow": lambda p=paths: decode(p), "ours": lambda p=paths: ingest(p, work)}
        pillow, ours = medians({key: lambda way=way: cpu_seconds(way) for key, way in ways.items()}, 5).values()
        sizes = [
            ingest(paths, work, overviews)[1] / sum(p.stat().st_size for p in paths) for overviews in (False, True)
        ]
        figures = [pillow / len(paths), ours / len(paths), ours / pillow, *sizes]
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    table(["photos", "Pillow, CPU s a photo", "ingest", "ratio", "store / sources", "with overviews"], rows)

    photos = sorted((options.photos / "aerial").glob("*.jpg"))
    make_tiff(photos[0], work / "huge.tif")
    sources = {f"{n * len(photos)} photos of 12 MP": photos * n for n in (3, 30)}
    sources[f"one RGB TIFF of {SIDE:,} x {SIDE:,}"] = [work / "huge.tif"]
    results = {name: in_fresh_process(ingest, paths, work) for name, paths in sources.items()}
    table(
        ["source", "seconds", "peak memory, MB"], [[k, f"{v[0]:.0f}", f"{v[2] / 1e6:.0f}"] for k, v in results.items()]
    )


if __name__ == "__main__":
    main()
