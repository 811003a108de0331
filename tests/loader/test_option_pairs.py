"""Every pair of the loader's options, against what the dataset holds."""

import itertools
import multiprocessing
import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler

import tilestream as ts
from tests.support.pictures import hwc, ids_of, jpeg, photo, reference, same, store, under

OPTIONS = {
    "crop": [24, ts.CenterCrop(40), [16, 32], None],
    "crops_per_image": [1, 3],
    "sampler": [None, "balanced", "list", "torch"],
    "shuffle": [True, False],
    "drop_last": [False, True],
    "world_size": [1, 3],
    "batch_size": [4, 5],
    "num_workers": [0, 2],
    "shuffle_buffer_mb": [0, 256],
    "code": [None, "transform", "collate_fn", "batch_transform"],
    "view": ["whole", "subset", "grid", "concat"],
    "cache": [{}, {"memory_cache_mb": 50}, {"memory_cache_mb": 0.2}],
}


def covering_all_pairs():
    rng, names = np.random.default_rng(0), list(OPTIONS)

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    candidates = [tuple(int(rng.integers(len(OPTIONS[name]))) for name in names) for _ in range(400)]
    covered = {case: pairs(case) for case in candidates}
    left = set().union(*covered.values())
    assert len(left) == sum(len(a) * len(b) for a, b in itertools.combinations(OPTIONS.values(), 2))
    while left:
        best = max(candidates, key=lambda case: len(covered[case] & left))
        left -= covered[best]
        yield {name: OPTIONS[name][choice] for name, choice in zip(names, best, strict=True)}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """JPEG and zstd images on both sides of a tile's border, and what they hold."""
    given = [jpeg(photo(250 + 9 * i, 290 - 7 * i, i), 1 + i % 8) if i % 3 else photo(130, 300, i) for i in range(12)]
    pixels = [reference(image) if isinstance(image, bytes) else image for image in given]
    items = [{"images": given[i], "masks": ids_of(pixels[i][..., 0]), "labels": i % 3} for i in range(12)]
    store(items, url := tmp_path_factory.mktemp("mixed") / "store")
    return url, pixels


def as_lists(samples):
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def samples_of(batch, views, by_sample):
    for row, index in enumerate(batch["index"]):
        if not ("padding" in batch and batch["padding"][row]):
            fields = [batch[key] for key in ("images", "masks", "box")]
            if views is None:
                crops = [[field[row] for field in fields]]
            else:
                crops = [[field[row][v] if by_sample else field[v][row] for field in fields] for v in range(views)]
            yield int(index), int(batch["labels"][row]), crops


@pytest.mark.parametrize("case", list(covering_all_pairs()), ids=lambda case: "-".join(map(str, case.values()))[:90])
def test_options_in_pairs(mixed, case):
    (url, pixels), options = mixed, dict(case)
    ds, code = ts.open(url, **options.pop("cache")), options.pop("code")
    views = {
        "whole": ds,
        "subset": ds[[9, 1, 4, 4, 7, 0, 2]],
        "grid": ds[:4].grid(200),
        "concat": ts.concat([ds[8:], ds]),
    }
    view = views[options.pop("view")]
    chosen = [*range(len(view) - 1, 0, -1), 1]
    options["sampler"] = {"list": chosen, "torch": RandomSampler(view)}.get(case["sampler"], case["sampler"])
    options |= {code: as_lists if code == "collate_fn" else dict} if code else {}

    seen, lengths, repeats = Counter(), set(), case["crops_per_image"]
    for rank in range(case["world_size"]):
        with view.pytorch(rank=rank, **options) as loader:
            batches = [next(iter(loader))] if len(loader) else []
            state = loader.state_dict()
            loader.set_epoch(0)
            whole = list(loader)
            lengths.add(len(whole))
        if len(whole) > 1:  # a resumed run, with other workers and another buffer, is the same
            resumed = view.pytorch(rank=rank, **{**options, "num_workers": 0, "shuffle_buffer_mb": 1})
            resumed.load_state_dict(state)
            assert same([*batches, *resumed], whole)
        for batch in whole:
            several = len(case["crop"]) if isinstance(case["crop"], list) else None
            for index, label, crops in samples_of(batch, several, code == "collate_fn"):
                seen[index] += 1
                assert label == view.indices[index] % 3
                for image, mask, box in crops:
                    assert np.array_equal(hwc(image), under(pixels[view.indices[index]], box))
                    assert np.array_equal(mask, ids_of(image[0]))
    assert lengths == {len(loader)}
    step = case["batch_size"] * case["world_size"] if case["drop_last"] else 1
    assert seen.total() == len(view) * repeats // step * step
    if case["sampler"] != "balanced":
        assert seen <= Counter((chosen if case["sampler"] == "list" else [*range(len(view))]) * repeats)


@pytest.mark.parametrize("sampler", [None, "balanced", range(100), RandomSampler(range(100))])
def test_an_images_crops_are_spread_over_batches(tiny, sampler):
    loader = tiny.pytorch(32, crop=2, crops_per_image=32, sampler=sampler, drop_last=True)
    assert min(len(batch["index"].unique()) for batch in loader) > 16


@pytest.mark.parametrize("options", [{"crop": 64}, {"transform": {"images": lambda image: image[:, :9, :9] + 1}}])
def test_a_used_loader_serves_each_forked_rank_and_then_its_owner(photos, options):
    options = {"batch_size": 2, "crops_per_image": 4, "fields": ["images"], **options}
    loader = photos.pytorch(num_workers=2, **options)
    begun = iter(loader)
    batches = [next(begun)]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        torch.set_num_threads(1)
        with pytest.raises(RuntimeError, match="before the process forked"):
            next(begun)
        loader.set_epoch(0)
        results.put(pickle.dumps((rank, same(list(loader), list(photos.pytorch(num_workers=0, **options))))))
        loader.close()

    ranks = [context.Process(target=run, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    assert sorted(pickle.loads(results.get()) for _ in ranks) == [(0, True), (1, True)]
    assert same([*batches, *begun], list(photos.pytorch(num_workers=0, **options)))
