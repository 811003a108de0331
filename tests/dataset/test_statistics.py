"""`mean_std`, and the classes of masks."""

import numpy as np
import pytest

import tilestream as ts
from tests.ingest.support import assert_same_value
from tests.support.pictures import jpeg, noise, photo, store
from tilestream._format import class_index


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("tilestream._dataset.pixels._BLOCK_BYTES", 3000)


@pytest.mark.parametrize("kind", ["jpeg", "uint16", "float64"])
def test_mean_and_std_are_those_of_all_pixels(kind, tmp_path):
    arrays = [photo(height, 70, height) for height in (9, 40, 130)]
    source = [jpeg(array, 6) if kind == "jpeg" else array.astype(kind) * 100 for array in arrays]
    if kind == "float64":
        source = [array + 1e12 for array in source]
        source[1][:20, :, 0] = np.nan
    ds = store(source, tmp_path / "store")
    for view in (ds, ds[[2, 0, 2]], ds.grid(8)[::7]):
        pixels = np.concatenate([image.reshape(-1, 3) for image in view.images])
        mean, std = view.images.mean_std(progress=False)
        np.testing.assert_allclose([mean, std], [np.nanmean(pixels, axis=0), np.nanstd(pixels, axis=0)], 1e-7)
    with pytest.raises(ValueError, match="empty"):
        ds[:0].images.mean_std()


def masked(masks, folder, **options):
    return store([{"images": noise(*mask.shape), "masks": mask} for mask in masks], folder, **options)


def test_counts_come_from_the_index_and_agree_between_views(tmp_path):
    masks = [noise(170, 145) // 100, np.zeros((130, 130), np.uint8), np.full((40, 500), 4, np.uint8)]
    ds = masked(masks, tmp_path / "store")
    windows = ds.grid(32)
    expected = np.array([np.bincount(mask.ravel(), minlength=5) for mask in windows.masks])
    assert_same_value(windows.masks.counts(progress=False), expected)
    for shard in tmp_path.glob("store/tiles-*/*/c.*"):
        shard.unlink()
    ds = ts.open(tmp_path / "store")[[1, 0]]
    assert ds.masks.classes == list("01234")
    assert_same_value(ds.masks.counts(), np.array([np.bincount(masks[i].ravel(), minlength=5) for i in (1, 0)]))


def test_named_classes(tmp_path):
    mask = np.array([[0, 1, 255, 1]], np.uint8)
    ds = masked([mask], tmp_path / "store", classes=["ground", "road", "car"])
    assert ds.masks.counts().tolist() == [[1, 2, 0]]
    ds = ds.update({"predicted_masks": [mask % 6], "labels": ["town"]}, progress=False)
    assert ds.masks.classes == ds.predicted_masks.classes == ["ground", "road", "car"] and ds.labels.classes == ["town"]
    with pytest.warns(UserWarning, match=r"its ids \[3\] are not counted"):
        ds.predicted_masks.counts()
    ds = ds.update({"predicted_masks": [mask % 6]}, classes=list("abcd"), progress=False)
    copy = store(ds, tmp_path / "copy")
    assert (copy.masks.classes, copy.predicted_masks.classes) == (["ground", "road", "car"], list("abcd"))


def test_names_wait_for_masks_and_must_agree_between_stores(tmp_path):
    ds = store([noise(4, 4)], tmp_path / "late", classes=["ground", "road"])
    ds = store(ds, tmp_path / "copy").update({"masks": [noise(4, 4) % 2]}, progress=False)
    assert ds.masks.classes == ["ground", "road"]
    with pytest.raises(ValueError, match="the ids in 'masks' stand for"):
        ts.concat([ds, masked([noise(4, 4) % 2], tmp_path / "other", classes=["road", "ground"])])


@pytest.mark.parametrize("limit", [1 << 16, 40, 3])
@pytest.mark.parametrize("size", [(1, 1), (33, 64), (1030, 1100)])
def test_the_index_lists_a_pixel_of_each_class_in_each_cell(size, limit, monkeypatch):
    monkeypatch.setattr(class_index, "_MOST_POSITIONS", limit)
    mask = (photo(*size)[..., :1] // 16).astype(np.int16) - 8
    mask[-1, -1] = 300
    counts, positions = class_index.index_classes(lambda y0, x0, y1, x1: mask[y0:y1, x0:x1], *size)
    ids, pixels = np.unique(mask, return_counts=True)
    if len(ids) > limit:
        assert counts.shape == positions.shape == (0, 3)
        return
    assert counts[:, :2].tolist() == np.column_stack([ids, pixels]).tolist() and len(positions) <= limit
    assert np.array_equal(mask[positions[:, 0], positions[:, 1], 0], ids.repeat(counts[:, 2])) and counts[:, 2].all()
    side = class_index.cell_side(*size)
    for y, x, own in positions.tolist():
        assert (mask[y - y % side :, x - x % side :][:side, :side] == mask[y, x]).sum() == own
    assert limit < 100 or positions[:, 2].sum() == mask.size
