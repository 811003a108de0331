"""Real two-process gloo runs over 27 samples in batches of 4: four steps an epoch, and one repeat."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.pictures import numbered, store


@pytest.fixture
def ds(tmp_path):
    return store(numbered(27, classes=10), tmp_path / "store")


def run(program, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("runs.py"), program, tmp_path / "store", tmp_path]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "GROUP_RANK": "0"}
    with (tmp_path / "log").open("w") as log:
        environments = [{**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        ranks = [subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=tmp_path) for env in environments]
        try:
            assert [rank.wait(150) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    return [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in "01"]


def check_epoch(first, second, repeats=1):
    assert (list(map(len, first)), list(map(len, second))) == ([4, 4, 4, 2], [4, 4, 4, 1 + repeats])
    samples = [sample for batch in first + second for sample in batch]
    assert sorted(index for index, padding, *_ in samples if not padding) == list(range(27))


@pytest.mark.parametrize("program", ["ddp", "accelerate"])
def test_each_sample_is_seen_once_across_ranks(ds, tmp_path, program):
    first, second = run(program, tmp_path)
    for epoch in range(2):
        check_epoch(first["epochs"][epoch], second["epochs"][epoch])
    assert first["epochs"][0] != first["epochs"][1] and first["length"] == second["length"] == 4
    if program == "ddp":
        assert first["alone"] == 7 and first["state"] == second["state"]


def test_lightning_fits_validates_and_resumes(ds, tmp_path):
    first, second = run("lightning", tmp_path)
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
