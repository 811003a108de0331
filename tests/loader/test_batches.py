import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import tilestream as ts
from tests.support.pictures import hwc, ids_of, noise, numbered, same, spelled, store, under


def test_crops_equal_the_source_under_their_box(photos, originals):
    batches = list(photos.pytorch(4, crop=224, crops_per_image=5))
    assert [len(batch["index"]) for batch in batches] == [4] * 7 + [2]
    for batch in batches:
        assert batch.keys() == {"images", "labels", "paths", "index", "box"}
        assert batch["images"].is_contiguous() and batch["images"].dtype == torch.uint8
        assert batch["labels"].dtype == torch.int64 and (batch["labels"] == batch["index"] // 3).all()
        for i, path, box, crop in zip(batch["index"], batch["paths"], batch["box"], batch["images"], strict=True):
            assert path.endswith(f"{i}.jpg") and np.array_equal(hwc(crop), under(originals[i], box))
    boxes = torch.cat([torch.column_stack([batch["index"], batch["box"]]) for batch in batches])
    assert torch.bincount(boxes[:, 0]).tolist() == [5] * 6 and len(boxes.unique(dim=0)) == 30


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"crop": [64, ts.Resize(20)]}])
def test_batches_do_not_depend_on_workers_or_the_buffer(photos, options):
    options = {"crop": 100, "crops_per_image": 3, **options}
    expected = list(photos.pytorch(5, num_workers=0, **options))
    for num_workers, buffer in [(1, 0), (3, 0.001), (5, 2048)]:
        assert same(list(photos.pytorch(5, num_workers=num_workers, shuffle_buffer_mb=buffer, **options)), expected)


@pytest.mark.parametrize("num_workers", [0, 1, 4])
@pytest.mark.parametrize("transform", [None, dict])
def test_batch_counts(tiny, num_workers, transform):
    options = {"num_workers": num_workers, "transform": transform, "shuffle": False}
    loader = tiny[:10].pytorch(4, **options)
    assert len(loader) == 3 and [spelled(b["images"]) for b in loader] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    loader = tiny[:6].pytorch(4, drop_last=True, **options)
    assert len(loader) == 1 and [spelled(b["images"]) for b in loader] == [[0, 1, 2, 3]]


def test_too_few_samples_give_no_batch(tiny):
    for loader in (tiny[:0].pytorch(4, crop=4), tiny[:3].pytorch(4, drop_last=True)):
        assert len(loader) == 0 and list(loader) == []


@pytest.mark.parametrize("buffer", [0.01, 1, 256])
def test_small_images_come_once_each_and_well_mixed(many, buffer):
    batches = list(many.pytorch(64, shuffle_buffer_mb=buffer))
    assert sorted(i for batch in batches for i in spelled(batch["images"])) == list(range(10_000))
    assert all(spelled(batch["images"]) == batch["index"].tolist() for batch in batches)
    mixing = np.array([len(batch["labels"].unique()) for batch in batches[:-1]]) / (100 * (1 - 0.99**64))
    assert min(mixing[:10].mean(), mixing[-10:].mean(), mixing.mean()) >= 0.85


@pytest.mark.parametrize(("transform", "num_workers"), [(None, 0), (None, 1), (None, 2), (dict, 2)])
def test_no_batch_changes_after_it_is_handed_over(pairs, transform, num_workers):
    """Small batches always get memory of their own, so these are large enough to get shared or reused memory."""
    with pairs.pytorch(4, crop=300, crops_per_image=4, transform=transform, num_workers=num_workers) as loader:
        kept = [(batch, copy.deepcopy(batch)) for _ in range(2) for batch in loader]
    assert len(kept) == 16 and kept[0][0]["images"].nbytes > 1 << 20
    for batch, as_handed_over in kept:
        assert same(batch, as_handed_over)
        assert np.array_equal(batch["masks"], ids_of(batch["images"][:, 0]))


def test_memory_is_reused_only_when_no_part_of_a_batch_is_kept(pairs):
    def kept(keep):
        loader = pairs.pytorch(8, crop=400, crops_per_image=12, num_workers=0)
        return [(keep(b["images"][2, :, :9]), keep(b["masks"].numpy()[1:2])) for b in loader]

    assert same(kept(lambda view: view), kept(copy.deepcopy))


def test_each_pass_is_a_new_epoch_also_after_a_break(tiny):
    def first(loader):
        return next(iter(loader))["index"].tolist()

    loader = tiny.pytorch(10)
    iter(loader)  # has no effect
    passes = [first(loader), [b["index"].tolist() for b in loader][0], first(loader)]  # noqa: RUF015
    assert len(set(map(tuple, passes))) == 3
    for epoch in (2, 0, 1, 1):
        loader.sampler.set_epoch(epoch)
        assert first(loader) == passes[epoch]
    assert first(tiny.pytorch(10)) == passes[0] != first(tiny.pytorch(10, seed=1))


def test_two_passes_can_run_at_once(tiny):
    loader = tiny.pytorch(10, transform=dict)
    both = [(a["index"], b["index"]) for a, b in zip(loader, loader, strict=True)]
    assert all(sorted(torch.cat(side).tolist()) == list(range(100)) for side in zip(*both, strict=True))


