"""The 8-bit resize: torch's bits for whole images, Pillow's within rounding for boxes, and alike without its kernel."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.kernels.support import python
from tests.support.compiled import BUILDS, checked_kernel
from tests.support.pictures import noise
from tests.support.rounds import FUZZ_ROUNDS
from tilestream._read.filters import FILTERS, UNFILTERED
from tilestream._read.resize import resample


@pytest.mark.parametrize("method", FILTERS)
def test_a_whole_image_is_resized_as_torch_does(method, either_decoder):
    rng = np.random.default_rng(0)
    for _ in range(40):
        pixels, size = noise(*rng.integers(2, 200, 2), 3), rng.integers(2, 130, 2).tolist()
        image, mode = torch.from_numpy(pixels).permute(2, 0, 1)[None], method.split()[0]
        expected = torch.nn.functional.interpolate(image, size, mode=mode, antialias=method != UNFILTERED)
        assert np.array_equal(resample(pixels, (0, 0, *pixels.shape[:2]), size, method), expected[0].permute(1, 2, 0))


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_a_box_between_pixels_is_resized_as_pillow_does(method):
    rng, pixels = np.random.default_rng(0), noise(120, 160, 3)
    for _ in range(40):
        margins = rng.integers(0, 64, 4) / 8 * (rng.random(4) < 0.7)  # some sides lie on the edge
        y0, x0, y1, x1 = box = (np.array([0, 0, 120, 160]) + margins * [1, 1, -1, -1]).tolist()
        height, width = size = rng.integers(20, 200, 2).tolist()
        mode = Image.Resampling[method.upper()]  # in two calls, since Pillow may choose the other order
        across = Image.fromarray(pixels).resize((width, 120), mode, (x0, 0, x1, 120))
        expected = across.resize((width, height), mode, (0, y0, width, y1))
        error = np.abs(resample(pixels, box, size, method).astype(int) - expected)
        assert error.max() <= 2 and error.mean() < 0.05


@pytest.mark.timeout(600)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", ["resize", "means"])
def test_a_kernel_equals_its_twin_in_any_layout_and_keeps_inside_its_buffers(name, build):
    assert int(python("-m", "tests.kernels.resize_fuzz", name, checked_kernel(name, build), FUZZ_ROUNDS // 4))
