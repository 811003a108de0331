import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.support.pictures import hwc, ids_of, jpeg, photo, reference, same, store, under


def draws(sample):
    top = random.randrange(100)
    crop = sample["images"][:, top : top + 8, :8].float()  # a read in the middle of the draws
    return {"images": crop, "draws": torch.tensor([random.random(), np.random.rand(), torch.rand(())])}


def test_randomness_differs_by_sample_and_epoch_but_not_by_workers(photos):
    def two_epochs(**options):
        loader = photos.pytorch(4, transform=draws, crops_per_image=2, **options)
        return [*loader, *loader]

    expected = two_epochs(num_workers=0)
    assert len(torch.cat([batch["draws"] for batch in expected]).unique()) == 2 * 12 * 3
    assert same(two_epochs(num_workers=1), expected) and same(two_epochs(num_workers=3), expected)
    assert not same(two_epochs(num_workers=0, seed=1), expected)


def test_randomness_is_the_same_from_s3(files, photos, s3):
    remote = store(files, s3)
    s3.proxy.delay(0.005)
    options = {"transform": draws, "crops_per_image": 4, "fields": ["images"]}
    assert same(list(remote.pytorch(12, num_workers=1, **options)), list(photos.pytorch(12, num_workers=0, **options)))


def test_the_callers_own_randomness_is_left_alone(photos):
    def after(run):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        run()
        return random.random(), np.random.rand(), torch.rand(()).item()

    loader = photos.pytorch(transform=draws, num_workers=0, batch_transform={"draws": torch.rand_like})
    assert after(lambda: list(loader)) == after(lambda: None)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_crop_inside_a_transform_reads_only_its_tiles(place, num_workers):
    file = jpeg(photo(1500, 2000), 6)
    real = torch.from_numpy(reference(file).copy()).permute(2, 0, 1)
    pipeline = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.RandomCrop(64)])
    loader = store([file], place).pytorch(4, transform=pipeline, crops_per_image=8, num_workers=num_workers)
    for batch in loader:
        for seed, crop in zip(batch["seed"], batch["images"], strict=True):
            torch.manual_seed(seed)
            assert torch.equal(crop, pipeline(real))
    assert loader.stats["bytes"] / 8 < 0.1 * len(file)


def test_what_a_transform_receives(pairs):
    def describe(sample):
        images, masks = sample["images"], sample["masks"]
        assert sample["box"] == (266, 306, 8, 8) and sample["index"] == 0 and 0 <= sample["seed"] < 2**32
        return f"{type(images).__name__} {np.shape(images)} {type(masks).__name__} {np.shape(masks)}"

    def received(image_type):
        options = {"transform": describe, "image_type": image_type, "num_workers": 0}
        return next(iter(pairs[:1].pytorch(crop=v2.CenterCrop(8), **options)))[0]

    assert received("tensor") == "Tensor torch.Size([3, 8, 8]) Mask torch.Size([8, 8])"
    assert received("numpy") == "ndarray (8, 8, 3) ndarray (8, 8)"
    assert received("pil") == "Image (8, 8, 3) Image (8, 8)"


@pytest.mark.parametrize("wrap", [lambda pipeline: pipeline, lambda pipeline: {"images": pipeline}])
def test_a_leading_crop_takes_the_fast_path_for_pil_pipelines(photos, originals, wrap):
    pipeline = v1.Compose([v1.RandomCrop(50), v1.ToTensor()])
    batch = next(iter(photos.pytorch(transform=wrap(pipeline), image_type="pil")))
    assert batch["images"].shape == (6, 3, 50, 50) and len(pipeline.transforms) == 2
    for i, box, crop in zip(batch["index"], batch["box"], batch["images"], strict=True):
        assert torch.equal(crop, v1.ToTensor()(Image.fromarray(under(originals[i], box))))


def test_a_resize_after_to_image_takes_the_fast_path(photos):
    pipeline = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(32), v2.ToDtype(torch.float32, scale=True)])
    batch = next(iter(photos.pytorch(transform=pipeline)))
    assert batch["images"].shape == (6, 3, 32, 32) and batch["images"].max() <= 1 and batch["box"][:, :2].any()


@pytest.mark.parametrize("training", [False, True])
def test_timm(photos, originals, training):
    pipeline = pytest.importorskip("timm.data").create_transform(
        64, is_training=training, auto_augment="rand-m9-mstd0.5"
    )
    batch = next(iter(photos.pytorch(transform=pipeline, image_type="pil", shuffle=False)))
    assert batch["images"].shape == (6, 3, 64, 64) and batch["images"].dtype == torch.float32
    if not training:
        assert (batch["images"][1] - pipeline(Image.fromarray(originals[1]))).abs().mean() < 0.05
    with pytest.raises(Exception, match="image_type='pil'"):
        next(iter(photos.pytorch(transform={"images": pipeline})))


