"""Forks, spawns, open files and exit. Each runs as a script, where a warning or a stray message fails the test."""

import json
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import gc, json, multiprocessing, os, pickle, psutil, resource, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
from tilestream._storage import open_store
from tilestream._storage.caches.cached import with_caches
from tilestream._storage.scope import Scope

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
url, options, folder = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]

def read(store, count=20):
    scope = Scope()
    with scope.entered():
        assert store.read_ranges([("p/a", i, 3) for i in range(count)]) == [b"xxx"] * count
    return scope.counts().get("requests", 0)

def read_without_requests(store):
    assert read(store) == 0

def in_worker(method, function, *args):
    worker = multiprocessing.get_context(method).Process(target=function, args=args)
    worker.start()
    worker.join()
    assert worker.exitcode == 0

if __name__ == "__main__":
    store = open_store(url, options)
    store.write("p/a", b"x" * 1000)
"""


@pytest.fixture
def script(s3, tmp_path):
    def run(body, url=s3.url, options=s3.options):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
        command = [sys.executable, "-W", "error", tmp_path / "script.py", url, json.dumps(options), tmp_path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr

    return run


def test_forked_children_leave_the_parents_reads_alone(s3, script):
    s3.proxy.delay(0.01)
    script("""
        read(store)
        done, counts = threading.Event(), []

        def keep_reading():
            while not done.is_set():
                counts.append(read(store))

        reader = threading.Thread(target=keep_reading)
        reader.start()
        for reads in (True, False):
            if not (child := os.fork()):
                if reads:
                    read(store)
                del store
                gc.collect()
                sys.exit()  # unlike a multiprocessing worker's exit, this runs every finaliser
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        reader.join()
        assert read(store) == 20 and store.children() == ["p"]
    """)


def test_a_spawned_worker_reads(script):
    script("read(store); in_worker('spawn', read, store)")


def test_sockets_and_threads_are_bounded(s3, script):
    s3.proxy.delay(0.01)
    script("""
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: read(store, 60), range(16)))
        held = psutil.Process().num_fds(), threading.active_count()
        for _ in range(20):
            assert read(open_store(url, options), 1) == read(pickle.loads(pickle.dumps(store)), 1) == 1
        assert psutil.Process().num_fds() <= held[0] < 128 and threading.active_count() <= held[1]
        sys.modules["tilestream._storage.clients"]._KEPT = 1
        for i in range(2):  # each closes the client before it
            read(open_store(url, {**options, "default_block_size": i + 1}), 1)
        gc.collect()
        read(store)
    """)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_the_memory_cache(script, tmp_path, method):
    body = f"""
        store = with_caches(store, memory_bytes=10**6, disk_folder=None, disk_bytes=None, own_prefixes=["p"])
        in_worker({method!r}, read, store)
        read_without_requests(store)
        in_worker({method!r}, read_without_requests, store)
    """
    script(body, url=str(tmp_path / "store"), options=None)


def test_a_worker_killed_while_it_adds_to_the_caches(script, tmp_path):
    body = """
        def die_at(name, call):
            real, calls = getattr(os, name), iter(range(call))
            def fake(*args):
                result = real(*args)
                if next(calls, None) is None:
                    os.kill(os.getpid(), 9)
                return result
            setattr(os, name, fake)

        for i, moment in enumerate([("pwrite", n) for n in range(4)] + [("replace", 0)]):
            disk = dict(disk_folder=f"{folder}/{i}", disk_bytes=4096, own_prefixes=["p"])
            cached = with_caches(store, memory_bytes=2000, **disk)
            if not (child := os.fork()):
                die_at(*moment)
                read(cached)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 9
            read(cached)
            read_without_requests(cached)
            cached = with_caches(store, memory_bytes=0, **disk)
            read(cached)
            read_without_requests(cached)
    """
    script(body, url=str(tmp_path / "store"), options=None)


def test_processes_share_a_disk_cache_that_holds_one_shard(script, tmp_path):
    body = """
        import glob
        shards = {name: os.urandom(600_000) for name in "abc"}
        for name, data in shards.items():
            store.write(f"{name}/shard", data)

        def epochs(name):
            for _ in range(15):  # each opening may evict the others' entries
                cached = with_caches(
                    store, memory_bytes=0, disk_folder=f"{folder}/cache", disk_bytes=620_000, own_prefixes=[name]
                )
                starts = range(0, 600_000, 50_000)
                assert b"".join(cached.read_ranges([(f"{name}/shard", i, 50_000)])[0] for i in starts) == shards[name]

        workers = [multiprocessing.get_context("fork").Process(target=epochs, args=[name]) for name in shards]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
        assert 0 < sum(map(os.path.getsize, glob.glob(f"{folder}/cache/*/*/*"))) <= 620_000
    """
    script(body, url=str(tmp_path / "store"), options=None)
