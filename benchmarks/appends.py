"""The rate of a store that grew by 200 appends, beside the same samples ingested at once."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tilestream as ts

from .measuring import arguments, epoch_rate, medians, table

APPENDS = 200


def samples(images: list[Any], count: int) -> list[dict[str, Any]]:
    return [{"images": images[i % len(images)], "labels": f"class {i % 7}", "paths": f"{i}.jpg"} for i in range(count)]


def pieces(photo: Image.Image, width: int, height: int) -> list[Image.Image]:
    return [photo.crop((x, y, x + width, y + height)) for y in range(0, 2400, 400) for x in range(0, 3000, 500)]


def as_jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def stores(folder: Path, items: list[dict[str, Any]]) -> dict[str, Path]:
    paths, step = {"at once": folder / "at-once", "appended": folder / "appended"}, len(items) // APPENDS
    if not (paths["at once"] / "zarr.json").exists():
        for start in range(0, len(items), step):
            ts.ingest(items[start : start + step], paths["appended"], mode="append", progress=False)
        ts.ingest(items, paths["at once"], progress=False)
    return paths


def timed(path: Path, options: dict[str, Any], first: bool) -> Callable[[], float]:
    """Of an epoch. A first one starts with nothing of the store's table in memory."""
    opened = ts.open(path)
    return lambda: epoch_rate((ts.open(path) if first else opened).pytorch(**options), len(opened))


def main() -> None:
    options = arguments(__doc__, photos=True, only=True)
    photo = Image.open(min((options.photos / "aerial").glob("*.jpg")))
    tiny, small = list(map(np.asarray, pieces(photo, 32, 32))), list(map(as_jpeg, pieces(photo, 500, 375)))
    cases = {
        "10 JPEGs of 500 x 375, crops of 224": (small, 10, {"batch_size": 32, "crop": 224}),
        "10 images of 32 x 32": (tiny, 10, {"batch_size": 256}),
        "50 images of 32 x 32": (tiny, 50, {"batch_size": 256}),
        "250 images of 32 x 32": (tiny, 250, {"batch_size": 256}),
    }
    rows = []
    for name, (images, each, loading) in cases.items():
        if options.only in name:
            paths = stores(options.work / f"appends-{name.split(',')[0]}", samples(images, APPENDS * each))
            for first in (True, False):
                rates = medians({kind: timed(path, loading, first) for kind, path in paths.items()}, rounds=9)
                one, many = rates["at once"], rates["appended"]
                rows.append([name, "first" if first else "later", f"{one:,.0f}", f"{many:,.0f}", f"{many / one:.2f}"])
    table(["each append adds", "epoch", "at once, samples a second", "appended", "ratio"], rows)


if __name__ == "__main__":
    main()
