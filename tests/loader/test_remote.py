import functools
import http.server
import threading

import numpy as np
import pytest

import tilestream as ts
from tests.support.pictures import jpeg, noise, photo, same, store


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy server's silence would have a request made again, and counted twice."""
    for name in ("SHORTEST", "FIRST"):
        monkeypatch.setattr(f"tilestream._storage.responses.Patience.{name}", 15)


def reopen(place, **options):
    ds = ts.open(place.url, storage_options=place.options, **options)
    if place.proxy:
        place.proxy.reset()
    return ds


def gets(place):
    return place.proxy.traffic(clear=True).requests.get("GET", 0)


def small(count):
    return ({"images": noise(32, 32, 3, seed=i), "labels": i // 100} for i in range(count))


def test_a_crop_of_a_large_photo_is_about_one_small_request(shared, s3):
    store(sorted(shared.glob("photos/aerial/*.jpg"))[:3], s3)
    loader = reopen(s3).pytorch(1, crop=224, shuffle_buffer_mb=0, crops_per_image=25)
    assert len(list(loader)) == 75
    traffic = s3.proxy.traffic()
    assert traffic.requests["GET"] / 75 <= 1.6 and traffic.bytes / 75 <= 0.05 * 3_750_000
    assert loader.stats["requests"] == traffic.requests["GET"]
    assert loader.stats["bytes"] == pytest.approx(traffic.bytes, rel=0.02)  # the proxy counts headers too


def test_small_images_share_requests_and_the_first_batch_waits_for_itself_only(s3):
    count = 25_000  # the order takes 1,365 runs of 16 of these at a time, so this is more than one such window
    store(({"images": image, "labels": i // 100} for i, image in enumerate(noise(count, 32, 32, 3))), s3)
    batches = iter(reopen(s3).pytorch(32))
    first = next(batches)["index"].tolist()
    assert s3.proxy.traffic().bytes < 3 << 20
    assert sorted(first + [i for batch in batches for i in batch["index"].tolist()]) == list(range(count))
    assert gets(s3) <= count / 10


@pytest.mark.parametrize("options", [{"crop": 100}, {"transform": {"images": lambda t: t[:, :99, :99] + 0}}])
def test_an_epoch_under_faults_equals_a_clean_one_from_disk(files, photos, s3, options):
    store(files, s3)
    ds = reopen(s3)
    s3.proxy.fail(503, every=5)
    s3.proxy.fail("cut", every=7)
    options = {"crops_per_image": 10, "fields": ["images"], **options}
    loader = ds.pytorch(4, **options)
    assert same(list(loader), list(photos.pytorch(4, **options))) and loader.stats["retries"] > 0


def test_a_lasting_fault_is_the_services(files, s3, no_backoff):
    ds = store(files, s3)
    s3.proxy.fail(500)
    with pytest.raises(ts.errors.StorageError, match="service"):
        list(ds.pytorch(crop=8))
    with pytest.raises(ts.errors.StorageError, match="service"):
        ts.open(s3.url, storage_options=s3.options)


def test_a_store_on_a_web_server(tmp_path):
    ds = store([jpeg(photo(300, 400, i)) for i in range(3)], tmp_path / "store")
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        served = ts.open(f"http://127.0.0.1:{server.server_port}/store")
        assert same(list(served.pytorch(crop=64)), list(ds.pytorch(crop=64)))
        server.shutdown()


@pytest.fixture(params=["stored bytes", "decoded pixels", "disk"])
def cache(request, tmp_path):
    memory = {"stored bytes": 3, "decoded pixels": 50}.get(request.param)
    return {"memory_cache_mb": memory} if memory else {"disk_cache": tmp_path / "cache"}


@pytest.mark.parametrize(
    "options",
    [{"crop": 64}, {"crop": ts.RandomResizedCrop(64)}, {"transform": {"images": lambda t: t[:, -9:, :9] + 0}}],
)
def test_with_a_cache_the_second_epoch_makes_no_request_and_batches_are_the_same(s3, cache, options):
    plain = store([jpeg(photo(900, 1100, i), 1 + i) for i in range(6)], s3).pytorch(2, **options)
    expected = [list(plain), list(plain)]
    loader = reopen(s3, **cache).pytorch(2, **options)
    assert same(list(loader), expected[0]) and gets(s3) > 0
    assert same(list(loader), expected[1]) and gets(s3) == 0
    assert loader.stats["cache_hits"] > 0 == loader.stats["requests"]


def test_warm_cache_makes_the_first_epoch_free(s3, cache):
    ds = store(small(600), s3)
    cached = reopen(s3, **cache)
    cached.warm_cache(progress=False)
    assert gets(s3) < 20
    batches = list(cached.pytorch(64))
    assert gets(s3) == 0 and same(batches, list(ds.pytorch(64)))
    with pytest.raises(ValueError, match="no cache"):
        ds.warm_cache()


def test_a_disk_cache_serves_the_next_program_and_is_never_stale(s3, tmp_path):
    store(small(50), s3)
    list(reopen(s3, disk_cache=tmp_path).pytorch())
    list(reopen(s3, disk_cache=tmp_path).pytorch())
    assert gets(s3) == 0
    store([noise(32, 32, 3, seed=99)], s3, mode="overwrite")
    assert np.array_equal(reopen(s3, disk_cache=tmp_path).images[0], noise(32, 32, 3, seed=99))


def test_a_damaged_cache_entry_is_fetched_again(place, tmp_path):
    expected = list(store(small(50), place).pytorch())
    list(reopen(place, disk_cache=tmp_path / "cache").pytorch())
    entries = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size > 1000]
    for path in entries:
        path.write_bytes(path.read_bytes()[:-300] + bytes(300))
    assert entries and same(list(reopen(place, disk_cache=tmp_path / "cache").pytorch()), expected)


@pytest.mark.parametrize("kind", ["memory_cache_mb", "disk_cache_mb"])
def test_a_cache_of_half_the_data_gives_about_half_the_hits(s3, tmp_path, kind):
    store((noise(128, 128, 3, seed=i) for i in range(256)), s3)
    folder = {"disk_cache": tmp_path} if kind == "disk_cache_mb" else {}
    loader = reopen(s3, **{kind: 6}, **folder).pytorch(8)
    for _ in range(3):
        list(loader)
    assert 0.4 < loader.stats["bytes"] / (12 << 20) < 0.6


def test_changing_a_batch_does_not_change_the_cache(tmp_path):
    expected = list(store(small(20), tmp_path / "store").pytorch(shuffle=False))
    ds = ts.open(tmp_path / "store", memory_cache_mb=5)
    for options in ({}, {}, {"transform": {"images": lambda image: image.zero_()}}):
        for batch in ds.pytorch(**options):
            batch["images"].zero_()
    ds.images[3][:] = 0
    assert same(list(ds.pytorch(shuffle=False)), expected)
