"""Who runs which workload, and with what settings: the fastest of those tried on two cores."""

from dataclasses import dataclass
from typing import Any

from .job import CORES

Settings = dict[str, Any]

STORE_SETTINGS = ("axes", "block", "chunk_mb", "codec", "crops_kept", "level", "overviews", "quality", "shards", "tile")
"""A store is built for each choice of these. The other settings only change how it is read."""


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    module: str
    settings: dict[str, Settings]
    """For each workload that it runs."""
    latency: float = 0.03


def _for(*workloads: str, **settings: Any) -> dict[str, Settings]:
    return dict.fromkeys(workloads, settings)


_LOCAL, _LOSSLESS, _NGINX = ("large", "mixed"), ("rgb8", "bands16"), ("nginx", "tls")

_IF_CHEAP = CORES if CORES > 2 else 0  # two DataLoader workers cost more than they gain where samples are cheap
_PHOTOS = {"workers": CORES, "decoder": "simplejpeg"}
_SMALL = {**_PHOTOS, "resize": "opencv"}
_RAW = {"workers": CORES, "decoder": "none", "codec": "raw"}
_BLOSC2 = {"codec": "lz4hc", "level": 8, "tile": 512, "block": 64}
_PRECROPPED = {"decoder": "simplejpeg", "crops_kept": 32, "quality": 90}
_EVERY_WORKLOAD = {
    **_for(*_LOCAL, *_LOSSLESS, "resized", "small", "tiny", "s3"),
    **_for("buffer16", shuffle_buffer_mb=16),
    **_for(*_NGINX, shuffle_buffer_mb=64),
}

BASELINE = Contender("baseline", "tilestream, baseline", "tilestream", _EVERY_WORKLOAD)
"""The checkout that `--baseline` names. It writes a store of its own."""

CONTENDERS = (
    Contender("tilestream", "tilestream", "tilestream", _EVERY_WORKLOAD),
    BASELINE,
    Contender("tilestream-0ms", "tilestream, no latency added", "tilestream", {"s3": {}}, latency=0),
    Contender("tilestream-flat", "tilestream, no overviews", "tilestream", _for(*_LOSSLESS, overviews=False)),
    Contender("floor", "decoding alone", "floor", _for(*_LOCAL)),
    Contender(
        "precropped",
        "DataLoader, pre-cropped JPEGs",
        "precropped",
        {
            **_for(*_LOCAL, **_PRECROPPED, workers=_IF_CHEAP),
            **_for(*_NGINX, **_PRECROPPED, workers=CORES, requests=32),
            **_for("s3", **_PRECROPPED, workers=2 * CORES, requests=32),
        },
    ),
    Contender(
        "precropped-threads",
        "a thread pool, pre-cropped JPEGs",
        "precropped",
        {**_for(*_LOCAL, **_PRECROPPED, threads=CORES), **_for(*_NGINX, **_PRECROPPED, threads=CORES, requests=4)},
    ),
    Contender(
        "tensorstore",
        "tensorstore, zstd",
        "tensorstore",
        {
            **_for(*_LOCAL, *_LOSSLESS, threads=CORES, tile=128, codec="zstd"),
            "s3": {"threads": 2 * CORES, "requests": 128, "tile": 128, "codec": "zstd"},
        },
    ),
    Contender(
        "tensorstore-lz4",
        "tensorstore, LZ4",
        "tensorstore",
        _for(*_LOCAL, *_LOSSLESS, threads=CORES, tile=128, codec="lz4"),
    ),
    Contender(
        "libvips",
        "tiled TIFF, libvips",
        "libvips",
        _for(*_LOCAL, threads=CORES + 1, tile=128, codec="jpeg", quality=89),
    ),
    Contender("blosc2", "blosc2, channels first", "blosc2", _for(*_LOSSLESS, **_BLOSC2, axes="CHW", workers=_IF_CHEAP)),
    Contender(
        "blosc2-workers",
        "blosc2, channels first, in workers",
        "blosc2",
        _for(*_LOSSLESS, **_BLOSC2, axes="CHW", workers=CORES),
    ),
    Contender(
        "blosc2-hwc", "blosc2, channels last", "blosc2", _for(*_LOSSLESS, **_BLOSC2, axes="HWC", workers=_IF_CHEAP)
    ),
    Contender("dali", "DALI on the CPU", "dali", _for("large", "resized", "small", num_threads=CORES, antialias=False)),
    Contender("ffcv", "FFCV, JPEG", "ffcv", _for("resized", "small", num_workers=CORES, codec="jpg", quality=90)),
    Contender("ffcv-raw", "FFCV, raw pixels", "ffcv", _for("small", num_workers=CORES, codec="raw")),
    Contender(
        "zarr",
        "zarr-python",
        "zarr",
        {**_for(*_LOCAL, workers=CORES + 1, at_once=1, tile=384), "s3": {"workers": CORES, "at_once": 32, "tile": 384}},
    ),
    Contender(
        "zarr-plain", "zarr-python, two plain workers", "zarr", {"s3": {"workers": 2, "at_once": 1, "tile": 384}}
    ),
    Contender(
        "files",
        "DataLoader, whole files",
        "files",
        {
            **_for(*_LOCAL, workers=CORES, decoder="torchvision"),
            "s3": {"workers": CORES, "decoder": "torchvision", "requests": 4},
        },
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
            **_for(*_LOCAL, **_PHOTOS, codec="file", chunk_mb=16),
            "s3": {**_PHOTOS, "codec": "file", "chunk_mb": 16},
            "small": {**_SMALL, "codec": "file", "chunk_mb": 64},
            "tiny": {**_RAW, "workers": _IF_CHEAP, "chunk_mb": 16},
        },
    ),
    Contender(
        "webdataset",
        "WebDataset",
        "webdataset",
        {
            **_for(*_LOCAL, **_PHOTOS, codec="file", shards=8, buffer=16),
            "s3": {**_PHOTOS, "codec": "file", "shards": 8, "buffer": 16},
            "small": {**_SMALL, "codec": "file", "shards": 8, "buffer": 1000},
            "tiny": {**_RAW, "shards": 8, "buffer": 1000},
        },
    ),
)
