"""format-1.zarr holds `samples()`, ingested in two calls. It is never written again: every release must read it."""

import hashlib
from pathlib import Path

import numpy as np

import tilestream as ts
from tests.support.pictures import jpeg, psnr

STORE = Path(__file__).with_name("format-1.zarr")


def pattern(height, width, channels):
    y, x, c = np.indices((height, width, channels))
    return (abs((y + 2 * x + 50 * c) % 400 - 200) + x // 40).astype(np.uint8)


def samples():
    pictures = [jpeg(pattern(90, 530, 3), 6, subsampling=2), pattern(20, 520, 1), pattern(9, 7, 3)]
    for i, (picture, size) in enumerate(zip(pictures, [(530, 90), (20, 520), (9, 7)], strict=True)):
        yield {
            "images": picture,
            "masks": pattern(*size, 1)[..., 0] // 64,
            "labels": ["b", "a", "c"][i],
            "caption": "größe" * i,
            "boxes": np.arange(4.0 * i, dtype=np.float32).reshape(i, 4),
            "weight": i / 2,
            "extra": {"n": i},
        }


def test_a_format_1_store_opens_whole():
    ds = ts.open(STORE)
    ds.verify(progress=False)
    assert ds.images.shapes.tolist() == [[530, 90, 3], [20, 520, 3], [9, 7, 3]]
    assert hashlib.sha256(ds.images[0].tobytes()).hexdigest()[:16] == "53f39e427fc495d5"
    for i, (found, expected) in enumerate(zip(ds, samples(), strict=True)):
        assert i == 0 or (found["images"] == expected["images"]).all()
        assert ds.labels.classes[found["labels"]] == expected["labels"]
        assert all(
            np.array_equal(found[key], expected[key]) for key in ("masks", "caption", "boxes", "weight", "extra")
        )


def test_its_overviews_serve_resized_crops():
    ds = ts.open(STORE)[:2].windows([(0, 0, 0, 400, 16), (1, 0, 0, 16, 400)])
    for i, small in enumerate(next(iter(ds.pytorch(crop=ts.Resize(2), shuffle=False)))["images"]):
        means = ds.images[i].reshape(small.shape[1], 8, small.shape[2], 8, 3).mean(axis=(1, 3))
        assert psnr(small.permute(1, 2, 0), means) > 30
