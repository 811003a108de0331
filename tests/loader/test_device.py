from dataclasses import dataclass

import pytest
import torch

from tests.support.pictures import same
from tilestream._loader.device import Mover, _copy_stream, mover_for

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_every_tensor_of_a_batch_reaches_the_device(annotated):
    seen = []
    loader = annotated.pytorch(3, device="meta", batch_transform={"vector": lambda t: seen.append(t.device.type) or t})
    batch = next(iter(loader))
    tensors = [*batch["images"], *batch["boxes"], batch["labels"], batch["index"], batch["box"]]
    assert {tensor.device.type for tensor in tensors} == {*seen} == {"meta"} and isinstance(batch["captions"][0], str)


@cuda
@pytest.mark.parametrize("transform", [None, dict])
def test_cuda_batches_equal_cpu_ones_and_never_change(photos, transform):
    options = {"crop": 224, "crops_per_image": 40, "transform": transform, "fields": ["images", "labels"]}
    kept, busy = [], torch.ones(2048, 2048, device="cuda")
    for batch in photos.pytorch(8, device="cuda", **options):
        busy @ busy  # so that the next copy overlaps with work
        assert batch["images"].is_cuda and batch["images"].dtype == torch.uint8
        kept.append(batch)
    assert same(
        [{key: value.cpu() for key, value in batch.items()} for batch in kept], list(photos.pytorch(8, **options))
    )


@cuda
def test_cuda_resume_counts_only_batches_handed_over(photos):
    def make():
        noisy = {"images": lambda images: (images / 255 + torch.rand((), device=images.device)).cpu()}
        return photos.pytorch(2, crop=32, device="cuda", batch_transform=noisy, fields=["images"], as_tuple=True)

    next(batches := iter(loader := make()))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert same(list(resumed), list(batches))


def test_a_mover_that_works_ahead_changes_neither_batches_nor_the_saved_state(tiny, monkeypatch):
    expected = list(tiny.pytorch(4))
    monkeypatch.setattr(Mover, "works_ahead", True)
    batches = iter(loader := tiny.pytorch(4, device="cpu"))
    first = [next(batches) for _ in range(9)]
    assert loader.state_dict()["consumed"] == 36 and same([*first, *batches], expected)


@dataclass(frozen=True)
class Pair:
    images: torch.Tensor
    others: dict


def test_a_dataclass_reaches_the_device(tiny):
    def collate(samples):
        return Pair(torch.stack([own["images"] for own in samples]), {"ones": [torch.ones(1)], "name": "a"})

    batch = next(iter(tiny.pytorch(3, collate_fn=collate, device="meta", num_workers=0)))
    assert batch.images.is_meta and batch.others["ones"][0].is_meta and batch.others["name"] == "a"


def test_mps_gets_no_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, dtype: (device.type, dtype))
    moved = Mover(torch.device("mps")).start([torch.ones(1, dtype=dtype) for dtype in (torch.float64, torch.int64)])
    assert moved == [("mps", torch.float32), ("mps", torch.int64)]


def test_a_stream_is_made_once_for_each_device(monkeypatch):
    made = []
    monkeypatch.setattr(torch.cuda, "Stream", made.append)
    _copy_stream.cache_clear()
    try:
        for number in (0, 1, 0, 1):
            mover_for(torch.device("cuda", number))
    finally:
        _copy_stream.cache_clear()
    assert [device.index for device in made] == [0, 1]


@cuda
def test_cuda_passes_share_one_stream():
    assert mover_for(torch.device("cuda"))._stream == mover_for(torch.device("cuda"))._stream


@pytest.mark.parametrize(
    ("variables", "gpus", "workers"),
    [
        ({"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0", "WORLD_SIZE": "8"}, 4, 8),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "8"}, 4, 4),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, 0, 8),
        ({}, 4, 16),
    ],
)
def test_the_ranks_of_a_host_share_its_cores(photos, monkeypatch, variables, gpus, workers):
    monkeypatch.setattr("tilestream._loader.loader.cores", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert photos.pytorch(crop=224)._count_workers() == workers


def test_timms_sampler_is_not_divided_again(tiny):
    from timm.data.distributed_sampler import OrderedDistributedSampler

    sampler = OrderedDistributedSampler(tiny, num_replicas=2, rank=1)
    batches = tiny.pytorch(10, sampler=sampler, rank=1, world_size=2)
    assert [index for batch in batches for index in batch["index"].tolist()] == list(sampler)
