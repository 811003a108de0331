"""Who makes a batch, and that its memory is the caller's alone once it is handed over."""

import multiprocessing
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import tilestream as ts
from tilestream._loader.mailbox import Mailbox
from tilestream._loader.recycling import Recycler
from tilestream._loader.staffing import Crew, divide, staff
from tilestream._storage.shared_memory import SharedFile

MB = 1 << 20
BYTES = np.dtype("uint8")


def maker(fetched_ahead=False, by_sample=False, decoded=150_000):
    recipe = SimpleNamespace(fetched_ahead=fetched_ahead, sample_bytes=lambda: (100_000, decoded))
    return SimpleNamespace(by_sample=by_sample, collate_fn=None, recipe=recipe)


@pytest.mark.parametrize(
    ("cores", "method", "work", "num_workers", "expected"),
    [
        (1, "fork", maker(), None, (1, 0)),
        (2, "fork", maker(), None, (0, 2)),
        (2, "fork", maker(fetched_ahead=True), None, (2, 0)),
        (2, "fork", maker(decoded=36 * MB), None, (2, 0)),
        (16, "fork", maker(fetched_ahead=True), None, (0, 16)),
        (16, "fork", maker(fetched_ahead=True, decoded=3072), None, (3, 0)),
        (16, "fork", maker(fetched_ahead=True, decoded=3072), 8, (0, 8)),
        (64, "fork", maker(), None, (0, 16)),
        (16, "spawn", maker(), None, (3, 0)),
        (16, "spawn", maker(), 2, (2, 0)),
        (16, "spawn", maker(), 8, (0, 8)),
        (2, "spawn", maker(by_sample=True), None, (0, 2)),
        (2, "fork", maker(), 0, (0, 0)),
    ],
)
def test_threads_or_processes(monkeypatch, cores, method, work, num_workers, expected):
    monkeypatch.setattr("tilestream._loader.staffing.cores", lambda: cores)
    monkeypatch.setattr("tilestream._loader.staffing.start_method", lambda: method)
    assert staff(work, num_workers) == expected


@pytest.mark.parametrize("workers", [1, 2, 8, 16, 64])
@pytest.mark.parametrize("batch_mb", [0.1, 4.6, 37, 1000])
@pytest.mark.parametrize("buffer_mb", [0, 256, 2048])
def test_every_worker_has_work_within_the_buffer_and_a_few_batches(workers, batch_mb, buffer_mb):
    crew = Crew(pool=SimpleNamespace(size=workers))
    parts, ahead = divide(maker(), crew, batch_mb * MB, buffer_mb * MB)
    assert parts * ahead >= crew.lanes > workers
    assert ahead * batch_mb <= max(4 * batch_mb, buffer_mb + batch_mb, crew.lanes + batch_mb)


def test_sixteen_workers_get_whole_batches_of_crops_by_default():
    assert divide(maker(), Crew(pool=SimpleNamespace(size=16)), 32 * 3 * 224**2, 256 * MB).parts == 1


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    recycler = Recycler()
    first = recycler.empty((MB,), BYTES)
    address, kept = first.ctypes.data, torch.from_numpy(first)[5:9]
    del first
    second = recycler.empty((MB,), BYTES)
    assert second.ctypes.data != address
    del kept
    assert recycler.empty((2 * MB,), BYTES).ctypes.data != address
    assert recycler.empty((MB,), BYTES).ctypes.data == address


def test_a_mailbox_delivers_copies_however_the_arrays_were_made():
    file = SharedFile()
    sender, receiver = (Mailbox(pipe, file) for pipe in multiprocessing.Pipe())
    rng, received, expected = np.random.default_rng(0), [], []
    for size in (3, 70_001, 20_000, 900_001, 0, 50_000):
        in_place = [sender.empty((2, size), np.dtype(dtype)) for dtype in ("uint8", "float64")]
        for array in in_place:
            array[:] = rng.integers(255, size=array.shape)
        arrays = [*in_place, in_place[0][0], in_place[0][1], in_place[1].T, rng.random(size)]
        expected += [array.copy() for array in arrays]
        sender.send([*arrays[:-1], torch.from_numpy(arrays[-1])])
        received += receiver.receive()
        receiver.send(bytes(size))
        assert sender.receive() == bytes(size)
    for found, wanted in zip(received, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    sender.pipe.close()
    receiver.pipe.close()


def test_tensors_of_any_kind_arrive_equal():
    file = SharedFile()
    sender, receiver = (Mailbox(pipe, file) for pipe in multiprocessing.Pipe())
    grid = torch.arange(60_000.0).reshape(200, 300)
    tensors = [grid.T, grid[::2], grid.bfloat16(), grid.clone().requires_grad_(), (grid * 1j).conj(), grid[0, 1]]
    tensors += [grid[:0], grid > 5, tv_tensors.Mask(grid.int()), grid[:1].expand(50, 300)]
    sender.send(tensors)
    for found, sent in zip(receiver.receive(), tensors, strict=True):
        assert (type(found), found.dtype) == (type(sent), sent.dtype) and torch.equal(found, sent)
        assert found.is_contiguous()
    sender.pipe.close()
    receiver.pipe.close()


def test_a_loan_lasts_while_anything_refers_to_it_and_for_good_after_a_fork():
    file = SharedFile()
    sender, receiver = (Mailbox(pipe, file) for pipe in multiprocessing.Pipe())
    sender.send({"images": torch.ones(4, 10_000), "index": torch.arange(4)})
    batch = receiver.receive(None)
    index, piece = batch["index"], batch["images"].numpy()[1, ::2]
    del batch
    assert receiver.lent
    del piece
    assert not receiver.lent

    sender.send(np.zeros(50_000))
    array = receiver.receive(None)
    assert index.tolist() == [0, 1, 2, 3]
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    del array
    assert receiver.lent
    sender.pipe.close()
    receiver.pipe.close()


def test_a_forked_child_keeps_its_batch_while_the_parent_goes_on(photos):
    context = multiprocessing.get_context("fork")
    go_on = context.Event()
    with photos.pytorch(4, crop=300, crops_per_image=40, num_workers=2) as loader:
        batches = iter(loader)
        for _ in range(12):
            held = [next(batches)["images"].numpy()]
        expected = held[0].copy()
        child = context.Process(target=lambda: os._exit(not (go_on.wait(60) and (held[0] == expected).all())))
        child.start()
        held.clear()
        assert sum(1 for _ in batches) == 48
    go_on.set()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(("num_workers", "buffer_mb"), [(1, 256), (2, 256), (6, 256), (6, 0)])
def test_batches_that_are_kept_never_change(tmp_path, num_workers, buffer_mb):
    images = np.random.default_rng(0).integers(256, size=(4, 400, 400, 3), dtype=np.uint8)
    ds = ts.ingest(images, tmp_path / "store", progress=False)[np.arange(240) % 4]
    with ds.pytorch(8, crop=300, num_workers=num_workers, shuffle_buffer_mb=buffer_mb) as loader:
        kept = [batch for number, batch in enumerate(loader) if number % 3 == 0]
    assert len(kept) == 10
    for batch in kept:
        for crop, index, (top, left, _, _) in zip(batch["images"], batch["index"], batch["box"], strict=True):
            assert (crop.permute(1, 2, 0).numpy() == images[index % 4, top : top + 300, left : left + 300]).all()