def test_images_are_a_list_whenever_the_loaders_sizes_can_differ(photos, originals):
    for options in ({}, {"crop": ts.Resize(32)}, {"transform": {"labels": float}}):
        assert all(isinstance(batch["images"], list) for batch in photos.pytorch(1, **options))
    assert all(np.array_equal(hwc(b["images"][0]), originals[b["index"]]) for b in photos.pytorch(1))
    assert next(iter(photos[[1, 1]].pytorch(2)))["images"].shape == (2, 3, 530, 520)


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"num_workers": 6}])
def test_columns_of_every_kind(annotated, options):
    batch = next(iter(annotated[[1, 4, 2]].pytorch(3, crop=8, shuffle=False, **options)))
    assert batch["labels"].tolist() == [[1, 1], [1, 1], [0, 0]]
    assert batch["captions"] == ["caption 1", "caption 4", "caption 2"]
    assert [boxes.shape for boxes in batch["boxes"]] == [(1, 4), (1, 4), (2, 4)]
    assert batch["vector"].dtype == torch.float16 and np.array_equal(batch["vector"], annotated.vector[[1, 4, 2]])
    assert batch["index"].tolist() == [0, 1, 2] and batch["index_"].tolist() == [-1, -4, -2]
    assert isinstance(next(iter(annotated[[1, 4]].pytorch(2, **options)))["boxes"], list)


def test_fields_and_tuples(photos):
    images, labels = next(iter(photos.pytorch(2, crop=8, as_tuple=True)))
    assert images.shape == (2, 3, 8, 8) and labels.shape == (2,)
    paths, index, padding = next(iter(photos.pytorch(2, fields=["paths", "index", "padding"], as_tuple=True)))
    assert paths == photos.paths[index] and not padding.any()
    assert next(iter(photos.pytorch(2, fields=["labels"]))).keys() == {"labels", "index", "box"}


@pytest.mark.parametrize(
    ("dtype", "channels"), [("uint16", 1), ("float32", 7), ("int16", 2), ("bool", 1), ("uint8", 4)]
)
@pytest.mark.parametrize("side", [20, 200])
def test_any_dtype_and_channel_count(tmp_path, dtype, channels, side):
    arrays = [noise(side, side, channels, seed=i, dtype=dtype) for i in range(3)]
    ds = store(arrays, tmp_path / "store")
    for crop in (None, 16, ts.CenterCrop(10)):
        batch = next(iter(ds.pytorch(3, crop=crop)))
        for i, box, image in zip(batch["index"], batch["box"], batch["images"], strict=True):
            assert hwc(image).dtype == dtype and np.array_equal(hwc(image), under(arrays[i], box))
    assert next(iter(ds.pytorch(3, crop=ts.Resize(7))))["images"].numpy().dtype == dtype


def test_grey_images_join_a_batch_of_rgb_ones(tmp_path):
    ds = store([noise(8, 8, 1), noise(8, 8, 1), noise(8, 8, 3)], tmp_path / "store")
    for batch in ds.pytorch(2, shuffle=False):
        assert all(
            np.array_equal(hwc(image), ds.images[i]) for i, image in zip(batch["index"], batch["images"], strict=True)
        )


def test_trainers_will_not_replace_or_shard_it(tiny):
    loader = tiny.pytorch()
    assert not isinstance(loader, DataLoader | IterableDataset)
    assert loader.batch_sampler is None and not hasattr(loader, "_iterator")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, TypeError, "batch_size"),
        ({"crop": 0}, ValueError, "crop must be at least 1"),
        ({"crop": "big"}, TypeError, "crop must be"),
        ({"crop": []}, ValueError, "no view"),
        ({"shuffle_buffer_mb": -1}, ValueError, "shuffle_buffer_mb"),
        ({"fields": ["label"]}, ValueError, "no field 'label'"),
        ({"transform": {"image": abs}}, ValueError, "transform names 'image'"),
        ({"transform": 3}, TypeError, "transform must be"),
        ({"batch_transform": {"image": abs}}, ValueError, "batch_transform names"),
        ({"image_type": "PIL"}, ValueError, "image_type must be one of"),
        ({"image_type": "pil"}, ValueError, "there is none"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"rank": 1}, ValueError, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, ValueError, "below world_size"),
        ({"sampler": [100]}, IndexError, "out of range"),
        ({"sampler": iter([1])}, TypeError, "must have a length"),
        ({"device": "gpu"}, ValueError, "not a torch device"),
        ({"device": "cuda:99"}, ValueError, "CUDA devices"),
        ({"buffer_size": 2048}, TypeError, "shuffle_buffer_mb"),
        ({"tensors": ["images"]}, TypeError, "fields"),
    ],
)
def test_bad_arguments_are_refused_at_once(tiny, options, error, message):
    with pytest.raises(error, match=message):
        tiny.pytorch(**options)


def test_an_appended_store_streams_whole(tmp_path):
    items = list(numbered(30))
    store(items[:10], tmp_path / "store")
    ds = store(items[10:], tmp_path / "store", mode="append")
    batch = next(iter(ds.pytorch(30)))
    assert spelled(batch["images"]) == batch["labels"].tolist() == batch["index"].tolist()
    assert sorted(batch["index"].tolist()) == list(range(30))
