"""One image as a file: a JPEG if it is stored as one, a PNG if that holds it, else a TIFF."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
import tifffile

from tilestream._common import MB
from tilestream._dataset.jpeg_files import jpeg_file
from tilestream._dataset.view import View
from tilestream._format.manifest import PART, Role

_WHOLE_BYTES = 128 * MB
_STRETCH_BYTES = 16 * MB


def write(view: View, field: str, position: int, root: Path, stem: str) -> str:
    """Returns the file's path inside `root`."""
    catalog, at = view.catalog, np.array([position])
    reader, layout = catalog.images[field], catalog.layout(field, view.samples(at))
    part = catalog.parts(field)[layout[0, PART]]
    bands = reader.role is Role.BANDS
    shape = (*view.frames(field, at, layout)[0, 2:].tolist(), reader.channels)

    def read(*corners: int) -> np.ndarray:
        return view.read(field, at, np.array([corners]))[0]

    def create(name: str) -> BinaryIO:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return open(root / name, "xb")

    small = np.prod(shape) * reader.dtype.itemsize <= _WHOLE_BYTES
    if part.codec == "jpeg" and view.windows is None:
        name, data = f"{stem}.jpg", jpeg_file(reader, layout)
    elif small and not bands and reader.channels <= 4 and reader.dtype in (np.uint8, np.uint16):
        name, data = f"{stem}.png", bytes(imagecodecs.png_encode(read(0, 0, *shape[:2]), level=3))
    else:
        with create(f"{stem}.tif") as file:
            _tiff(file, read, shape, reader.dtype, bands)
        return f"{stem}.tif"
    with create(name) as file:
        file.write(data)
    return name


def _tiff(
    file: BinaryIO, read: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype, bands: bool
) -> None:
    """Tile by tile, so that the image need not fit in memory."""
    height, width, channels = shape
    pixel_size = channels * dtype.itemsize
    tile = min(256 if pixel_size <= 256 else 32, -(-max(height, width) // 16) * 16)
    stretch = tile * max(_STRETCH_BYTES // (tile * tile * pixel_size), 1)
    planar = dtype.kind == "b" and channels > 1  # tifffile packs bits wrongly where the channels are interleaved

    def tiles(plane: int | slice) -> Iterator[np.ndarray]:
        for y in range(0, height, tile):
            for x in range(0, width, stretch):
                pixels = read(y, x, min(y + tile, height), min(x + stretch, width))
                yield from (pixels[:, left : left + tile, plane] for left in range(0, pixels.shape[1], tile))

    tifffile.imwrite(
        file,
        (piece for plane in range(channels) for piece in tiles(plane)) if planar else tiles(slice(None)),
        shape=(channels, height, width) if planar else shape if channels > 1 else shape[:2],
        dtype=dtype,
        tile=(tile, tile),
        photometric="rgb" if channels > 2 and not bands else "minisblack",
        planarconfig="separate" if planar else "contig" if channels > 1 else None,
        extrasamples=["unassalpha"] if channels % 2 == 0 and not bands else None,
        compression="zlib",
        compressionargs={"level": 3},
        bigtiff=height * width * pixel_size > 1 << 31,
        metadata=None,
        maxworkers=1,
    )
