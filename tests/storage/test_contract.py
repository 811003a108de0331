"""What every store promises, on disk, on S3, in fsspec's memory and behind caches."""

import asyncio
import pickle
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilestream._storage import open_store
from tilestream._storage.caches.cached import with_caches
from tilestream._storage.scope import Scope
from tilestream.errors import ConflictError, CorruptError, MissingError

DATA = random.Random(0).randbytes(600_000)


@pytest.fixture(params=["disk", "s3", "fsspec", "cached"])
def store(request, tmp_path):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return open_store(s3.url, s3.options)
    if request.param == "fsspec":
        return open_store(f"memory://{uuid.uuid4().hex}")
    store = open_store(tmp_path / "store")
    if request.param == "cached":
        store = with_caches(store, memory_bytes=300_000, disk_folder=tmp_path, disk_bytes=10**7, own_prefixes=[])
    return store


def test_ranges_come_back_in_order(store):
    objects = {"p/a": DATA, "p/c/0/1": DATA[::-1]}
    for key, data in objects.items():
        store.write(key, data)
    rng = random.Random(1)
    ranges = [(rng.choice(list(objects)), rng.randrange(500_000), rng.randrange(9000)) for _ in range(60)]
    ranges += [("p/a", 0, len(DATA)), ("p/a", len(DATA) - 1, 1), ("p/a", 5, 0)]
    assert store.read_ranges(ranges) == [objects[key][start : start + length] for key, start, length in ranges]
    assert store.read_ranges([]) == store.read_objects([]) == []


@pytest.mark.parametrize("key", ["p/plain", "p/a b+c%20&=~é(1)"])
def test_whole_objects(store, key):
    store.write(key, DATA)
    store.write("p/empty", b"")
    for _ in range(2):
        assert store.read_objects([key, "p/empty", key]) == [DATA, b"", DATA]


def test_a_range_past_the_end(store):
    store.write("p/a", b"0123456789")
    assert store.read_up_to([("p/a", 8, 5), ("p/a", 10, 5), ("p/a", 10**6, 5)]) == [b"89", b"", b""]
    for start in (8, 10):
        with pytest.raises(CorruptError, match="p/a is truncated"):
            store.read_ranges([("p/a", start, 5)])


def test_a_missing_object_is_named(store):
    store.write("p/a", b"here")
    with pytest.raises(MissingError, match="p/lost does not exist"):
        store.read_ranges([("p/a", 0, 1), ("p/lost", 0, 1)])
    with pytest.raises(MissingError, match="p/lost does not exist"):
        store.read_objects(["p/lost"])
    assert store.read_versioned("p/lost") is None


def test_swap_needs_the_current_version(store):
    store.swap("root", b"one", None)
    data, first = store.read_versioned("root")
    assert data == b"one"
    for same_or_not in (b"one", b"other"):
        with pytest.raises(ConflictError, match="root"):
            store.swap("root", same_or_not, None)
    store.swap("root", b"two", first)
    with pytest.raises(ConflictError):
        store.swap("root", b"three", first)
    with pytest.raises(ConflictError):
        store.swap("absent", b"three", first)
    assert store.read_versioned("root")[0] == b"two"
    assert store.children() == ["root"]


def test_of_racing_writers_one_wins(store):
    """The first race is to create the object, and the others to replace it. Long writes widen a race."""
    start, version = threading.Barrier(8, timeout=60), None

    def commit(data):
        start.wait()
        try:
            store.swap("root", data, version)
        except ConflictError:
            return None
        return data

    with ThreadPoolExecutor(8) as pool:
        for race in range(5):
            winners = list(filter(None, pool.map(commit, [DATA + bytes([race, i]) for i in range(8)])))
            data, version = store.read_versioned("root")
            assert len(winners) == 1 and winners[0] == data


def test_listing_and_deleting(store):
    assert store.children() == []
    for key in ("top", "a/1", "a/b/2", "ab/3"):
        store.write(key, b"x")
    assert store.children() == ["a", "ab", "top"]
    assert store.children("a") == store.children("a/") == ["1", "b"]
    assert store.children("nothing") == store.children("top") == []
    for _ in range(2):
        store.delete_tree("a")
        assert store.children() == ["ab", "top"]
    store.delete_tree("")
    assert store.children() == []


def test_deleting_objects(store):
    for key in ("a/1", "a/10", "a/2"):
        store.write(key, b"x")
    for keys in (["a/1", "a/2"], ["a/1", "b/1"], []):
        store.delete(keys)
        assert store.children("a") == ["10"]


def test_reads_are_counted(store):
    store.write("p/a", b"0123456789")
    scope = Scope()
    with scope.entered():
        store.read_objects(["p/a"])
    assert (scope.counts()["requests"], scope.counts()["bytes"]) == (1, 10)


def test_pickled_and_inside_a_running_loop(store):
    store.write("p/a", b"0123456789")
    store.read_objects(["p/a"])

    async def cell():
        return pickle.loads(pickle.dumps(store)).read_ranges([("p/a", 2, 3)])

    assert asyncio.run(cell()) == [b"234"]
