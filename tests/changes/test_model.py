"""Random sequences of changes, against a list of dicts."""

import os
from dataclasses import dataclass

import numpy as np
import pytest

import tilestream as ts
from tests.changes.support import needed, objects, shards, update
from tests.ingest.support import assert_same_value
from tests.support.pictures import jpeg, noise, reference, store

pytestmark = pytest.mark.usefixtures("small_pieces")

FIELDS = ["masks", "labels", "weight", "caption", "boxes", "embedding", "extra", "depth_images"]
STEPS = {"append": 2, "append_new": 1, "some": 5, "all": 2, "drop_field": 1, "keep": 3, "copy": 1, "repack": 1}


@dataclass
class Value:
    given: object
    expected: object


class Model:
    def __init__(self, seed, folder):
        self.rng, self.folder, self.stores, self.paths = np.random.default_rng(seed), folder, 0, 0
        self.fields = ["images", "paths", *(name for name in FIELDS if self.rng.random() < 0.6)]
        self.rows, self.url = self.new_rows(20), folder / "0.zarr"
        self.ds = store(self.as_items(self.rows), self.url, tile=16)

    def value(self, name, row):
        rng = self.rng
        size = row["images"].expected.shape[:2] if "images" in row else 2 * rng.integers(3, 20, 2)
        seed = int(rng.integers(1 << 30))
        if name == "images" and rng.random() < 0.4:
            turn = int(rng.integers(1, 9))
            file = jpeg(noise(*(size[::-1] if turn > 4 else size), 3, seed=seed), turn)
            return Value(file, reference(file))
        self.paths += 1
        made = {
            "images": lambda: noise(*size, 3, seed=seed),
            "masks": lambda: noise(*size, seed=seed) // 64,
            "depth_images": lambda: noise(size[0] // 2, size[1] // 2, 1, seed=seed, dtype=np.float32),
            "paths": lambda: f"{self.paths}.png",
            "labels": lambda: f"class {rng.integers(6)}",
            "weight": lambda: np.float32(rng.random()),
            "caption": lambda: "ü" * int(rng.integers(40)),
            "boxes": lambda: rng.random((rng.integers(1, 4), 4), np.float32),
            "embedding": lambda: rng.integers(99, size=5).astype(np.int16),
            "extra": lambda: {"n": seed},
        }[name]()
        return Value(made, made)

    def new_rows(self, count):
        rows = [{} for _ in range(count)]
        for row in rows:
            for name in self.fields:
                row[name] = self.value(name, row)
        return rows

    def as_items(self, rows):
        return [{name: row[name].given for name in self.fields} for row in rows]

    def choose(self, repeats=False):
        """Positions: a stretch, most in order, or some in any order."""
        rng, count = self.rng, len(self.rows)
        start = int(rng.integers(count))
        return [
            list(range(start, int(rng.integers(start, count)) + 1)),
            sorted({start, *np.flatnonzero(rng.random(count) < 0.85).tolist()}),
            rng.choice(count, rng.integers(1, count + 1), replace=repeats).tolist(),
            [start],
        ][rng.choice(4, p=[0.2, 0.5, 0.25, 0.05] if repeats else None)]

    def append(self):
        rows = self.new_rows(int(self.rng.integers(1, 12)))
        self.ds, self.rows = store(self.as_items(rows), self.url, mode="append"), self.rows + rows

    def append_new(self):
        rows = self.new_rows(int(self.rng.integers(1, 5)))
        self.ds, self.rows = store(self.as_items(self.rows[:3] + rows), self.url, mode="append_new"), self.rows + rows

    def change(self, positions, names):
        for position in positions:
            self.rows[position] = self.rows[position] | {n: self.value(n, self.rows[position]) for n in names}
        values = {name: [self.rows[position][name].given for position in positions] for name in names}
        self.ds = update(self.ds[positions], {n: iter(v) if self.rng.random() < 0.5 else v for n, v in values.items()})

    def some(self):
        # Boxes are left out: where all happen to have one shape, a column refuses another.
        names = [name for name in self.fields if name not in ("paths", "boxes")]
        self.change(self.choose(), self.rng.choice(names, min(2, len(names)), replace=False).tolist())

    def all(self):
        name = str(self.rng.choice(["images", *FIELDS]))
        self.fields += [] if name in self.fields else [name]
        count = len(self.rows)
        self.change((self.rng.permutation(count) if self.rng.random() < 0.3 else np.arange(count)).tolist(), [name])

    def drop_field(self):
        if len(self.fields) > 2:
            self.ds = update(self.ds, {self.fields.pop(int(self.rng.integers(2, len(self.fields)))): None})
        else:
            self.all()

    def keep(self):
        positions, before = self.choose(repeats=True), shards(self.url)
        self.ds, self.rows = store(self.ds[positions], self.url, mode="overwrite"), [self.rows[p] for p in positions]
        assert shards(self.url).items() <= before.items()

    def copy(self):
        positions, self.stores = self.choose(repeats=True), self.stores + 1
        self.url = self.folder / f"{self.stores}.zarr"
        self.ds, self.rows = store(self.ds[positions], self.url), [self.rows[p] for p in positions]

    def repack(self):
        self.ds = store(self.ds, self.url, mode="overwrite")


def read_all(ds, name):
    """Images in one call, since one for each would take most of the test's time."""
    if name not in ds._view.catalog.images:
        return ds[name]
    positions = np.arange(len(ds))
    images = ds._view.read(name, positions, ds._view.boxes(name, positions))
    return [image[..., 0] for image in images] if name == "masks" else images


def check(ds, rows, fields):
    assert (len(ds), sorted(ds.fields)) == (len(rows), sorted(fields))
    for name in fields:
        for found, row in zip(read_all(ds, name), rows, strict=True):
            assert_same_value(ds.labels.classes[found] if name == "labels" else found, row[name].expected)
    sizes = np.array([row["images"].expected.shape[:2] for row in rows])
    assert np.array_equal(ds._view.size_range(), [sizes.min(axis=0), sizes.max(axis=0)])
    if "masks" in fields:
        counts = [np.bincount(row["masks"].expected.ravel(), minlength=len(ds.masks.classes)) for row in rows]
        assert np.array_equal(ds.masks.counts(progress=False), counts)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_ROUNDS", 6))))
def test_a_store_follows_the_model(seed, tmp_path):
    model = Model(seed, tmp_path)
    for step in model.rng.choice(list(STEPS), 16, p=np.array(list(STEPS.values())) / sum(STEPS.values())):
        url, rows, fields, before = model.url, list(model.rows), list(model.fields), ts.open(model.url)
        getattr(model, step)()
        if model.rng.random() < 0.3:
            model.ds = ts.open(model.url, memory_cache_mb=8, disk_cache=tmp_path / "cache")
        check(model.ds, model.rows, model.fields)
        check(before, rows, fields)
        # Nothing is kept but what this commit and the one before it need, and the list of the difference.
        listed = model.ds._view.catalog.members[0].manifest.retired.keys
        found = {key for key in objects(model.url) if not listed or key.split("/")[0] not in listed.values.path}
        assert found == needed(model.ds) | (needed(before) if url == model.url else set())
    model.ds.verify(progress=False)
