"""Random generators that users' code keeps for itself, which forked workers would otherwise all replay."""

import functools
import random
import types

import albumentations as A
import cv2
import numpy as np
import pytest
import torch

from tests.support.pictures import same, store

KINDS = {
    "Generator": (lambda: np.random.default_rng(0), lambda it: it.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox(0)), lambda it: it.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda it: it.randn()),
    "RandomState on PCG64": (lambda: np.random.RandomState(np.random.PCG64(0)), lambda it: it.randn()),
    "SeedSequence": (lambda: np.random.SeedSequence(0), lambda it: np.random.default_rng(it.spawn(1)[0]).random()),
    "Random": (lambda: random.Random(0), lambda it: it.gauss()),
    "torch": (torch.Generator, lambda it: torch.rand((), generator=it, dtype=torch.float64).item()),
}
SETTINGS = types.ModuleType("settings")
GLOBAL = None


def in_a_global(generator):
    globals()["GLOBAL"] = generator
    return lambda: GLOBAL


def in_a_module(generator):
    SETTINGS.generator = generator
    return lambda: SETTINGS.generator


def on_a_base_class(generator):
    derived = type("Derived", (type("Base", (), {"generator": generator}),), {})()
    return lambda: derived.generator


def in_slots(generator):
    holder = type("Holder", (), {"__slots__": ("generator",)})()
    holder.generator = generator
    return lambda: holder.generator


def in_a_submodule(generator):
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].generator = generator
    return lambda: model[0].generator


def in_a_cache(generator):
    waiting = [generator]
    cached = functools.cache(lambda: waiting.pop())
    cached()
    return cached


PLACES = [
    in_a_global, in_a_module, on_a_base_class, in_slots, in_a_submodule, in_a_cache,
    lambda generator: lambda held=generator: held,
    lambda generator: functools.partial(lambda config: config["train"][0], {"train": (generator,)}),
]  # fmt: skip


def check_draws(ds, **options):
    """They differ by sample and epoch, and depend on the seed but not on the workers."""

    def two_epochs(**more):
        loader = ds[:8].pytorch(2, **options, **more)
        return torch.cat([*loader, *loader])

    draws = two_epochs(num_workers=2)
    assert len(draws.unique()) == 16 and same(draws, two_epochs(num_workers=0))
    assert not same(draws, two_epochs(num_workers=0, seed=1))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_generator_is_seeded_for_each_sample_and_then_restored(tiny, kind):
    make, draw = KINDS[kind]
    generator = make()
    check_draws(tiny, transform=lambda _: draw(generator))
    assert draw(generator) == draw(make())


def test_opencvs_global_generator_is_seeded(tiny):
    check_draws(tiny, transform=lambda _: cv2.randu(np.zeros(1), 0, 1).item())


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_found_wherever_it_is_kept(tiny, place):
    get = place(np.random.default_rng(0))
    check_draws(tiny, transform=lambda _: get().random())


def test_a_collate_fn_draws_anew_for_each_batch(tiny):
    generator = np.random.default_rng(0)
    check_draws(tiny, collate_fn=lambda samples: torch.from_numpy(generator.random(len(samples))))


def test_a_batch_transform_draws_anew_for_each_batch(tiny):
    generator = np.random.default_rng(0)
    check_draws(tiny, batch_transform=lambda batch: torch.from_numpy(generator.random(len(batch["index"]))))


def test_generators_in_one_state_stay_in_step_and_others_do_not(tiny):
    image, mask, other = map(random.Random, (1, 1, 2))
    draws = next(iter(tiny.pytorch(8, transform=lambda _: np.array([image.random(), mask.random(), other.random()]))))
    assert torch.equal(draws[:, 0], draws[:, 1]) and len(draws.unique()) == 16


def test_a_pipeline_that_is_built_on_first_use_differs_after_that(tiny):
    make = functools.cache(lambda: np.random.default_rng(0))
    draws = torch.cat(list(tiny[:16].pytorch(2, transform=lambda _: make().random(), num_workers=2)))
    assert len(draws.unique()) >= 15


def test_a_generator_that_is_made_late_is_seeded_after_the_next_search(tiny):
    def draws(seed):
        make, calls = functools.cache(lambda: np.random.default_rng(0)), []

        def transform(_):
            calls.append(None)
            return make().random() if len(calls) > 5 else 0.0

        return torch.cat(list(tiny[:12].pytorch(2, transform=transform, num_workers=0, seed=seed)))

    assert (draws(0) != draws(1)).tolist() == [False] * 8 + [True] * 4


@pytest.mark.parametrize("seed", [None, 7])
def test_albumentations_on_a_class(tmp_path, seed):
    class Config:
        augment = A.Compose([A.OneOf([A.RandomBrightnessContrast(p=1)], p=1)], seed=seed)

    ds = store(np.full((8, 4, 4, 3), 0.5, np.float32), tmp_path / "store")
    check_draws(ds, transform=lambda sample: Config.augment(image=sample["images"])["image"].max(), image_type="numpy")


def test_workers_of_a_stock_loader_do_not_replay_each_other(tiny):
    generator = np.random.default_rng(0)
    dataset = tiny[:8].torch_dataset(transform=lambda _: generator.random())
    loader = torch.utils.data.DataLoader(dataset, 2, num_workers=2)
    assert len(torch.cat([*loader, *loader]).unique()) == 16
