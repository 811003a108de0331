"""A seed, a saved state and a command line mean what they meant in the first release, which wrote expected.json."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.release_1 import cases
from tests.support.pictures import psnr, store, under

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


@pytest.mark.parametrize("case", EXPECTED["resized"])
def test_resized_crops_have_the_same_boxes_and_pixels_within_a_level(case):
    rows, pixels = cases.resized(*cases.RESIZED[case])
    with np.load(cases.HERE / "resized.npz") as recorded:
        expected = recorded[case]
    assert rows == EXPECTED["resized"][case]
    assert (pixels.dtype, pixels.shape) == (expected.dtype, expected.shape)
    difference = np.abs(pixels.astype(int) - expected)
    if case == "a resize and a crop":  # the first release cut the filter off at the crop's edge, unlike torchvision
        difference = difference[..., 1:-1, 1:-1]
    assert difference.max() <= 1


def test_crops_from_overviews_hold_the_same_boxes_and_show_them():
    """The first release drew boxes in to whole overview pixels even for so small a size, which biased them."""
    ds = cases.stored("wide")
    rows, pixels = cases.rows_and_pixels(ds, cases.REDUCED)
    found, recorded = np.array(rows), np.array(EXPECTED["reduced"]["boxes"])
    near, far = recorded[:, 1:3] - found[:, 1:3], (found - recorded)[:, 3:] - (recorded - found)[:, 1:3]
    step = found[:, 3:].min(axis=1, keepdims=True) / 8
    assert (found[:, 0] == recorded[:, 0]).all() and ((near >= 0) & (far >= 0) & (near < step) & (far < step)).all()
    for (index, *box), crop in zip(rows, pixels, strict=True):
        expected = Image.fromarray(under(ds.images[index], box)).resize((8, 8), Image.Resampling.BILINEAR)
        assert psnr(crop.transpose(1, 2, 0), expected) >= 35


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


def test_commands_give_the_same_output_and_exit_codes(tmp_path):
    assert cases.command_line(tmp_path) == list(EXPECTED["commands"].values())


@pytest.mark.parametrize("command", EXPECTED["flags"])
def test_no_option_of_a_command_is_gone(command):
    assert set(cases.flags(command)) >= set(EXPECTED["flags"][command]) >= {"--help"}


def test_every_case_was_recorded():
    asked = {"epochs": cases.EPOCHS, "resized": cases.RESIZED, "states": cases.STATES, "splits": cases.SPLITS}
    assert {name: list(EXPECTED[name]) for name in asked} == {name: list(own) for name, own in asked.items()}
