"""Who runs which workload, and with what settings: the fastest of those tried on two cores."""

from dataclasses import dataclass
from typing import Any

from .job import CORES

Settings = dict[str, Any]

STORE_SETTINGS = ("chunk_mb", "codec", "crops_kept", "quality", "shards", "tile", "tile_kb")
"""A store is built for each choice of these. The other settings only change how it is read."""


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    module: str
    settings: dict[str, Settings]
    """For each workload that it runs."""
    packages: tuple[str, ...] = ()
    latency: float = 0.03


def _local(**settings: Any) -> dict[str, Settings]:
    return {"large": settings, "mixed": settings}


_IF_CHEAP = CORES if CORES > 2 else 0  # two DataLoader workers cost more than they gain where samples are cheap
_PHOTOS = {"workers": CORES, "decoder": "simplejpeg"}
_SMALL = {**_PHOTOS, "resize": "opencv"}
_RAW = {"workers": CORES, "decoder": "none", "codec": "raw"}
_PRECROPPED = {"decoder": "simplejpeg", "crops_kept": 32, "quality": 90}
_EVERY_WORKLOAD: dict[str, Settings] = {**_local(), "s3": {}, "small": {}, "tiny": {}}

BASELINE = Contender("baseline", "tilestream, baseline", "tilestream", _EVERY_WORKLOAD)
"""The checkout that `--baseline` names. It writes a store of its own."""

CONTENDERS = (
    Contender("tilestream", "tilestream", "tilestream", _EVERY_WORKLOAD),
    BASELINE,
    Contender("tilestream-0ms", "tilestream, no latency added", "tilestream", {"s3": {}}, latency=0),
    Contender("floor", "decoding alone (the ceiling)", "floor", _local()),
    Contender(
        "precropped",
        "DataLoader, pre-cropped JPEGs",
        "precropped",
        {**_local(**_PRECROPPED, workers=_IF_CHEAP), "s3": {**_PRECROPPED, "workers": 2 * CORES, "requests": 32}},
    ),
    Contender(
        "precropped-threads", "a thread pool, pre-cropped JPEGs", "precropped", _local(**_PRECROPPED, threads=CORES)
    ),
    Contender(
        "tensorstore",
        "tensorstore, zstd",
        "tensorstore",
        {
            **_local(threads=CORES, tile=128, codec="zstd"),
            "s3": {"threads": 2 * CORES, "requests": 128, "tile": 128, "codec": "zstd"},
        },
        ("tensorstore",),
    ),
    Contender(
        "tensorstore-lz4",
        "tensorstore, LZ4",
        "tensorstore",
        _local(threads=CORES, tile=128, codec="lz4"),
        ("tensorstore",),
    ),
    Contender(
        "libvips",
        "tiled TIFF, libvips",
        "libvips",
        _local(threads=CORES + 1, tile=128, codec="jpeg", quality=89),
        ("pyvips",),
    ),
    Contender(
        "deeplake",
        "Deep Lake 3.9, tiled",
        "deeplake",
        {
            **_local(workers=CORES, tile_kb=128, codec="jpeg"),
            "s3": {"workers": 8 * CORES, "tile_kb": 128, "codec": "jpeg"},
        },
        ("deeplake",),
    ),
    Contender(
        "zarr",
        "zarr-python",
        "zarr",
        {**_local(workers=CORES + 1, at_once=1, tile=384), "s3": {"workers": CORES, "at_once": 32, "tile": 384}},
        ("zarr",),
    ),
    Contender(
        "zarr-plain", "zarr-python, two plain workers", "zarr", {"s3": {"workers": 2, "at_once": 1, "tile": 384}}
    ),
    Contender(
        "files",
        "DataLoader, whole files",
        "files",
        {
            **_local(workers=CORES, decoder="torchvision"),
            "s3": {"workers": CORES, "decoder": "torchvision", "requests": 4},
        },
        ("torchvision",),
    ),
    Contender(
        "imagefolder",
        "ImageFolder",
        "files",
        {"small": _SMALL, "tiny": {"workers": CORES, "decoder": "opencv"}},
    ),
    Contender(
        "imagefolder-antialiased", "ImageFolder, antialiased", "files", {"small": {**_SMALL, "resize": "torchvision"}}
    ),
    Contender(
        "litdata",
        "LitData",
        "litdata",
        {
            **_local(**_PHOTOS, codec="file", chunk_mb=16),
            "s3": {**_PHOTOS, "codec": "file", "chunk_mb": 16},
            "small": {**_SMALL, "codec": "file", "chunk_mb": 64},
            "tiny": {**_RAW, "workers": _IF_CHEAP, "chunk_mb": 16},
        },
        ("litdata",),
    ),
    Contender(
        "webdataset",
        "WebDataset",
        "webdataset",
        {
            **_local(**_PHOTOS, codec="file", shards=8, buffer=16),
            "s3": {**_PHOTOS, "codec": "file", "shards": 8, "buffer": 16},
            "small": {**_SMALL, "codec": "file", "shards": 8, "buffer": 1000},
            "tiny": {**_RAW, "shards": 8, "buffer": 1000},
        },
        ("webdataset",),
    ),
)


def needed_packages(contender: Contender, settings: Settings) -> list[str]:
    """The modules that must be installed."""
    opencv = ["cv2"] if "opencv" in settings.values() else []
    obstore = ["obstore"] if "requests" in settings and contender.module in ("files", "precropped") else []
    return [*contender.packages, *opencv, *obstore]
