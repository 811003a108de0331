"""Who makes a batch, and that its memory is the caller's alone once it is handed over."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import tilestream as ts
from tilestream._loader.budget import Budget
from tilestream._transforms import channel

MB = 1 << 20


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"collate_fn": len}, {"batch_transform": dict}])
def test_workers_are_threads_unless_users_code_runs_on_samples(photos, options):
    before = len(multiprocessing.active_children())
    with photos.pytorch(4, crop=224, crops_per_image=9, num_workers=4, **options) as loader:
        next(batches := iter(loader))
        assert len(multiprocessing.active_children()) - before == 4 * (
            "transform" in options or "collate_fn" in options
        )
        assert any(thread.name.startswith("tilestream-work") for thread in threading.enumerate())
        batches.close()


@pytest.mark.parametrize("workers", [1, 2, 8, 16, 64])
@pytest.mark.parametrize("batch_mb", [0.1, 4.6, 37, 1000])
@pytest.mark.parametrize("buffer_mb", [0, 256, 2048])
@pytest.mark.parametrize("remote", [False, True])
def test_every_worker_has_work_within_the_buffer_and_four_batches(workers, batch_mb, buffer_mb, remote):
    budget = Budget(buffer_mb * MB, batch_mb * MB, workers, processes=remote, remote=remote, splittable=True)
    assert budget.slices * budget.ahead >= workers
    assert buffer_mb * MB / 5 <= budget.prefetched_bytes <= (buffer_mb + (4 - budget.ahead) * batch_mb) * MB


def test_sixteen_workers_get_whole_batches_of_crops_by_default():
    assert Budget(256 * MB, 32 * 3 * 224**2, 16, processes=False, remote=False, splittable=True).slices == 1


def through_a_channel(message):
    ours, theirs = channel.pair()
    with ours, theirs, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(channel.send, theirs, message)
        received = channel.receive(ours)
        sent.result()
        return received


@pytest.mark.parametrize("size", [0, 3, 20_000, 70_001, 900_001])
def test_a_channel_delivers_arrays_of_any_layout_as_the_receivers_own(size):
    grid = np.random.default_rng(0).random((2, size))
    arrays = [grid, grid[1], grid.T, grid[:, ::2], grid.astype("u1")]
    *received, data = through_a_channel([*arrays, grid.tobytes()])
    assert data == grid.tobytes()
    for found, sent in zip(received, arrays, strict=True):
        np.testing.assert_array_equal(found, sent, strict=True)
        assert found.flags.writeable and not np.shares_memory(found, grid)


def test_tensors_of_any_kind_arrive_equal():
    grid = torch.arange(60_000.0).reshape(200, 300)
    tensors = [grid.T, grid[::2], grid.bfloat16(), grid.clone().requires_grad_(), (grid * 1j).conj(), grid[0, 1]]
    tensors += [grid[:0], grid > 5, tv_tensors.Mask(grid.int()), grid[:1].expand(50, 300)]
    for found, sent in zip(through_a_channel(tensors), tensors, strict=True):
        assert (type(found), found.dtype) == (type(sent), sent.dtype) and torch.equal(found, sent)
        assert found.is_contiguous()


@pytest.mark.parametrize("transform", [None, dict])
def test_a_forked_child_that_edits_a_batch_edits_its_own_copy(photos, transform):
    for batch in photos.pytorch(4, crop=300, crops_per_image=6, num_workers=2, transform=transform):
        images = batch["images"].numpy()
        before = images.copy()
        child = multiprocessing.get_context("fork").Process(target=images.fill, args=(0,))
        child.start()
        child.join()
        assert child.exitcode == 0 and np.array_equal(images, before)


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
