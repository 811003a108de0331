"""Makes each workload's folder of images from a few photos."""

import io
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

_CLASSES = 4
_SMALL_BYTES = 110_000  # ImageNet's mean
_CHUNK = 512  # the largest side of a contender's chunks


@dataclass(frozen=True)
class Sources:
    folder: Path
    names: list[str]
    """Sorted, and relative to the folder."""
    shapes: list[tuple[int, int]]
    nbytes: int

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> str:
        return f"{self.folder}/{self.names[index]}"

    def read(self, index: int) -> bytes:
        with open(self.path(index), "rb") as file:
            return file.read()

    def pixels(self, index: int) -> np.ndarray:
        if self.names[index].endswith(".tif"):
            return tifffile.memmap(self.path(index), mode="r")
        with Image.open(self.path(index)) as image:
            return np.asarray(image)


def load_sources(name: str, originals: Path, work: Path, least: int = 0) -> Sources:
    """The folder of that name, made on first use from the photos or bands, with at least `least` images."""
    folder, listing = work / "sources" / name, work / "sources" / f"{name}.json"
    if not listing.exists():
        print(f"making the {name} images", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        make, copies, suffix = _RECIPES[name]
        files = list(make(originals))
        listing.write_text(json.dumps(_write(folder, files, max(copies, math.ceil(least / len(files))), suffix)))
    sources = Sources(folder, **json.loads(listing.read_text()))
    if len(sources) < least:
        raise SystemExit(f"{folder} has {len(sources)} images, but this run needs {least}; pass a new --work folder")
    return sources


def _write(folder: Path, files: list[bytes], copies: int, suffix: str) -> dict[str, object]:
    """Copies are hard links here, but every store holds each of them separately."""
    count = len(files) * copies
    names = [f"class{i * _CLASSES // count}/{i:06}.{suffix}" for i in range(count)]
    for i, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if i < len(files):
            (folder / name).write_bytes(files[i])
        else:
            os.link(folder / names[i % len(files)], folder / name)
    shapes = [_shape(folder / name) for name in names[: len(files)]]
    return {"names": names, "shapes": shapes * copies, "nbytes": sum(map(len, files)) * copies}


def _shape(path: Path) -> tuple[int, int]:
    if path.suffix == ".tif":
        return tifffile.memmap(path, mode="r").shape[:2]
    with Image.open(path) as image:
        return image.height, image.width


def _jpegs(folder: Path) -> list[Path]:
    if paths := sorted(folder.glob("*.jpg")):
        return paths
    raise SystemExit(f"--photos needs the folders aerial/ and mixed/ of large RGB JPEGs, but {folder} has no *.jpg")


def _encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def _large(photos: Path) -> Iterator[bytes]:
    return (path.read_bytes() for path in _jpegs(photos / "aerial"))


def _mixed(photos: Path) -> Iterator[bytes]:
    """The photos, and a 36 MP mosaic of them: enlarging one would make it smooth, and cheap to decode."""
    paths = _jpegs(photos / "mixed")
    yield from (path.read_bytes() for path in paths)
    mosaic = Image.new("RGB", (7360, 4912))
    for i in range(6):
        with Image.open(paths[i % len(paths)]) as image:
            mosaic.paste(image.crop((0, 0, 2454, 2456)), (i % 3 * 2454, i // 3 * 2456))
    yield _encoded(mosaic, "JPEG", quality=92, subsampling=1)


def _patches(photos: Path, count: int, reduction: int, size: tuple[int, int]) -> Iterator[Image.Image]:
    rng, pictures = np.random.default_rng(0), []
    for path in _jpegs(photos / "aerial") + _jpegs(photos / "mixed"):
        with Image.open(path) as image:
            pictures.append(image.reduce(reduction))
    for i in range(count):
        picture = pictures[i % len(pictures)]
        left, top = (int(rng.integers(picture.size[axis] - size[axis] + 1)) for axis in (0, 1))
        yield picture.crop((left, top, left + size[0], top + size[1]))


def _small(photos: Path) -> Iterator[bytes]:
    for patch in _patches(photos, 512, 3, (500, 375)):
        choices = (_encoded(patch, "JPEG", quality=quality, subsampling=0) for quality in (90, 93, 96, 98))
        yield min(choices, key=lambda data: abs(len(data) - _SMALL_BYTES))


def _tiny(photos: Path) -> Iterator[bytes]:
    return (_encoded(patch, "PNG") for patch in _patches(photos, 50_000, 16, (32, 32)))


def _raw_tiff(pixels: np.ndarray) -> bytes:
    """Not compressed, so that a store's size is relative to the pixels'."""
    photometric = "rgb" if pixels.shape[2] == 3 else "minisblack"
    tifffile.imwrite(buffer := io.BytesIO(), pixels, photometric=photometric, planarconfig="contig")
    return buffer.getvalue()


def _rgb8(photos: Path) -> Iterator[bytes]:
    return (_raw_tiff(np.asarray(Image.open(path))) for path in _jpegs(photos / "aerial"))


def _bands16(folder: Path) -> Iterator[bytes]:
    """Each band repeats at its own resolution, and is larger than a chunk. If they are few, some serve transposed."""
    bands = map(tifffile.imread, sorted(folder.rglob("*.tif")))
    bands = [band for band in bands if band.dtype == np.uint16 and band.ndim == 2 and min(band.shape) > _CHUNK]
    if len(bands) < 2:
        raise SystemExit(f"--bands needs two or more 16-bit, one-band *.tif of over {_CHUNK} a side; {folder} has not")
    bands = [*bands, *(band.T for band in bands)][:4]
    for top, left in np.random.default_rng(0).integers(10_000, size=(8, 2)):
        rows, columns = top + np.arange(3000), left + np.arange(4000)
        yield _raw_tiff(np.dstack([band.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap") for band in bands]))


# Enough large images that the crops which a loader has in flight seldom touch, and so seldom share a request.
_RECIPES = {
    "large": (_large, 16, "jpg"),
    "mixed": (_mixed, 11, "jpg"),
    "small": (_small, 8, "jpg"),
    "tiny": (_tiny, 1, "png"),
    "rgb8": (_rgb8, 2, "tif"),
    "bands16": (_bands16, 1, "tif"),
}