@pytest.mark.parametrize("wrapped", [False, True])
def test_albumentations(pairs, wrapped):
    albumentations = pytest.importorskip("albumentations")
    pipeline = albumentations.Compose([albumentations.RandomCrop(40, 40), albumentations.HorizontalFlip()])

    def function(sample):
        result = pipeline(image=sample["images"], mask=sample["masks"])
        return {"images": result["image"], "masks": result["mask"]}

    options = {"transform": function if wrapped else pipeline, "crop": v2.CenterCrop(100)}
    batches = [list(pairs[[0] * 8].pytorch(2, image_type="numpy", num_workers=n, **options)) for n in (0, 2)]
    assert same(*batches) and len(torch.cat([batch["images"] for batch in batches[0]]).unique(dim=0)) == 8
    assert all(np.array_equal(batch["masks"], ids_of(batch["images"][..., 0])) for batch in batches[0])
    with pytest.raises((TypeError, ValueError), match="image_type='numpy'"):
        next(iter(pairs.pytorch(**options)))


@pytest.mark.parametrize(
    ("transform", "image_type", "advice"),
    [
        (v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()]), "tensor", "pil"),
        ({"images": lambda image: image.convert("L")}, "numpy", "pil"),
        ({"images": lambda image: image.astype(float)}, "tensor", "numpy"),
        ({"images": lambda image: image.float()}, "pil", "tensor"),
        (v2.Compose([v2.RandomHorizontalFlip()]), "numpy", "tensor"),
    ],
)
def test_the_error_says_which_image_type_to_pass(photos, transform, image_type, advice):
    with pytest.raises((TypeError, AttributeError), match=f"image_type='{advice}'"):
        next(iter(photos.pytorch(transform=transform, image_type=image_type, num_workers=0)))


@pytest.mark.parametrize("image_type", ["tensor", "pil"])
@pytest.mark.parametrize(
    "step",
    [
        v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.RandomRotation(40), v2.RandomAffine(20, (0.1, 0.1)),
        v2.RandomPerspective(0.2, 1), v2.ElasticTransform(), v2.RandomZoomOut(p=1, side_range=(1, 1.2)), v2.Pad(5),
        v2.RandomResize(300, 700), v2.ScaleJitter((500, 500), (0.7, 1.3)), v2.RandomResizedCrop(400),
    ],
)  # fmt: skip
def test_masks_follow_v2_geometry(pairs, step, image_type):
    pipeline = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(300), step, v2.CenterCrop(200)])
    batch = next(iter(pairs[[0, 5]].pytorch(transform=pipeline, image_type=image_type, num_workers=0)))
    assert set(batch["masks"].unique().tolist()) <= {0, 5, 15, 255}
    assert (batch["masks"].numpy() == ids_of(batch["images"][:, 0])).mean() > 0.85


def test_two_pictures_both_follow_a_v2_transform(tmp_path):
    ds = store([{"images": photo(300, 300), "other_images": photo(300, 300)}], tmp_path / "store")
    batch = next(iter(ds.pytorch(transform=v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomCrop(20)]))))
    assert batch["images"].shape == (1, 3, 20, 20) and torch.equal(batch["images"], batch["other_images"])
    with pytest.raises(ValueError, match="would not stay aligned"):
        ds.pytorch(transform=v1.RandomCrop(20))


def test_any_collatable_result_and_collate_fn(annotated):
    def tokenise(sample):
        return sample["images"], {"ids": torch.arange(len(sample["captions"])), "text": sample["captions"]}

    images, extra = next(iter(annotated.pytorch(3, crop=8, transform=tokenise, shuffle=False, as_tuple=True)))
    assert images.shape == (3, 3, 8, 8) and extra["ids"].shape == (3, 9) and extra["text"][2] == "caption 2"
    loader = annotated.pytorch(4, shuffle=False, collate_fn=lambda samples: [s["images"].shape[1] for s in samples])
    assert list(loader) == [[20, 21, 22, 23], [24, 25]]


def test_batch_transform_in_both_forms(pairs):
    def check(batch):
        assert type(batch["masks"]) is tv_tensors.Mask
        return v2.RandomHorizontalFlip(1)(batch)

    plain = next(iter(pairs.pytorch(2, crop=16)))
    flipped = next(iter(pairs.pytorch(2, crop=16, batch_transform=check, device="cpu")))
    assert all(torch.equal(flipped[key], plain[key].flip(-1)) for key in ("images", "masks"))
    assert torch.equal(flipped["box"], plain["box"])
    scaled = next(iter(pairs.pytorch(2, crop=16, batch_transform={"images": lambda images: images / 255})))
    assert torch.equal(scaled["images"], plain["images"] / 255) and torch.equal(scaled["masks"], plain["masks"])


def test_the_map_style_dataset_in_a_stock_loader(photos, originals):
    dataset = photos.torch_dataset(crop=32)
    assert len(dataset) == 6 and np.array_equal(
        hwc((sample := dataset[-1])["images"]), under(originals[5], sample["box"])
    )

    def epoch(seed):
        torch.manual_seed(seed)
        return list(torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=2))

    batches = epoch(0)
    assert same(epoch(0), batches) and not same(epoch(1), batches)
    for batch in batches:
        for i, box, crop in zip(batch["index"], batch["box"], batch["images"], strict=True):
            assert np.array_equal(hwc(crop), under(originals[i], box))
    assert type(photos.torch_dataset(transform=lambda sample: sample["images"][:, :5, :5])[0]) is torch.Tensor
    with pytest.raises(IndexError):
        dataset[6]
