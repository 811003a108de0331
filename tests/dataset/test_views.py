import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilestream as ts
from tests.support.pictures import noise, numbered, store


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    items = ({**item, "labels": "abc"[(i > 59) + (i > 89)], "my note": f"n{i}"} for i, item in enumerate(numbered(100)))
    return store(items, tmp_path_factory.mktemp("views") / "store")


def numbers(view):
    return [int(image[0, 0, 0]) for image in view.images]


def test_fields_and_samples(ds):
    assert ds.fields == ["images", "labels", "my note"] and len(ds) == 100
    assert ds.labels.classes == ["a", "b", "c"] and ds.labels[-1] == 2 and ds["my note"][3:5] == ["n3", "n4"]
    assert ds[61].keys() == {"images", "labels", "my note"} and ds[61]["labels"] == 1
    assert {"images", "labels", "pytorch"} <= set(dir(ds)) and "my note" in ds._ipython_key_completions_()
    with pytest.raises(AttributeError, match=r"no field 'masks'.*my note"):
        _ = ds.masks


def test_views_compose_and_map_to_the_store(ds):
    assert numbers(ds[10:20][::-3]) == ds[10:20][::-3].indices.tolist() == [19, 16, 13, 10]
    assert numbers(ds[[3, 1, 3, -1]][1:]) == [1, 3, 99]
    assert numbers(ds[ds.labels[:] == 2]) == numbers(ds[ds.labels == 2]) == list(range(90, 100))
    assert len(ds[[]]) == len(ds[5:5].images.shapes) == len(ds[5:5].labels[:]) == 0
    assert numbers(pickle.loads(pickle.dumps(ds[[7, 2]]))) == [7, 2]


@pytest.mark.parametrize("key", [100, [0, 100], [True, False], [0.5], (1, 2), None])
def test_bad_selections_are_index_errors(ds, key):
    with pytest.raises(IndexError):
        ds[key]


def test_split_is_disjoint_seeded_and_stratified(ds):
    parts = ds.split(0.7, 0.2, 0.1, seed=1, stratify="labels")
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(100))
    assert [np.bincount(part.labels[:]).tolist() for part in parts] == [[42, 21, 7], [12, 6, 2], [6, 3, 1]]
    first, again, other = (ds.split(80, 20, seed=seed)[1].indices.tolist() for seed in (0, 0, 1))
    assert len(first) == 20 and first == again != other


@pytest.mark.parametrize(
    ("fractions", "stratify"), [((0.8, 0.1), None), ((1,), None), ((1.5, -0.5), None), ((0.5, 0.5), "x")]
)
def test_bad_splits(ds, fractions, stratify):
    with pytest.raises(ValueError, match=r"add up to|cannot group"):
        ds.split(*fractions, stratify=stratify)


def test_concat_matches_classes_by_name(ds, tmp_path):
    items = [{"images": noise(9, 7, 1), "labels": name, "my note": name} for name in "dc"]
    other = store(items, tmp_path / "other")
    both = ts.concat([ds[[0, 95]], other, ds[1:2]])
    assert [both.labels.classes[label] for label in both.labels[:]] == ["a", "c", "d", "c", "a"]
    assert np.array_equal(both.images[2], items[0]["images"].repeat(3, axis=2))
    assert ts.concat([both[[4, 2]], other])["my note"][:] == ["n1", "d", "d", "c"]
    assert sorted(note for b in both.pytorch(2) for note in b["my note"]) == ["c", "d", "n0", "n1", "n95"]
    with pytest.raises(ValueError, match="fields differ"):
        ts.concat([ds, store([noise(8, 8, 3)], tmp_path / "bare")])


def test_windows_are_samples(tmp_path):
    pixels, small = noise(60, 80, 3), noise(30, 40, 3, seed=1)
    ds = store([{"images": pixels, "small_images": small}], tmp_path / "store")
    view = ds.windows([(0, 10, 20, 30, 40), (0, 0, 0, 2, 2)])
    assert view.images.shapes.tolist() == [[30, 40, 3], [2, 2, 3]]
    assert np.array_equal(view.images[0, -5:], pixels[35:40, 20:60])
    assert np.array_equal(view.small_images[0], small[5:20, 10:30])
    assert np.array_equal(view.windows([(0, 2, 4, 6, 8)]).images[0], pixels[12:18, 24:32])
    with pytest.raises(ValueError, match=r"row 1 does not lie inside sample 0, which is 60x80"):
        ds.windows([(0, 0, 0, 2, 2), (0, 50, 0, 12, 2)])


def test_a_grid_covers_every_pixel_and_stitches_back(tmp_path):
    images = [noise(600, 600, 1), noise(100, 1025, 1, seed=1)]
    grid = store(images, tmp_path / "store").grid(512, stride=256)
    assert grid.indices.tolist() == [0] * 4 + [1] * 4
    stitched = [np.full(image.shape, -1) for image in images]
    for batch in grid.pytorch(3, shuffle=False):
        for index, (top, left, height, width), crop in zip(batch["index"], batch["box"], batch["images"], strict=True):
            stitched[grid.indices[index]][top : top + height, left : left + width, 0] = crop[0].numpy()
    assert all(map(np.array_equal, stitched, images))
    with pytest.raises(ValueError, match="would not cover"):
        grid.grid(4, stride=5)


def test_opening_is_one_request_and_shapes_read_no_pixels(s3):
    store(numbered(10), s3)
    s3.proxy.reset()
    ds = ts.open(s3.url, storage_options=s3.options)
    assert s3.proxy.traffic().requests == {"GET": 1}
    assert ds.images.shapes.shape == (10, 3) and "tiles-" not in str(s3.proxy.traffic().log)


def test_ingest_leaves_the_start_method_open(tmp_path):
    code = """if True:
        import multiprocessing, sys, numpy, tilestream
        tilestream.ingest([numpy.zeros((8, 8, 3), "uint8")], sys.argv[1])
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "store"]).split()[-1] == b"None"


def test_reading_imports_neither_torch_nor_numba(ds):
    code = """if True:
        import pickle, sys
        pickle.load(sys.stdin.buffer).images[0]
        print([name for name in ("torch", "numba", "zarr", "s3fs") if name in sys.modules])
    """
    assert subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(ds)).strip() == b"[]"
