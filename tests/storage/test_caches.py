import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilestream._storage import open_store
from tilestream._storage.caches.blocks import BLOCK
from tilestream._storage.caches.cached import with_caches
from tilestream._storage.scope import Scope
from tilestream.errors import AccessError, CorruptError, MissingError

SIZE = 16 * BLOCK - 1000
DATA = random.Random(0).randbytes(SIZE)
HOLDS_ONE = 16 * (BLOCK + 4096)
either = pytest.mark.parametrize("kind", ["memory", "disk"])


@pytest.fixture
def source(tmp_path):
    store = open_store(tmp_path / "store")
    store.write("p/a", DATA)
    return store


@pytest.fixture
def cached(source, tmp_path):
    def make(kind, size=HOLDS_ONE, own="p", store=source):
        return with_caches(
            store,
            memory_bytes=0 if kind == "disk" else size,
            disk_folder=None if kind == "memory" else tmp_path / "cache",
            disk_bytes=size,
            own_prefixes=[own],
        )

    return make


def counted(function, *args):
    scope = Scope()
    with scope.entered():
        function(*args)
    return {"requests": 0, "bytes": 0, **scope.counts()}


def epoch(store, seed=0, key="p/a"):
    starts = list(range(0, SIZE - 20_000, 20_000))
    random.Random(seed).shuffle(starts)
    for start in starts:
        assert store.read_ranges([(key, start, 20_000)]) == [DATA[start : start + 20_000]]


def entries(tmp_path):
    return sorted((tmp_path / "cache").glob("*/*/*"))


def test_no_cache_no_wrapper(source):
    assert with_caches(source, memory_bytes=0, disk_folder=None, disk_bytes=None, own_prefixes=[]) is source


@pytest.mark.parametrize("kind", ["memory", "disk", "both"])
def test_each_byte_is_fetched_once(cached, kind):
    store = cached(kind)
    assert counted(epoch, store)["bytes"] == SIZE
    second = counted(epoch, store, 1)
    assert second["requests"] == second["cache_misses"] == 0 < second["cache_hits"]


@either
def test_half_a_cache_gives_half_the_hits_and_fetches_no_more_blocks(cached, kind):
    store = cached(kind, HOLDS_ONE // 2 + 50_000)
    epoch(store)
    assert store.room() == 0
    counts = counted(epoch, store, 1)
    assert 0.42 < counts["cache_hits"] / (counts["cache_hits"] + counts["cache_misses"]) < 0.55
    absent = [n for n in range(16) if counted(store.read_ranges, [("p/a", n * BLOCK, 1)])["requests"]]
    read = (SIZE - 1) // 20_000 * 20_000  # an epoch reads each byte up to here once
    assert counts["bytes"] == sum(min((n + 1) * BLOCK, read) - n * BLOCK for n in absent)


@either
def test_fill_makes_large_reads_and_skips_what_is_held(cached, kind):
    store = cached(kind, 2 * HOLDS_ONE)
    store.read_ranges([("p/a", 3 * BLOCK, 1)])
    counts = counted(store.fill, [("p/a", start, 1000) for start in range(0, SIZE, 1000)])
    assert (counts["requests"], counts["bytes"]) == (2, SIZE - BLOCK)
    assert counted(epoch, store)["requests"] == 0


@either
def test_fill_stops_when_full(cached, kind):
    assert counted(cached(kind, 3 * BLOCK + 50_000).fill, [("p/a", 0, SIZE)])["bytes"] <= 4 * BLOCK


@either
def test_concurrent_misses_share_a_fetch(s3, filled, data, cached, kind):
    store = cached(kind, store=filled)
    s3.proxy.delay(0.05)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda i: store.read_ranges([("p/a", i, 1)])[0][0], range(8))) == list(data[:8])
        assert list(pool.map(store.read_objects, [["p/a"]] * 8)) == [[data]] * 8
    assert len(s3.proxy.traffic().log) == 2


