import subprocess
import sys

import numpy as np
import pytest
import torch

import tilestream as ts
from tests.display.support import noise, pixels, store
from tilestream._display.batches import show_batch


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    samples = (
        {"images": np.zeros((40 + i, 50, 3), np.uint8), "masks": np.ones((40 + i, 50), np.uint8), "labels": "ab"[i % 2]}
        for i in range(4)
    )
    return store(tmp_path_factory.mktemp("batches"), samples)


@pytest.mark.parametrize("as_tuple", [False, True])
@pytest.mark.parametrize(("crop", "views"), [(None, 1), (32, 1), ([32, 16], 2)])
@pytest.mark.parametrize("size", [1, 3])
def test_every_form_of_batch_has_its_masks_and_labels(ds, size, crop, views, as_tuple):
    picture = ts.show(next(iter(ds.pytorch(size, crop=crop, as_tuple=as_tuple, shuffle=False))))
    assert len(picture._panels) == size * views
    assert picture._panels[0].caption[0].startswith("#0 label 0")
    assert all(np.asarray(panel.image).any() for panel in picture._panels)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
def test_types_and_channel_counts(dtype, channels):
    images = torch.zeros(2, channels, 16, 32)
    images[..., 16:] = 255
    shown = pixels(ts.show(images.to(dtype)))
    assert shown.shape == (64, 128, 3)
    assert (shown[:, :64] == 0).all()
    assert (shown[:, 64:] == 255).all()


def test_normalised_pixels_look_like_the_original():
    original = torch.from_numpy(noise(128, 128)).permute(2, 0, 1)[None]
    normalised = ((original / 255 - 0.45) / 0.22).requires_grad_()
    assert np.abs(pixels(ts.show(normalised)).astype(int) - pixels(ts.show(original))).max() <= 3


@pytest.mark.parametrize("value", [0, 7, np.nan, np.inf, -3.4e38])
def test_flat_and_missing_values(value):
    assert ts.show(torch.full((1, 3, 8, 8), float(value)))._panels


def test_one_sample_and_numpy(ds):
    assert pixels(ts.show(ds[0])).shape == (102, 128, 3)
    assert pixels(ts.show(np.zeros((2, 16, 32, 3), np.uint8))).shape == (64, 128, 3)


def test_a_tuple_may_start_with_something_else():
    assert len(ts.show((torch.zeros(2), torch.zeros(2, 3, 8, 8)))._panels) == 2


def test_captions():
    batch = {
        "images": torch.zeros(40, 3, 8, 8),
        "labels": torch.tensor([[1, 0, 1]] * 40),
        "boxes": [torch.zeros(5, 4)] * 40,
        "captions": ["a cat"] * 40,
        "index": torch.arange(40) + 7,
    }
    picture = ts.show(batch)
    assert picture._title == "A batch of 40 samples, the first 32"
    assert picture._panels[0].caption == ["#7 labels 0, 2", "a cat"]
    assert show_batch(batch, ["x", "y", "z"])._panels[0].caption[0] == "#7 x, z"


@pytest.mark.parametrize("batch", [{"labels": torch.zeros(4)}, [], None, "photos"])
def test_no_images(batch):
    with pytest.raises(ValueError, match="found no images"):
        ts.show(batch)


def test_it_needs_neither_torch_nor_a_notebook():
    code = (
        "import sys, numpy, tilestream; tilestream.show(numpy.zeros((1, 8, 8, 3))).to_pil();"
        "assert not {'torch', 'matplotlib', 'IPython'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
