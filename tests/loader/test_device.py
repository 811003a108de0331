import pytest
import torch

from tests.support.pictures import same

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
