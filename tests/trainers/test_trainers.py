"""Real two-process gloo runs over 27 samples in batches of 4: four steps an epoch, and one repeat."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.pictures import numbered, store

pytestmark = pytest.mark.timeout(800)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainers")


@pytest.fixture(scope="module")
def ds(folder):
    return store(numbered(27, classes=10), folder / "store")


@pytest.fixture(scope="module")
def seen_by(ds, folder):
    """Runs all programs, and gives a function from a program's name to what each of its ranks wrote down."""
    command = [sys.executable, Path(__file__).with_name("runs.py"), folder / "store", folder]
    with (folder / "log").open("w") as log:
        subprocess.run([*command, "ddp", "accelerate", "lightning"], stdout=log, stderr=log, cwd=folder)

    def results(program):
        codes = folder / program / "codes.json"
        assert codes.exists() and json.loads(codes.read_text()) == [0, 0], (folder / "log").read_text()
        return [json.loads((folder / program / f"rank{rank}.json").read_text()) for rank in "01"]

    return results


def check_epoch(first, second, repeats=1):
    assert (list(map(len, first)), list(map(len, second))) == ([4, 4, 4, 2], [4, 4, 4, 1 + repeats])
    samples = [sample for batch in first + second for sample in batch]
    assert sorted(index for index, padding, *_ in samples if not padding) == list(range(27))


@pytest.mark.parametrize("program", ["ddp", "accelerate"])
def test_each_sample_is_seen_once_across_ranks(seen_by, program):
    first, second = seen_by(program)
    for epoch in range(2):
        check_epoch(first["epochs"][epoch], second["epochs"][epoch])
    assert first["epochs"][0] != first["epochs"][1] and first["length"] == second["length"] == 4
    if program == "ddp":
        assert first["alone"] == 7 and first["state"] == second["state"]


def test_lightning_fits_validates_and_resumes(seen_by):
    first, second = seen_by("lightning")
    for start in (0, 4, 8):
        check_epoch(first["unbroken"][start : start + 4], second["unbroken"][start : start + 4])
    check_epoch(first["validated"], second["validated"], repeats=0)
    check_epoch(first["fabric"], second["fabric"])
    for seen in (first, second):
        assert seen["overfitted"] == seen["unbroken"][:2] * 3
        assert seen["unbroken"][:4] != seen["unbroken"][4:8]
        for name, steps in {"step=2": 2, "step=4": 4, "step=7": 7, "epoch=0": 4}.items():
            assert seen[name] == seen["unbroken"][steps:], name
            assert seen[f"{name}, estimated"] == seen[name], name
    for trainer in ("Lightning", "Fabric"):
        assert first[f"{trainer}, one model"] == second[f"{trainer}, one model"]
        assert sorted(index for batch in first[f"{trainer}, one model"] for index, *_ in batch) == list(range(27))


def test_a_loader_in_order_looks_sequential_to_trainers(ds):
    loaders = ds.pytorch(shuffle=False), ds.pytorch(), ds.pytorch(shuffle=False, sampler=[1, 0])
    assert [isinstance(own.sampler, torch.utils.data.SequentialSampler) for own in loaders] == [True, False, False]


@pytest.mark.filterwarnings("ignore")
def test_the_hugging_face_trainer_takes_the_map_style_dataset(ds, tmp_path):
    transformers = pytest.importorskip("transformers")
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, images, labels, index):
            seen.extend(index.tolist())
            return {"loss": torch.nn.functional.cross_entropy(super().forward(images.flatten(1) / 255), labels)}

    arguments = transformers.TrainingArguments(
        tmp_path / "out", num_train_epochs=1, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    transformers.Trainer(Model(48, 10), arguments, train_dataset=ds.torch_dataset(crop=4)).train()
    assert sorted(seen) == list(range(27))
