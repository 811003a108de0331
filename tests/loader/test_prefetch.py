"""What is read ahead stays within the buffer."""

import time
import tracemalloc

import numpy as np
import pytest

import tilestream as ts
from tests.support.pictures import noise, store

MB = 1 << 20


def peak_bytes(run):
    """Of Python's and NumPy's own allocations."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def consume(loader):
    return sum(len(batch["index"]) for batch in loader)


def test_a_stalled_consumer_leaves_the_buffer_full_and_no_more(s3):
    store((noise(128, 128, 3, seed=i) for i in range(400)), s3)
    loader = ts.open(s3.url, storage_options=s3.options).pytorch(4, shuffle_buffer_mb=4)
    batches, sample = iter(loader), 128 * 128 * 3
    consumed = sum(len(next(batches)["index"]) for _ in range(20)) * sample
    while loader.stats["bytes"] < consumed + 3 * MB:
        time.sleep(0.01)
    time.sleep(0.3)
    assert loader.stats["bytes"] < consumed + 4 * MB
    assert consume(batches) == 320 and 0.5 < loader.stats["buffer_fill"] <= 1


def test_several_labels_become_multi_hot_only_in_their_batch(tmp_path):
    count = 3000
    ds = store(({"images": noise(2, 2), "labels": [f"c{i}", f"c{i // 2}"]} for i in range(count)), tmp_path / "store")
    loader = ds.pytorch(16, num_workers=1)
    assert peak_bytes(lambda: consume(loader)) < count * count * 8 / 8


def test_crops_of_an_image_that_is_not_cached_yet_share_one_read_of_it(tmp_path):
    store([pixels := noise(1000, 1000, 3)], tmp_path / "store")
    loader = ts.open(tmp_path / "store", memory_cache_mb=10).grid(100).pytorch(50, num_workers=0)
    assert peak_bytes(lambda: consume(loader)) < 6 * pixels.nbytes and loader.stats["bytes"] < 2.5 * pixels.nbytes


def test_a_whole_column_is_not_held_many_times_while_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("tilestream._dataset.columns._CACHE_BYTES", 0)
    ds = store(np.zeros((1000, 2, 2, 3), np.uint8), tmp_path / "store")
    ds = ds.update({"embedding": np.zeros((1000, 25_000), np.float32)}, progress=False)
    assert peak_bytes(lambda: ds.embedding[:]) < 2.5 * 100e6


def test_a_grid_takes_little_more_memory_to_make_than_to_keep(tmp_path):
    ds = store([np.zeros((600, 700), np.uint8)], tmp_path / "store")
    assert peak_bytes(lambda: ds.grid(64, 2)) < 100 * len(ds.grid(64, 2))


@pytest.mark.parametrize("count", [5000, 40_000])
def test_small_samples_take_few_requests(tmp_path, count):
    loader = store(np.zeros((count, 2, 2, 3), np.uint8), tmp_path / "store").pytorch(64)
    assert consume(loader) == count and loader.stats["requests"] <= 0.15 * count


def test_a_cache_is_filled_with_each_image_once_however_many_crops_it_has(tmp_path):
    store([np.zeros((1024, 1024), np.uint8)], tmp_path / "store", tile=16)
    ds = ts.open(tmp_path / "store", disk_cache=tmp_path / "cache")
    assert peak_bytes(lambda: consume(ds.pytorch(crop=8, crops_per_image=1024, num_workers=0))) < 20 * MB
