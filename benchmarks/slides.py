"""Crops of a slide beside OpenSlide, fastslide and rasterio, and the time and memory to ingest a huge one."""

import shutil
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import tifffile

import tilestream as ts
from tilestream._host import cores

from .measuring import arguments, epoch_rate, in_fresh_process, medians, peak_memory, stored, table

SIZE, BATCH, CROPPED_SIDE, INGESTED_SIDES = 224, 64, 30_000, (15_811, 50_000)
KINDS = ("RGB tiles of 240", "4:2:0 tiles of 256")
PEER_CACHE = 256 << 20  # as much as tilestream may read ahead

Read = Callable[[int, int], np.ndarray]


def make_slide(sample: Path, kind: str, side: int, work: Path) -> Path:
    """The whole tiles of a small Aperio slide, glass and tissue, repeated: as they are, or coded as libvips would."""
    path = work / f"slide-{KINDS.index(kind)}-{side}.svs"
    if path.exists():
        return path
    with tifffile.TiffFile(sample) as file:
        page = file.pages.first
        tile = page.tilewidth if kind == KINDS[0] else 256
        down, across = page.imagelength // tile, page.imagewidth // tile
        if kind == KINDS[0]:
            own = {n: data for data, n in file.filehandle.read_segments(page.dataoffsets, page.databytecounts)}
            tiles = [[own[y * page.chunked[1] + x] for x in range(across)] for y in range(down)]
            coding = {"jpegtables": page.jpegtables, "compressionargs": {"outcolorspace": "rgb"}}
        else:
            blocks = page.asarray()[: down * tile, : across * tile].reshape(down, tile, across, tile, 3).swapaxes(1, 2)
            tiles = [[simplejpeg.encode_jpeg(b.copy(), 75, colorsubsampling="420") for b in row] for row in blocks]
            coding = {"subsampling": (2, 2)}
    count = -(-side // tile)
    tifffile.imwrite(
        path,
        (tiles[y % down][x % across] for y in range(count) for x in range(count)),
        shape=(side, side, 3),
        dtype="uint8",
        tile=(tile, tile),
        compression="jpeg",
        photometric="rgb",
        description=f"Aperio Image Library v11.2.1\r\n{side}x{side} ({tile}x{tile}) JPEG/RGB|AppMag = 20|MPP = 0.4990",
        metadata=None,
        **coding,
    )
    return path


def with_openslide(path: Path) -> Read:
    import openslide

    slide = openslide.OpenSlide(path)
    slide.set_cache(openslide.OpenSlideCache(PEER_CACHE // cores()))
    return lambda y, x: np.asarray(slide.read_region((x, y), 0, (SIZE, SIZE)))[..., :3]


def with_fastslide(path: Path) -> Read:
    import fastslide

    slide = fastslide.FastSlide.from_file_path(str(path))
    slide.set_cache(PEER_CACHE // cores())
    return lambda y, x: slide.read_region((x, y), 0, (SIZE, SIZE)).numpy()


def with_rasterio(path: Path) -> Read:
    import rasterio

    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    dataset = rasterio.open(path, sharing=False)
    return lambda y, x: dataset.read(window=((y, y + SIZE), (x, x + SIZE)))


PEERS = {"OpenSlide": with_openslide, "fastslide": with_fastslide, "rasterio": with_rasterio}


class Batches:
    """Each thread or process opens the slide for itself. Batches keep the layout that the peer gives."""

    def __init__(self, opener: Callable[[Path], Read], path: Path, count: int) -> None:
        self._open, self._count, self._own = partial(opener, path), count, threading.local()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, _: int) -> np.ndarray:
        if not hasattr(self._own, "read"):
            self._own.read = self._open()
        corners = np.random.default_rng().integers(CROPPED_SIDE - SIZE, size=(BATCH, 2)).tolist()
        return np.stack([self._own.read(y, x) for y, x in corners])


def peer_loaders(opener: Callable[[Path], Read], path: Path, count: int) -> dict[str, Callable[[], Iterable[Any]]]:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        Batches(opener, path, count), None, num_workers=cores(), persistent_workers=True, multiprocessing_context="fork"
    )
    pool, batches = ThreadPoolExecutor(cores()), Batches(opener, path, count)
    deque(loader, maxlen=0)  # forks before any thread runs
    return {"processes": lambda: loader, "threads": lambda: pool.map(batches.__getitem__, range(count))}


def crop_rates(path: Path, folder: Path) -> dict[str, float]:
    count, measurements = 12 * cores(), {}
    for peer, opener in PEERS.items():
        for way, loader in peer_loaders(opener, path, count).items() if find_spec(peer.lower()) else ():
            measurements[f"{peer}, {way}"] = lambda loader=loader: epoch_rate(loader(), count * BATCH)
    ds, samples = stored(folder, path), 6 * count * BATCH
    ours = {
        "tilestream": (ds, SIZE),
        'tilestream, `on="foreground"`': (ds, ts.RandomCrop(SIZE, on="foreground")),
        "tilestream, `downsample(4)`": (ds.downsample(4), SIZE),
        "tilestream, `downsample(mpp=0.5)`": (ds.downsample(mpp=0.5), SIZE),
        "tilestream, `downsample(2)`": (ds.downsample(2), SIZE),
    }
    for name, (view, crop) in ours.items():
        own = view.pytorch(BATCH, crop=crop, crops_per_image=samples)
        measurements[name] = lambda own=own: epoch_rate(own, samples)
    return medians(measurements, 3)


def crops(sample: Path, work: Path) -> None:
    for kind in KINDS:
        path = make_slide(sample, kind, CROPPED_SIDE, work)
        rates = in_fresh_process(crop_rates, path, path.with_suffix(".zarr"))
        best = max((rate for name, rate in rates.items() if not name.startswith("tilestream")), default=np.nan)
        table(
            [kind, "crops a second", "of the best peer"],
            ([n, f"{r:,.0f}", f"{r / best:.2f}"] for n, r in rates.items()),
        )


def ingest(path: Path, folder: Path) -> tuple[float, int]:
    started = time.perf_counter()
    ts.ingest(path, folder, progress=False)
    return time.perf_counter() - started, peak_memory()


def decode_once(path: Path) -> float:
    started = time.perf_counter()
    with tifffile.TiffFile(path) as file:
        deque(file.pages.first.segments(maxworkers=cores(), buffersize=1 << 22), maxlen=0)
    return time.perf_counter() - started


def ingesting(sample: Path, work: Path) -> None:
    rows, folder = [], work / "ingested.zarr"
    for kind in KINDS:
        for side in (2048, *INGESTED_SIDES):  # the first compiles the JPEG code
            path = make_slide(sample, kind, side, work)
            shutil.rmtree(folder, ignore_errors=True)
            seconds, memory = in_fresh_process(ingest, path, folder)
            size = sum(file.stat().st_size for file in folder.rglob("*")) / path.stat().st_size
            figures = f"{seconds:.1f}", f"{seconds / decode_once(path):.1f}", f"{memory / 1e6:.0f}", f"{size:.2f}"
            rows += [[f"{kind}, {side:,} a side", *figures]] * (side in INGESTED_SIDES)
    table(["ingested", "seconds", "of one decode by tifffile", "peak memory, MB", "of the file's size"], rows)


def main() -> None:
    options = arguments(__doc__, slide=True, only=True)
    if options.only in "crops":
        crops(options.slide, options.work)
    if options.only in "ingesting":
        ingesting(options.slide, options.work)


if __name__ == "__main__":
    main()
