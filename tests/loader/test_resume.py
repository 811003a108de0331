import json

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

import tilestream as ts
from tests.support.pictures import noise, same, store


def indices(batches):
    """Without the repeats that even out the ranks."""
    return [i for b in batches for i in b["index"][~b.get("padding", b["index"] < 0)].tolist()]


def jitter(images):
    return images + torch.rand(())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False, "drop_last": True},
        {"crops_per_image": 2, "rank": 1, "world_size": 3},
        {"transform": {"images": jitter}, "batch_transform": {"images": jitter}, "num_workers": 0},
        {"sampler": "balanced"},
        {"sampler": WeightedRandomSampler(range(1, 24), 17)},
        {"sampler": RandomSampler(range(23), generator=torch.Generator().manual_seed(5))},
    ],
)
def test_resume_equals_the_unbroken_run_at_every_step(tiny, options):
    def make():
        return tiny[:23].pytorch(5, crop=4, seed=7, **options)

    loader, batches, states = make(), [], []
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    count = len(loader)
    assert (states[count - 1]["epoch"], states[count - 1]["consumed"]) == (1, 0)
    assert not same(batches[:count], batches[count:])
    for step, state in enumerate(states[:count]):
        resumed = make()
        resumed.load_state_dict(state)
        resumed.set_epoch(state["epoch"])
        rest = [batch for _ in range(2 - state["epoch"]) for batch in resumed]
        assert same(rest, batches[step + 1 :]) and len(resumed) == count


@pytest.mark.parametrize("name", ["tiny", "many"])
def test_the_epoch_ends_whole_on_other_ranks_and_batch_sizes(request, name):
    ds = request.getfixturevalue(name)
    state, seen = None, []
    for ranks, batch_size, steps in [(2, 7, 3), (3, 4, 2), (1, 5, 1), (4, 600, None)]:
        loaders = [ds.pytorch(batch_size, rank=rank, world_size=ranks, fields=["labels"]) for rank in range(ranks)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            seen += indices(batch for _, batch in zip(range(steps or 99), loader, strict=False))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(seen) == list(range(len(ds)))


def test_a_resume_reads_nothing_that_was_consumed(tmp_path):
    ds = store((noise(16, 16, 3, seed=i) for i in range(6000)), tmp_path / "store")
    loader = ds.pytorch(100)
    for _ in zip(range(45), loader, strict=False):
        pass
    unbroken = ds.pytorch(1000)
    list(unbroken)
    resumed = ds.pytorch(100)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 15 and resumed.stats["bytes"] < 0.26 * unbroken.stats["bytes"]


def test_a_state_brings_its_seed_and_works_on_a_copy_of_the_store(tmp_path):
    ds = store([noise(8, 8, 3, seed=i) for i in range(9)], tmp_path / "store")
    next(batches := iter(loader := ds.pytorch(2, seed=3)))
    state, rest = loader.state_dict(), list(batches)
    resumed = ts.open((tmp_path / "store").rename(tmp_path / "moved")).pytorch(2)
    resumed.load_state_dict(state)
    assert same(list(resumed), rest)


def test_foreign_states_are_refused(tiny, tmp_path):
    next(iter(loader := tiny[:50].pytorch(5)))
    others = [tiny[50:], tiny, store([noise(8, 8, 3)] * 50, tmp_path / "store")]
    for other in others:
        with pytest.raises(ValueError, match="another dataset"):
            other.pytorch(5).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="crops_per_image"):
        tiny[:50].pytorch(5, crops_per_image=2).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="not the state of a tilestream loader"):
        loader.load_state_dict({"step": 3})


@pytest.mark.parametrize(
    ("count", "ranks", "batch_size"), [(5, 2, 2), (1, 2, 2), (1, 4, 1), (100, 3, 7), (10_000, 2, 999)]
)
@pytest.mark.parametrize("transform", [None, lambda sample: {"index": sample["index"]}])
def test_ranks_get_disjoint_samples_equal_counts_and_marked_padding(many, count, ranks, batch_size, transform):
    options = {"world_size": ranks, "transform": transform, "fields": ["labels"], "num_workers": 0}
    loaders = [many[:count].pytorch(batch_size, rank=rank, **options) for rank in range(ranks)]
    runs = [list(loader) for loader in loaders]
    assert len({tuple(len(batch["index"]) for batch in run) for run in runs}) == 1 and len(runs[0]) == len(loaders[0])
    assert sorted(i for run in runs for i in indices(run)) == list(range(count))


@pytest.mark.parametrize(("count", "repeats"), [(22, 0), (24, 0), (17, 3), (19, 1), (2, 2), (13, 0)])
def test_in_order_no_sample_comes_twice_unless_a_batch_would_be_empty(tiny, count, repeats):
    def loaders(**options):
        return [tiny[:count].pytorch(4, shuffle=False, rank=rank, world_size=4, **options) for rank in range(4)]

    runs, even = [list(own) for own in loaders()], [list(own) for own in loaders(even_batches=True)]
    assert {len(own) for own in (*runs, *even, *loaders())} == {-(-count // 16)}
    assert sum(int(batch["padding"].sum()) for run in runs for batch in run) == repeats
    assert list(map(indices, runs)) == list(map(indices, even)) == [list(range(r, count, 4)) for r in range(4)]
    assert len({len(run[-1]["index"]) for run in even}) == 1
    for first, resumed, run in zip(loaders(), loaders(), runs, strict=True):
        next(iter(first))
        resumed.load_state_dict(first.state_dict())
        assert count <= 16 or same(list(resumed), run[1:])


def test_torchruns_variables_count_unless_the_arguments_are_given(tiny, monkeypatch):
    loader = tiny.pytorch(10, shuffle=False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(loader) == 5 and indices(loader) == list(range(1, 100, 2))
    assert indices(tiny.pytorch(10, shuffle=False, rank=0, world_size=1)) == list(range(100))
    assert indices(tiny.pytorch(10, shuffle=False, rank=2, world_size=4)) == list(range(2, 100, 4))


def test_samplers(tiny):
    batch = next(iter(tiny.pytorch(9, sampler=[5, 3, 3, 3, 3], crop=2)))
    assert batch["index"].tolist() == [5, 3, 3, 3, 3] and len(batch["box"][1:].unique(dim=0)) > 1
    weighted = WeightedRandomSampler([1] * 10 + [0] * 90, 10, replacement=False)
    halves = [indices(tiny.pytorch(sampler=weighted, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(halves[0] + halves[1]) == list(range(10))
    own = DistributedSampler(range(100), num_replicas=4, rank=1)
    loader = tiny.pytorch(5, sampler=own, rank=1, world_size=4)
    assert len(loader) == 5 and indices(loader) == list(own) != indices(loader)
    skewed = tiny[[*range(10)] * 8 + [10, 20]]
    assert np.bincount(torch.cat([b["labels"] for b in skewed.pytorch(sampler="balanced")])).min() == 27
