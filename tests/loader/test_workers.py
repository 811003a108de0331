import gc
import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import tilestream as ts
from tests.support.pictures import noise, numbered, same, store
from tilestream.errors import CorruptError, MissingError, WorkerError


def run_script(tmp_path, code, *arguments):
    (tmp_path / "script.py").write_text(code)
    result = subprocess.run([sys.executable, tmp_path / "script.py", *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    return result.stdout.strip()


def pid(sample):
    return os.getpid()


def test_workers_are_started_once_and_end_with_the_loader(tiny, leaves_nothing):
    loader = tiny.pytorch(5, transform=pid, num_workers=2)
    first, second = (set(torch.cat(list(loader)).tolist()) for _ in range(2))
    assert first == second and len(first) == 2 and os.getpid() not in first
    loader.close()
    leaves_nothing()
    assert len(list(loader)) == 20
    del loader
    leaves_nothing()
    assert set(next(iter(tiny.pytorch(transform=pid, num_workers=0))).tolist()) == {os.getpid()}


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("how", ["break", "raise", "interrupt", "close", "forget"])
def test_leaving_a_pass_leaves_no_thread(place, transform, how, leaves_nothing):
    loader = store(numbered(200), place).pytorch(2, transform=transform)
    if how == "close":
        next(batches := iter(loader))
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            next(batches)
    elif how == "forget":
        next(batches := iter(loader))
        cycle = [batches]
        cycle.append(cycle)
        del batches, cycle
        gc.collect()
    else:
        try:
            for _ in loader:
                if how == "break":
                    break
                raise KeyboardInterrupt if how == "interrupt" else ZeroDivisionError
        except (KeyboardInterrupt, ZeroDivisionError):
            pass
    assert len(list(loader)) == 100
    del loader
    leaves_nothing()


@pytest.mark.parametrize("stalled", ["network", "transform"])
def test_ctrl_c_ends_a_pass_that_is_stuck(s3, stalled, leaves_nothing):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    loader = store(numbered(20), s3).pytorch(2, transform=lambda sample: time.sleep(600))
    if stalled == "network":
        s3.proxy.fail("stall", method="GET")
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    loader.close()
    leaves_nothing()


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


@pytest.mark.parametrize("num_workers", [0, 2, 5])
@pytest.mark.parametrize(
    ("error", "expected"),
    [(KeyError("boom"), KeyError), (Awkward("boom", 2), WorkerError), (StopIteration("boom"), WorkerError)],
)
def test_an_error_in_a_transform_names_the_sample(photos, num_workers, error, expected):
    def fail(sample):
        if sample["index"] == 4:
            raise error
        return sample["index"]

    batches = iter(photos.pytorch(2, crop=8, shuffle=False, transform=fail, num_workers=num_workers))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(expected, match=r"sample 4 \(b/4.jpg\).*boom"):
        next(batches)


@pytest.mark.parametrize("options", [{"crop": 290}, {"crop": 290, "num_workers": 5}, {"transform": dict}])
@pytest.mark.parametrize(("damage", "expected"), [("lose", MissingError), ("flip", CorruptError)])
@pytest.mark.parametrize("cache", [0, 1])
def test_damage_reaches_the_caller_with_the_sample_and_the_object(tmp_path, options, damage, expected, cache):
    store([noise(300, 300, 3)] * 3, tmp_path / "store")
    before = set(tmp_path.glob("store/tiles-*/*/c.*"))
    store([noise(300, 300, 3, seed=1)], tmp_path / "store", mode="append")
    (shard,) = set(tmp_path.glob("store/tiles-*/*/c.*")) - before
    shard.unlink() if damage == "lose" else shard.write_bytes(shard.read_bytes()[:-99] + bytes(range(99)))
    with pytest.raises(expected, match=f"sample 3.*{re.escape(str(shard))}"):
        list(ts.open(tmp_path / "store", memory_cache_mb=cache).pytorch(4, **options))


@pytest.mark.parametrize("end", [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: os._exit(3)])
def test_a_dead_worker_is_an_error_and_the_next_pass_has_new_ones(tiny, tmp_path, end):
    def die_once(sample):
        if sample["index"] == 50 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            end()
        return sample["index"]

    loader = tiny.pytorch(5, transform=die_once, num_workers=2)
    with pytest.raises(WorkerError, match=r"killed by SIGKILL|exited with code 3"):
        list(loader)
    assert len(list(loader)) == 20


def test_a_result_that_cannot_be_sent_back_is_an_error(tiny):
    with pytest.raises(TypeError, match="pickle"):
        list(tiny.pytorch(transform=lambda sample: threading.Lock(), num_workers=1))


def test_lambdas_datasets_and_caches_reach_spawned_workers(tmp_path, s3):
    store([noise(300, 300, 3, seed=i) for i in range(4)], s3)
    code = """if __name__ == "__main__":
    import json, multiprocessing, random, sys, torch, tilestream as ts
    for method in ("spawn", "forkserver"):
        multiprocessing.set_start_method(method, force=True)
        ds = ts.open(sys.argv[1], storage_options=json.loads(sys.argv[2]), memory_cache_mb=10)
        shift, own = 3, random.Random()
        options = {"transform": lambda s: s["images"][:, shift:9] + torch.rand(()) + own.random(), "batch_size": 2}
        found = torch.cat(list(ds.pytorch(num_workers=1, **options)))
        again = ds.pytorch(num_workers=0, **options)
        print(method, torch.equal(found, torch.cat(list(again))), again.stats["requests"])
"""
    assert run_script(tmp_path, code, s3.url, json.dumps(s3.options)) == "spawn True 0\nforkserver True 0"


def test_forking_after_reading_from_s3_in_the_parent(s3):
    ds = store([noise(300, 300, 3, seed=i) for i in range(4)], s3)
    ds.images[0]
    stock = torch.utils.data.DataLoader(ds.torch_dataset(), 4, num_workers=1)
    ours = ds.pytorch(4, shuffle=False, transform={"images": torch.clone})
    assert torch.equal(next(iter(stock))["images"], next(iter(ours))["images"])


def test_a_used_loader_pickles(tiny):
    loader = tiny.pytorch(10, transform=dict)
    list(loader)
    assert same(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_few_files_are_open_however_many_batches_are_kept(tmp_path):
    store(numbered(5000), tmp_path / "store")
    code = """import resource, sys, tilestream as ts
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
ds = ts.open(sys.argv[1])
print([len(list(ds.pytorch(8, shuffle_buffer_mb=2048, transform=f))) for f in (None, dict)])
next(unfinished := iter(ds.pytorch(transform=dict)))  # and exits quietly in mid-pass
"""
    assert run_script(tmp_path, code, tmp_path / "store") == "[625, 625]"


@pytest.mark.parametrize("transform", [dict, lambda sample: time.sleep(600 * (sample["index"] > 1)) or sample])
def test_workers_end_when_training_is_killed(tiny, transform):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def train():
        for _ in tiny.pytorch(2, shuffle=False, transform=transform, num_workers=2):
            theirs.send("training")
            time.sleep(600)

    with theirs:
        (training := context.Process(target=train)).start()
    try:
        assert ours.recv() == "training" and len(psutil.Process(training.pid).children()) == 2
    finally:
        training.kill()
    with ours, pytest.raises(EOFError):
        ours.recv()  # ends once the workers, which share the pipe, have gone
    training.join()