@either
def test_a_failed_fetch_holds_nobody_up(cached, source, kind):
    store = cached(kind)
    with pytest.raises(MissingError):
        store.read_ranges([("p/late", 0, 4)])
    source.write("p/late", b"here")
    assert store.read_ranges([("p/late", 0, 4)]) == [b"here"]


@pytest.mark.parametrize("kind", ["memory", "disk", "both"])
def test_forget(cached, source, kind):
    store = cached(kind)
    for content in (b"damaged", b"mended!"):
        source.write("p/b", content)
        for _ in range(2):
            assert store.read_objects(["p/b"]) == store.read_ranges([("p/b", 0, 7)]) == [content]
        store.forget("p/b")


@either
def test_an_object_read_while_it_was_being_copied(cached, source, kind):
    store = cached(kind)
    source.write("p/b", DATA[:100])
    with pytest.raises(CorruptError):
        store.read_ranges([("p/b", 50, 100)])
    source.write("p/b", DATA)
    assert store.read_ranges([("p/b", 50, BLOCK)]) == [DATA[50 : 50 + BLOCK]]


def test_the_disk_cache_outlives_a_run_and_feeds_memory(cached, tmp_path):
    epoch(cached("disk"))
    store = cached("both")
    assert counted(epoch, store)["requests"] == 0
    shutil.rmtree(tmp_path / "cache")
    assert counted(epoch, store)["requests"] == 0


@pytest.mark.parametrize("damage", ["deleted", "truncated", "foreign", "folder gone", "ledger gone"])
def test_a_damaged_entry_is_fetched_again(cached, tmp_path, damage):
    store = cached("disk")
    epoch(store)
    first, second, *_ = entries(tmp_path)
    {
        "deleted": first.unlink,
        "truncated": lambda: os.truncate(first, 1000),
        "foreign": lambda: shutil.copy(second, first),
        "folder gone": lambda: shutil.rmtree(tmp_path / "cache"),
        "ledger gone": (first.parent.parent / "ledger").unlink,
    }[damage]()
    epoch(store)
    assert counted(epoch, store)["requests"] == 0


def test_reads_go_on_when_the_disk_is_full(cached, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = cached("disk")
    monkeypatch.setattr(os, "pwrite", full)
    for store in (before, cached("disk"), cached("memory")):
        assert counted(epoch, store)["bytes"] < SIZE + 2 * BLOCK
    assert entries(tmp_path) == []


def test_only_unused_entries_of_other_datasets_are_evicted(cached, source):
    source.write("q/a", DATA)
    old = cached("disk")
    epoch(old)
    new = cached("disk", own="q")
    old.read_ranges([("p/a", 0, 4 * BLOCK)])
    epoch(new, key="q/a")
    assert counted(old.read_ranges, [("p/a", 0, 4 * BLOCK)])["requests"] == 0
    assert counted(epoch, new, 1, "q/a")["cache_hits"] > 130  # of 208


def test_own_entries_stay_from_run_to_run(cached, tmp_path):
    epoch(cached("disk", HOLDS_ONE // 2))
    held = entries(tmp_path)
    epoch(cached("disk", HOLDS_ONE // 2), seed=1)
    assert entries(tmp_path) == held


def test_a_lower_limit_trims_and_spares_other_files(cached, tmp_path):
    epoch(cached("disk"))
    folder = entries(tmp_path)[0].parent
    others = [place / "notes.txt" for place in (folder, folder.parent, folder.parent.parent)]
    for other in others:
        other.write_text("mine")
    cached("disk", 3 * BLOCK + 50_000)
    assert len(entries(tmp_path)) == 3 + 1
    cached("disk", 1)
    assert entries(tmp_path) == others[:1]
    assert all(other.exists() for other in others)


def test_the_default_limit_is_half_the_free_space(cached, tmp_path):
    assert cached("disk", None).room() == pytest.approx(shutil.disk_usage(tmp_path).free / 2, rel=0.2)


def test_a_folder_that_cannot_be_used_is_named(cached, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(AccessError, match=r"disk_cache=.*cannot be used"):
        cached("disk")
