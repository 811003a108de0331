import numpy as np
import pytest
from PIL import Image

from tilestream._loader.resample import resample_nearly
from tilestream._read.resize import UNFILTERED, resample


@pytest.mark.parametrize("method", ["bilinear", "bicubic", UNFILTERED])
@pytest.mark.parametrize("channels", [1, 3, 4, 5])
def test_a_box_between_pixels_is_resized_nearly_as_pillow_does(method, channels):
    rng = np.random.default_rng(channels)
    bands = [Image.fromarray(rng.integers(0, 256, (30, 40), np.uint8)).resize((160, 120)) for _ in range(channels)]
    pixels, differing = np.stack(bands, axis=2), 0
    slopes = sum(np.abs(np.diff(pixels.astype(int), axis=axis)).max() for axis in (0, 1))
    for _ in range(60):
        margins = rng.uniform(0, 8, 4) * (rng.random(4) < 0.7)  # some sides lie on the edge
        box, size = (np.array([0, 0, 120, 160]) + margins * [1, 1, -1, -1]).tolist(), rng.integers(20, 130, 2).tolist()
        found, expected = resample_nearly(pixels, box, size, method), resample(pixels, box, size, method)
        assert found.shape == expected.shape
        error = np.abs(found.astype(int) - expected)
        assert error[2:-2, 2:-2].max() <= 0.1 * slopes + 1  # a tenth of a pixel each way, and rounding
        assert error.mean() < 1.5
        differing += error.any()
    assert differing > 20  # else Pillow did the work
