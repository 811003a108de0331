"""Generated images and small stores."""

import functools
import io
from unittest import mock

import numpy as np
from PIL import Image, ImageFile, ImageOps

import tilestream as ts


def photo(height, width, seed=0):
    """RGB with structure at every scale, as a photo has."""
    return _photo(height, width, seed).copy()


@functools.lru_cache(32)
def _photo(height, width, seed):
    rng = np.random.default_rng(seed)
    total = np.full((height, width, 3), 128, np.float32)
    for cell, strength in ((128, 0.6), (24, 0.35), (5, 0.2), (1, 0.05)):
        coarse = rng.integers(0, 256, (height // cell + 2, width // cell + 2, 3), np.uint8)
        total += strength * (np.asarray(Image.fromarray(coarse).resize((width, height), Image.BILINEAR)) - 128.0)
    return total.clip(0, 255).astype(np.uint8)


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def jpeg(pixels, orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    with mock.patch.object(ImageFile, "MAXBLOCK", 1 << 22):  # a progressive file must fit, also one of noise
        Image.fromarray(pixels).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


def reference(file):
    """Pillow's decode of a path or of bytes, upright, as (height, width, channels)."""
    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
        upright = ImageOps.exif_transpose(image)
        return np.atleast_3d(np.asarray(upright.convert("RGB") if upright.mode == "CMYK" else upright))


def store(source, dest, **options):
    """Ingest quietly to a folder or to a `Place`."""
    if hasattr(dest, "options"):
        return ts.ingest(source, dest.url, storage_options=dest.options, progress=False, **options)
    return ts.ingest(source, dest, progress=False, **options)


def numbered(count, side=8, classes=None):
    """Tiny images that spell their own index, with labels sorted by class."""
    for i in range(count):
        pixels = np.zeros((side, side, 3), np.uint8)
        pixels[:] = (i % 256, i // 256 % 256, i // 65536)
        yield {"images": pixels, "labels": i * (classes or count) // count}


def spelled(images):
    """The indices that a batch of `numbered` images spells."""
    corner = images[:, :, 0, 0].long()
    return (corner[:, 0] + 256 * corner[:, 1] + 65536 * corner[:, 2]).tolist()


def ids_of(red):
    """A mask that follows from an image's red channel."""
    return np.array([0, 5, 15, 255], np.uint8)[np.digitize(red, [100, 128, 156])]


def hwc(tensor):
    return tensor.permute(1, 2, 0).numpy()


def under(pixels, box):
    top, left, height, width = map(int, box)
    return pixels[top : top + height, left : left + width]


def psnr(a, b):
    assert np.shape(a) == np.shape(b)
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-9))


def same(a, b):
    """Whether two batches, or lists of batches, are identical: in types, dtypes, shapes and values."""
    if type(a) is not type(b) or getattr(a, "dtype", None) != getattr(b, "dtype", None):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return np.array_equal(a, b) if hasattr(a, "shape") else a == b
