import csv
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.pictures import noise

IDS = np.arange(3, dtype=np.uint8).repeat(48).reshape(12, 12)
_numbers = count()


def save(name, pixels=None):
    """By default a picture like no other."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(12, 12, 3, seed=next(_numbers)) if pixels is None else pixels).save(name)
    return name


def table(name, **columns):
    """A CSV with new pictures, unless it is given a column "image"."""
    rows = len(next(iter(columns.values())))
    columns = {"image": columns.get("image") or [save(f"{name}-{row}.png") for row in range(rows)], **columns}
    with open(f"{name}.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return f"{name}.csv"


def sample(**fields):
    return {"images": noise(12, 12, 3), **fields}


def names(field):
    """Each sample's class, or that of each row of its mask."""
    return [np.array(field.classes)[own if np.ndim(own) == 0 else own[::4, 0]].tolist() for own in field]
