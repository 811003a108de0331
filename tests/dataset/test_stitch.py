import os
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.transforms import v2

import tilestream as ts
from tests.ingest.support import assert_images
from tests.support.pictures import jpeg, noise, store, under

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    images = [noise(70, 101, 3), jpeg(noise(90, 45, 3), 6), noise(16, 16, 3), noise(9, 50, 3), noise(64, 64, 3)]
    return store(images, tmp_path_factory.mktemp("stitch") / "store")


def pixels(grid, batch_size=4, **options):
    return (batch["images"] for batch in grid.pytorch(batch_size, shuffle=False, num_workers=0, **options))


def as_floats(ds):
    return [image.astype(np.float32) for image in ds.images]


@pytest.mark.parametrize("seed", range(int(os.environ.get("STITCH_ROUNDS", 30))))
def test_a_grids_own_pixels_give_the_images_back(seed, ds):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(6, 80, 2).tolist())
    view = ds[rng.integers(len(ds), size=3)]
    if seed % 5 == 0:
        view = view.windows([(2, 1, 2, 8, 13), (0, 0, 0, 9, 9)])
    grid = view.grid(size, tuple(int(rng.integers(side // 3 + 1, side + 1)) for side in size))
    crop = [None, ts.RandomCrop(size, pad=True, fill=77), ts.CenterCrop(96, pad=True)][seed % 3]
    assert_images(list(grid.stitch(pixels(grid, int(rng.integers(1, 9)), crop=crop))), as_floats(view))
    assert np.array_equal(grid.box, torch.cat([batch["box"] for batch in grid.pytorch(shuffle=False)]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "form",
    [
        lambda batches: (batch.bfloat16().requires_grad_() for batch in batches),
        lambda batches: ({"out": batch, "aux": None} for batch in batches),
        lambda batches: [batch.cpu().numpy() for batch in batches],
        lambda batches: (list(batch[:, None]) for batch in batches),
        lambda batches: torch.cat(list(batches)),
    ],
)
def test_forms_of_outputs(form, device, ds):
    grid = ds[:2].grid(32, 24)
    assert_images(list(grid.stitch(form(pixels(grid, device=device)))), as_floats(ds[:2]))


def test_weights_fall_towards_the_edge(ds):
    grid = ds[4:].grid((64, 48), (64, 16))
    ((row, *_),) = grid.stitch([torch.tensor([0.0, 1.0]).reshape(2, 1, 1).expand(2, 64, 48)])
    assert not row[:16].any() and (row[48:] == 1).all() and (np.diff(row[16:48, 0]) > 0).all()
    assert row[16] < 0.01 and row[31] + row[32] == pytest.approx(1)


@pytest.mark.parametrize("padding", ["none", "loader", "centred", "own"])
@pytest.mark.parametrize("factor", [1, 2, 4])
def test_lower_resolutions_with_and_without_padding(factor, padding, ds):
    view = ts.concat([ds])[[4, 2, 3]]  # which no other loader has read
    grid = view.grid(32)
    crop = {"loader": ts.RandomCrop(32, pad=True), "centred": ts.CenterCrop(32, pad=True)}.get(padding)
    windows = [window.float()[None] for batch in pixels(grid, crop=crop) for window in batch]
    if padding == "own":
        windows = [functional.pad(window, (0, 32 - window.shape[3], 0, 32 - window.shape[2])) for window in windows]
    outputs = [functional.avg_pool2d(window, factor, ceil_mode=True) for window in windows]
    first, square, strip = grid.stitch(outputs)
    expected = [
        functional.interpolate(o, w.shape[2:], mode="bilinear")[0].permute(1, 2, 0)
        for o, w in zip(outputs, windows, strict=True)
    ]
    np.testing.assert_allclose(first[32:, :32], expected[2], atol=1e-3)
    np.testing.assert_allclose(square, under(expected[4], [8 * (padding == "centred")] * 2 + [16, 16]), atol=1e-3)
    np.testing.assert_allclose(strip[:, :18], under(expected[5], [11 * (padding == "centred"), 0, 9, 18]), atol=1e-3)


def test_padding_to_a_multiple_and_a_loader_that_resizes(ds):
    grid = ds.grid(30)
    padded = ([functional.pad(w, (0, -w.shape[2] % 8, 0, -w.shape[1] % 8)) for w in batch] for batch in pixels(grid))
    assert_images(list(grid.stitch(padded)), as_floats(ds))
    ramp = torch.arange(50.0).expand(1, 1, 50, 50)
    (strip,) = (grid := ds[3:4].grid(50)).stitch(ramp for _ in pixels(grid, crop=ts.Resize((50, 50))))
    assert np.array_equal(strip[..., 0], ramp[0, 0, :9])


@pytest.mark.parametrize("factor", [1, 4])
@pytest.mark.parametrize("multiple", [1, 16, 64])
def test_a_later_full_window_tells_padding_from_scaling(multiple, factor, tmp_path):
    sizes = [(32, 32), (28, 24), (16, 16), (64, 72), (32, 32)]
    ds = store([np.arange(h * w, dtype=np.float32).reshape(h, w) for h, w in sizes], tmp_path / "store")

    def model(window):
        padded = functional.pad(window, (0, -window.shape[2] % multiple, 0, -window.shape[1] % multiple), "replicate")
        return functional.avg_pool2d(padded, factor)

    grid = ds.grid(64)
    for found, image in zip(grid.stitch(list(map(model, batch)) for batch in pixels(grid)), ds.images, strict=True):
        np.testing.assert_allclose(found[2:-2, 2:-2], image[2:-2, 2:-2], atol=2)


def test_what_the_loader_did_is_undone_and_what_a_transform_did_is_refused(ds):
    centred = ds.grid(40).pytorch(4, shuffle=False, crop=ts.CenterCrop(40, pad=True))
    outputs = [batch["images"] for batch in centred]
    next(iter(ds.grid(40).pytorch(1)))
    for given in (outputs, (batch["images"] for batch in centred)):
        assert_images(list(ds.grid(40).stitch(given)), as_floats(ds))
    grid, ramp = ds[4:].grid(64), torch.arange(100.0).expand(1, 1, 100, 100)
    list(pixels(grid))
    assert next(grid.stitch([ramp]))[0, -1, 0] > 98
    padding = {"images": lambda image: functional.pad(image, (0, 24, 0, 24))}
    with pytest.raises(ValueError, match="its loader has a transform"):
        next((grid := ds[2:3].grid(40)).stitch(pixels(grid, transform=padding)))
    with pytest.raises(ValueError, match="cannot know how window 0"):
        next(ds[[2]].grid(40).stitch([torch.zeros(1, 1, 8, 8)]))


@pytest.mark.parametrize(
    ("transform", "workers"),
    [
        (v2.Pad(32), 0),
        (v2.Compose([v2.Identity(), v2.CenterCrop(16)]), 0),
        ({"images": lambda image: image[:, 8:24, 8:24]}, 0),
        (lambda sample: v2.RandomHorizontalFlip()(sample), 0),
        (lambda sample: v2.RandomHorizontalFlip()(sample), 1),
    ],
)
def test_a_transform_that_crops_or_pads_by_a_whole_factor_or_flips_at_random(ds, transform, workers):
    grid = ds[4:].grid(32, 8)
    loader = grid.pytorch(4, shuffle=False, transform=transform, num_workers=workers)
    with loader, pytest.raises(ValueError, match=r"transform (that crops or pads|moves them so)"):
        list(grid.stitch(batch["images"] for batch in loader))


def test_what_a_transform_did_may_be_undone_before_stitching(ds):
    grid = ds[4:].grid(32, 16)
    loader = grid.pytorch(4, shuffle=False, transform={"images": lambda x: v2.Pad(16)(x.flip(-1))}, num_workers=0)
    assert_images(list(grid.stitch(b["images"][..., 16:48, 16:48].flip(-1) for b in loader)), as_floats(ds[4:]))


CROPS = [None, ts.CenterCrop(24, pad=True), ts.RandomCrop(24, pad=True), ts.Resize((24, 24), "nearest")]


@pytest.mark.parametrize("stitched_before", [False, True])
@pytest.mark.parametrize("later", [*CROPS, "a new dataset"])
@pytest.mark.parametrize("crop", CROPS)
def test_kept_outputs_are_put_back_right_or_refused(ds, crop, later, stitched_before):
    grid = ts.concat([ds])[2:3].grid(24)
    outputs = list(pixels(grid, crop=crop))
    if stitched_before:
        assert_images(list(grid.stitch(outputs)), as_floats(ds[2:3]))
    if later == "a new dataset":
        grid = ts.concat([ds])[2:3].grid(24)
    else:
        own = list(pixels(grid, crop=later))
        if stitched_before:
            assert_images(list(grid.stitch(own)), as_floats(ds[2:3]))
    if crop == later or (crop is None and later == "a new dataset"):
        assert_images(list(grid.stitch(outputs)), as_floats(ds[2:3]))
    elif later is not None or not isinstance(crop, ts.RandomCrop):
        with pytest.raises(ValueError, match="cannot know how window 0"):
            list(grid.stitch(outputs))


@pytest.mark.parametrize("factor", [1, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_integers_vote_and_the_nearest_window_wins(ds, dtype, factor):
    grid, ids = ts.concat([ds])[4:].grid((64, 48), (64, 16)), np.array([0, 200]).astype(dtype)
    outputs = np.broadcast_to(ids[:, None, None], (2, 64 // factor, 48 // factor))
    expected = np.broadcast_to(ids.repeat(32), (64, 64))
    assert_images(list(grid.stitch([outputs])), [expected])
    assert_images(list(grid.stitch([torch.tensor(outputs)[:, None]], argmax=True)), [expected])
    assert_images(list(grid.stitch([outputs[:, None]])), [expected[..., None].astype(np.float32)])


def test_many_windows_outvote_one_and_ids_can_be_stored(tmp_path):
    ds = store([noise(36, 36, 3)], tmp_path / "store")
    grid, outputs = ds.grid(32, 2), torch.full((9, 32, 32), 2**24 + 1)
    outputs[4] = 7
    assert np.unique(next(grid.stitch([outputs]))).tolist() == [2**24 + 1]
    ds = ds.update({"predicted_masks": grid.stitch([outputs % 4])}, progress=False)
    assert ds.predicted_masks.counts().tolist() == [[0, 36 * 36]]


def test_a_dataset_can_be_pickled_after_a_pass_with_a_crop_function(ds):
    next(iter(ds.pytorch(crop=lambda *_: (0, 0, 4, 4))))
    assert len(pickle.loads(pickle.dumps(ds))) == len(ds)


def test_selected_windows(tmp_path):
    masks = [np.zeros((40, 50), np.uint8) for _ in range(4)]
    masks[1][35, 3] = masks[1][2, 44] = masks[2][20, 20] = 1
    ds = store([{"images": noise(40, 50), "masks": mask} for mask in masks], tmp_path / "store")

    def stitched(grid):
        batches = grid.pytorch(2, shuffle=False)
        return list(grid.stitch((functional.one_hot(b["masks"].long(), 2).movedim(3, 1) for b in batches), argmax=True))

    assert_images(stitched(ds.grid(8, on="masks")), masks)
    assert_images(stitched(ds[:1].grid(8, on="masks")), masks[:1])
    assert_images(stitched((grid := ds.grid(8))[grid.indices == 2]), masks[2:3])
    assert_images(stitched(ts.concat([ds[2:3].grid(8), ds[1:2].grid(8)])), masks[2:0:-1])
    assert_images(stitched(ds.windows([(1, 30, 0, 8, 8), (1, 0, 40, 8, 8)])), masks[1:2])
    assert_images(stitched(ds), masks)
    with pytest.raises(ValueError, match="sort the windows by image"):
        grid[[0, 40, 1]].stitch([])


def test_outputs_that_do_not_fit_are_refused(ds):
    grid = ds[4:].grid(32)
    good = torch.zeros(4, 2, 32, 32)
    for outputs, message in [
        ([good[:3]], "3 outputs for 4 windows"),
        ([], "0 outputs for 4 windows"),
        ([good, good[:1]], "more outputs than the 4 windows"),
        ([good[:2], torch.zeros(2, 3, 32, 32)], "window 2 has 3 channels"),
        ([good.movedim(1, 3)], "channels first"),
        ([good[:, :, 0, 0]], r"not the shape \(4, 2\)"),
        ([good[:, :1]], "a channel for each class"),
        ([good * np.nan], "NaN"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            next(grid.stitch(outputs, argmax=True))
    assert next(grid.stitch([torch.stack([good[:, 0] - np.inf, good[:, 1]], dim=1)], argmax=True)).all()
    for options in ({}, {"sampler": [1, 0, 2, 3]}):
        with pytest.raises(ValueError, match="pass shuffle=False"):
            next(grid.stitch(batch["images"] for batch in grid.pytorch(**options)))
    with pytest.raises(ValueError, match="pass shuffle=False"):
        next(grid.stitch([batch["images"] for batch in grid.pytorch()]))
    with pytest.raises(ValueError, match="moves them so"):
        next(grid.stitch(pixels(grid, transform=v2.RandomHorizontalFlip())))
    with pytest.raises(ValueError, match="crops its windows at random"):
        next(grid.stitch(pixels(grid, crop=16)))


@pytest.mark.parametrize("way", ["in memory", "spooled", "to processes"])
def test_into_update(way, ds, tmp_path, monkeypatch):
    if way != "in memory":
        monkeypatch.setattr("tilestream._ingest.spool._IN_MEMORY", 0)
        monkeypatch.setattr("tilestream._ingest.spool._BLOCK_SIDE", 40)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ds = store(ds, tmp_path / "store")
    grid = ds.grid(32, 20)
    with pytest.raises(ValueError, match="argmax=True"):
        ds.update({"predicted_masks": grid.stitch(pixels(grid))}, progress=False)
    with pytest.raises(ValueError, match="outputs for"):
        ds.update({"predicted_masks": grid.stitch(pixels(grid[:-1]), argmax=True)}, progress=False)
    with pytest.raises(ValueError, match="other samples than those to be updated"):
        ds.update({"scores": (other := ds[::-1].grid(32)).stitch(pixels(other))}, progress=False)
    values = {"predicted_masks": grid.stitch(pixels(grid), argmax=True), "scores": grid.stitch(pixels(grid))}
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        ds = ds.update(values, executor=pool if way == "to processes" else None, progress=False)
    assert_images(ds.scores, as_floats(ds))
    assert_images(ds.predicted_masks, [image.argmax(axis=2).astype(np.uint8) for image in ds.images])
    assert not list(tmp_path.glob("tilestream-*"))


def test_update_holds_rows_of_windows_and_not_the_image(tmp_path, monkeypatch):
    monkeypatch.setattr("tilestream._ingest.spool._IN_MEMORY", 0)
    ds = store([np.zeros((40_000, 256), np.uint8)], tmp_path / "store", overviews=False)
    grid, output = ds.grid(256), np.zeros((1, 4, 256, 256), np.float32)
    output[:, 2] = 1
    tracemalloc.start()
    try:
        values = {"masks": grid.stitch((output for _ in range(len(grid))), argmax=True)}
        ds = ds.update(values, overviews=False, progress=False)
        assert tracemalloc.get_traced_memory()[1] < 0.8 * 40_000 * 256
    finally:
        tracemalloc.stop()
    assert ds.masks.counts().tolist() == [[0, 0, 40_000 * 256]]


def test_a_field_named_box_is_still_an_item(tmp_path):
    ds = store([{"images": noise(4, 4), "box": [1, 2, 3, 4], "stitch": 5}], tmp_path / "store")
    assert (ds["box"][0].tolist(), ds["stitch"][0]) == ([1, 2, 3, 4], 5)
    assert next(iter(ds.pytorch()))["box"].tolist() == [[0, 0, 4, 4]]
