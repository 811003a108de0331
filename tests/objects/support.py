"""Images whose three objects are each painted in one channel, so that pixels say where a box belongs."""

import numpy as np
from PIL import Image

import tilestream as ts

NAMES = ["red", "green", "blue"]


def painted(seed, height=None, width=None, step=1):
    """Pixels, and a box for each channel in a random order. Boxes lie on multiples of `step`."""
    rng = np.random.default_rng(seed)
    height, width = height or int(rng.integers(130, 300)), width or int(rng.integers(130, 300))
    pixels, labels, boxes = np.zeros((height, width, 3), np.uint8), rng.permutation(3), []
    for label in labels:
        h, w = rng.integers(16, 100, 2) // step * step
        y, x = (rng.integers(0, room + 1) // step * step for room in (height - h, width - w))
        pixels[y : y + h, x : x + w, label] = 255
        boxes.append([x, y, x + w, y + h])
    return pixels, np.array(boxes, np.float32), labels


def sample(seed, **options):
    pixels, boxes, labels = painted(seed, **options)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return {"images": pixels, "objects": ts.Objects(boxes, labels, channel=labels, whole_area=areas)}


def store(folder, count=8, **options):
    return ts.ingest((sample(seed, **options) for seed in range(count)), folder, classes=NAMES, tile=64, progress=False)


def extent(channel):
    """The box around what is more than half painted, or None."""
    rows, columns = (np.flatnonzero(channel.max(axis=axis) > 127) for axis in (1, 0))
    return [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else None


def check(pixels, objects, tolerance=0.0, scale=None):
    """Channels last. `scale` is the delivered area of one stored pixel. Returns the number of boxes that are cut."""
    pixels, objects = np.asarray(pixels), {key: np.asarray(own) for key, own in objects.items()}
    boxes, labels = objects["boxes"], objects["labels"]
    assert (boxes.dtype, labels.dtype, boxes.shape) == (np.float32, np.int64, (len(labels), 4))
    assert objects["channel"].tolist() == labels.tolist()
    assert (boxes >= 0).all() and (boxes[:, 2:] <= pixels.shape[1::-1]).all() and (boxes[:, 2:] > boxes[:, :2]).all()
    by_label = dict(zip(labels.tolist(), boxes, strict=True))
    for channel in range(3):
        found, said = extent(pixels[..., channel]), by_label.get(channel)
        if found is not None and said is not None:
            assert np.abs(said - found).max() <= tolerance + 1e-3, (said, found)
        elif found is not None or said is not None:  # only a sliver may be lost in resampling
            x0, y0, x1, y1 = found or said
            assert min(x1 - x0, y1 - y0) <= tolerance, (said, found)
    visibility = objects.get("visibility", np.ones(len(boxes)))
    assert ((visibility > 0) & (visibility <= 1 + 1e-5)).all()
    if scale is not None:
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        np.testing.assert_allclose(visibility, areas / scale / objects["whole_area"], atol=1e-3)
    return int((visibility < 0.99).sum())


def pairs(loader):
    """The pixels and objects of each sample of a pass."""
    with loader:
        for batch in loader:
            for image, objects in zip(batch["images"], batch["objects"], strict=True):
                yield image.permute(1, 2, 0), objects


def picture(path, height=60, width=80, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (height, width, 3), np.uint8)).save(path, **options)


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def listing(ds, field="objects"):
    """For each file's name, its (class name, x0, y0, x1, y1)."""
    names = ds[field].classes
    return {
        path.rpartition("/")[2]: [
            (names[label], *box) for label, box in zip(own["labels"], own["boxes"].round(2).tolist(), strict=True)
        ]
        for path, own in zip(ds.paths, ds[field], strict=True)
    }
