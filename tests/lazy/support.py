"""Running the same code on a lazy image and on the real one."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten
from torchvision import tv_tensors

from tests.support.pictures import ids_of, photo

HEIGHT, WIDTH = 768, 720  # large enough for overviews to be read
PIXELS = photo(HEIGHT, WIDTH)
IDS = ids_of(np.asarray(Image.fromarray(PIXELS[..., 0]).reduce(16).resize((WIDTH, HEIGHT), Image.BICUBIC)))


def real_image(image_type):
    if image_type == "tensor":
        return torch.from_numpy(PIXELS.transpose(2, 0, 1).copy())
    return Image.fromarray(PIXELS) if image_type == "pil" else PIXELS.copy()


def real_mask(image_type):
    if image_type == "pil":
        return Image.fromarray(IDS).convert("P")
    return tv_tensors.Mask(IDS.copy()) if image_type == "tensor" else IDS.copy()


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)


def error_of(function, image):
    """The type and text of what the function raises."""
    with pytest.raises(Exception) as caught:
        function(image)
    return caught.type, str(caught.value)


class Bench:
    def __init__(self, dataset):
        self.dataset, self.calls = dataset, []

    @property
    def regions(self):
        return [region for _, regions in self.calls for region in regions]

    @property
    def pixels_read(self):
        """At full size."""
        return sum(int(np.prod(region.delivered)) for region in self.regions if region.size is None)

    @property
    def reads_overviews(self):
        return any(region.size for region in self.regions)

    @property
    def reads_midway(self):
        return any(midway for midway, _ in self.calls)

    def lazily(self, function, image_type, fields, seed=0):
        def transform(sample):
            seed_all(seed)
            return function(*(sample[name] for name in fields))

        self.calls.clear()
        return self.dataset.torch_dataset(transform=transform, image_type=image_type, fields=fields)[0]

    def compare(self, function, image_type="tensor", fields=("images",), seed=0):
        """Check that a function cannot tell the two apart, and return the number of pixels that it read."""
        found = self.lazily(function, image_type, fields, seed)
        seed_all(seed)
        expected = function(*((real_mask if name == "masks" else real_image)(image_type) for name in fields))
        assert_alike(found, expected, exactly=not self.reads_overviews)
        return self.pixels_read


def assert_alike(found, expected, exactly):
    (found, structure), (expected, wanted) = tree_flatten(found), tree_flatten(expected)
    assert structure == wanted
    for one, other in zip(found, expected, strict=True):
        assert type(one) is type(other) and type(one).__name__ == type(other).__name__
        if isinstance(one, Image.Image):
            assert (one.mode, one.getpalette()) == (other.mode, other.getpalette())
        one, other = (np.asarray(it.detach() if isinstance(it, torch.Tensor) else it) for it in (one, other))
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        if exactly or not one.ndim:
            np.testing.assert_array_equal(one, other)
        elif set(np.unique(other)) <= set(np.unique(IDS)):
            assert set(np.unique(one)) <= set(np.unique(IDS)) and (one == other).mean() > 0.9
        else:
            peak = 255 if other.dtype == np.uint8 else np.ptp(other) * 255 / np.ptp(PIXELS).item()
            assert np.mean((one.astype(float) - other) ** 2) <= peak**2 / 10**3.5
