"""Gives tilestream input past each of its limits, with 2 GB of address space. Prints each error as a line of JSON."""

import io
import json
import os
import resource
import struct
import zlib
from itertools import count
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each of its threads reserves address space
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

import numpy as np  # noqa: E402
import tifffile  # noqa: E402
from PIL import Image  # noqa: E402

import tilestream as ts  # noqa: E402

PIXELS, NUMBERS = np.zeros((32, 32), np.uint8), count()


def ingest(source, **options):
    return ts.ingest(source, f"{next(NUMBERS)}.zarr", progress=False, **options)


def saved(kind):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), kind)
    return file.getvalue()


def png(side):
    data = saved("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def jpeg(side):
    at = (data := saved("JPEG")).index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]


def tiff(**tags):
    tifffile.imwrite(path := f"{next(NUMBERS)}.tif", PIXELS, tile=(16, 16), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages.first.tags[name].overwrite(value)
    return path


def sparse(name, start):
    """3 GB that take no room."""
    Path(name).write_bytes(start)
    os.truncate(name, 3 << 30)
    return name


def npy(*shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return sparse(f"{next(NUMBERS)}.npy", file.getvalue())


def voc_with_entities():
    Path("voc").mkdir()
    Path("voc/a.png").write_bytes(saved("PNG"))
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    Path("voc/a.xml").write_text(f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e10;</annotation>')
    return ts.Voc("voc")


def masks(count, greatest):
    mask = PIXELS.astype(np.int32) + greatest
    return ingest([{"images": PIXELS, "masks": mask}])[np.zeros(count, int)].masks


CASES = {
    "a side": lambda: ingest([tiff(ImageWidth=1_000_001)]),
    "a side of an array": lambda: ingest([np.broadcast_to(np.uint8(0), (1_000_001, 1_000_000, 3))]),
    "a side of a .npy file": lambda: ingest([npy(1_000_001, 3000)]),
    "channels": lambda: ingest([tiff(SamplesPerPixel=4097)]),
    "channels of an array": lambda: ingest([np.broadcast_to(np.uint8(0), (5000, 5000, 4097))]),
    "pixels of a PNG": lambda: ingest([png(32_769)]),
    "pixels of a JPEG": lambda: ingest([jpeg(65_000)]),
    "pixels of a long file": lambda: ingest([sparse("long.png", png(60_000))]),
    "pixels a byte": lambda: ingest([jpeg(30_000)]),
    "a TIFF's tile": lambda: ingest([tiff(TileWidth=1 << 16, TileLength=1 << 16)]),
    "a long file that is no image": lambda: ingest([sparse("film.jpg", b"film")]),
    "XML entities": lambda: ingest(voc_with_entities()),
    "a tile": lambda: ingest([PIXELS], tile=1 << 20),
    "a class id": lambda: masks(1, 2_000_000_000).counts(progress=False),
    "a table of counts": lambda: masks(10_000, 99_999).counts(progress=False),
    "an object's class id": lambda: ingest([{"images": PIXELS, "objects": ts.Objects([[0, 0, 1, 1]], [10**9])}]),
    "windows": lambda: ingest([np.zeros((1000, 1000), np.uint8)])[np.zeros(10_000, int)].grid(8, stride=1),
    "draws": lambda: ts.Weighted("area", samples=10**12),
    "a crop": lambda: ts.RandomCrop(1_000_001, pad=True),
    "a factor": lambda: ingest([PIXELS]).downsample(1e7),
}

for name, case in CASES.items():
    try:
        case()
    except Exception as error:
        print(json.dumps([name, f"{type(error).__name__}: {error}"]), flush=True)
