"""The staged delays are far longer than the work beside them, so a slow machine gives the same verdicts."""

import json
import time

import pytest

from tests.support.pictures import jpeg, noise, numbered, photo, store
from tilestream._storage.local import LocalStore


def slow(sample):
    time.sleep(0.03)
    return sample


def test_a_slow_network(s3):
    loader = store(numbered(40), s3).pytorch(8)
    s3.proxy.delay(0.2)
    list(loader)
    assert loader.stats.bottleneck == "fetch" and "network" in loader.stats.verdict


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_slow_transform(place, num_workers):
    loader = store(numbered(40), place).pytorch(4, transform=slow, num_workers=num_workers)
    list(loader)
    assert loader.stats.bottleneck == "transform" and "Your transform is the bottleneck" in str(loader.stats)


def test_a_slow_model(tiny):
    loader = tiny.pytorch(20)
    assert "Too few batches" in str(loader.stats)
    for _ in loader:
        time.sleep(0.2)
    assert loader.stats.bottleneck == "model" and "model" in loader.stats.verdict
    figures = json.loads(json.dumps(loader.stats.as_dict()))
    assert figures == dict(loader.stats) and figures["samples"] == 100 and figures["wait_share"] < 0.1
    assert figures["bytes"] > 0 and figures["requests"] > 0 and figures["first_batch_seconds"] > 0


def test_a_transform_that_reads_whole_images(tmp_path):
    ds = store([jpeg(photo(1000, 1200))], tmp_path / "store")
    loader = ds.pytorch(2, crops_per_image=16, transform={"images": lambda t: t[:, :9, :9] / t.amax()})
    with pytest.warns(UserWarning, match="whole"):
        list(loader)
    assert "transform reads whole images; pass crop=" in loader.stats.verdict


def test_a_slow_mount_is_noticed_and_read_ahead(tmp_path, monkeypatch):
    ds = store([noise(300, 300, 3, seed=i) for i in range(8)], tmp_path / "store")
    loader = ds.pytorch(4, crop=200, crops_per_image=80)
    list(loader)
    assert loader.stats["buffer_fill"] == 0
    loader.close()  # so that new workers get the slow reads
    read = LocalStore.read_up_to
    monkeypatch.setattr(LocalStore, "read_up_to", lambda own, some: time.sleep(0.01 * len(some)) or read(own, some))
    list(loader)
    assert loader.stats["buffer_fill"] > 0


def test_a_slow_crop_function_is_not_taken_for_a_slow_disk(tiny):
    loader = tiny.pytorch(10, crop=lambda *_: time.sleep(0.005) or (0, 0, 4, 4))
    list(loader)
    assert loader.stats.bottleneck == "transform" and "Your crop function" in loader.stats.verdict
