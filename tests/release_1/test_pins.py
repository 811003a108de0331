"""A seed and a saved state mean what they meant in the first release, which wrote expected.json."""

import json

import pytest

from tests.release_1 import cases
from tests.support.pictures import store

EXPECTED = json.loads((cases.HERE / "expected.json").read_text())


@pytest.mark.parametrize("case", EXPECTED["epochs"])
def test_a_seed_gives_the_same_order_boxes_and_pixels(case):
    name, options = cases.EPOCHS[case]
    assert cases.epochs(cases.dataset(name), options) == EXPECTED["epochs"][case]


def test_transforms_get_the_same_seeds_in_workers():
    found = cases.epochs(cases.stored("photos"), cases.SEEDED | {"num_workers": 2})
    assert found == EXPECTED["epochs"]["seeds of transforms"]


@pytest.mark.parametrize("case", ["zstd, whole", "zstd, two sizes"])
def test_a_new_ingest_of_the_same_samples_gives_the_same_batches(case, tmp_path):
    ds = store(cases.array_samples(), tmp_path / "store")
    assert cases.epochs(ds, cases.EPOCHS[case][1]) == EXPECTED["epochs"][case]


@pytest.mark.parametrize("case", EXPECTED["states"])
def test_a_saved_state_resumes_to_the_same_rest_of_its_epoch(case):
    saved = EXPECTED["states"][case]
    assert (saved["state"]["layout"] or {"run": 1})["run"] == (64 if case.startswith("runs") else 1)
    assert cases.resumed(case, saved["state"]) == saved["rest"]


@pytest.mark.parametrize("case", ["runs", "a sampler, crops per image"])
def test_an_old_epoch_can_be_saved_and_resumed_again(case):
    name, options, _, _ = cases.STATES[case]
    first, second = (cases.loader(cases.dataset(name), options) for _ in range(2))
    first.load_state_dict(EXPECTED["states"][case]["state"])
    batch = next(iter(first))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert cases.summary([batch, *second]) == EXPECTED["states"][case]["rest"]


@pytest.mark.parametrize("case", EXPECTED["splits"])
def test_a_split_holds_the_same_samples(case):
    assert cases.split(case) == EXPECTED["splits"][case]


def test_every_case_was_recorded():
    asked = {"epochs": cases.EPOCHS, "states": cases.STATES, "splits": cases.SPLITS}
    assert {name: list(EXPECTED[name]) for name in asked} == {name: list(own) for name, own in asked.items()}
