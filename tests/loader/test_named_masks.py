"""A mask is known by its stored role, whatever its field is called."""

import albumentations as A
import numpy as np
import pytest
from torchvision.transforms import v2

import tilestream as ts
from tests.support.pictures import ids_of, photo, store


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    image = photo(300, 320)
    ids = ids_of(image[..., 0])
    return store([{"images": image, "seg": ts.Mask(ids), "masks": ids}], tmp_path_factory.mktemp("seg") / "store")


@pytest.mark.parametrize(
    "options",
    [
        {"transform": v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomCrop(64)])},
        {"transform": v2.RandomVerticalFlip(1), "image_type": "pil"},
        {"batch_transform": v2.RandomVerticalFlip(1), "crop": 64},
        {
            "transform": A.Compose([A.HorizontalFlip(1), A.ToTensorV2()], additional_targets={"masks": "mask"}),
            "image_type": "numpy",
        },
    ],
    ids=["v2", "pil", "batch", "albumentations"],
)
def test_it_follows_its_image(ds, options):
    ((images, seg, masks),) = ds.pytorch(as_tuple=True, num_workers=0, **options)
    assert np.array_equal(seg, ids_of(images[:, 0].numpy())) and np.array_equal(seg, masks)


def test_it_is_never_left_behind(ds):
    with pytest.raises(ValueError, match="does not move 'seg'"):
        ds.pytorch(fields=["images", "seg"], transform={"images": v2.RandomHorizontalFlip()})
    with pytest.raises(ValueError, match=r"would leave \['masks'\] behind"):
        list(ds.pytorch(transform=A.Compose([A.HorizontalFlip()]), image_type="numpy", num_workers=0))


def test_it_is_aimed_at_padded_and_resized_as_a_mask(ds):
    (batch,) = ds.pytorch(crop=ts.RandomCrop(2, on="seg", classes=[5]), crops_per_image=16)
    assert (batch["seg"] == 5).flatten(1).any(1).all()
    (batch,) = ds.pytorch(crop=v2.Compose([ts.Resize(50), ts.RandomCrop(64, pad=True, fill=1, mask_fill=9)]))
    assert batch["seg"][0, -1, -1] == 9 and set(batch["seg"].unique().tolist()) <= {0, 5, 9, 15, 255}
