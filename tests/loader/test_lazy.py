"""The lazy tensor gives what a real one gives, and reads only what it must."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tilestream._loader.transforms.lazy import Canvas, LazyPlain, Unread, load_together, loaded

REAL = torch.randint(256, (3, 200, 300), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def lazy(real=REAL):
    """A lazy copy of a tensor, and the list of the areas that each of its calls reads."""
    areas = []

    def read(wanted):
        areas.append([(y1 - y0) * (x1 - x0) for _, (y0, x0, y1, x1) in wanted])
        return [real.reshape(-1, 200, 300)[:, y0:y1, x0:x1].clone() for _, (y0, x0, y1, x1) in wanted]

    window = (0, 0, 200, 300)
    return LazyPlain(Unread(Canvas(read, None, real.dtype, window), window, real.shape[:-2])), areas


def compare(function, make=lambda tensor: tensor):
    """Check that a function cannot tell the two apart, and return the number of pixels that it read."""
    tensor, areas = lazy()
    torch.manual_seed(3)
    found = loaded(function(make(tensor)))
    torch.manual_seed(3)
    expected = function(make(REAL.clone()))
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return sum(map(sum, areas))


FLIP = v2.RandomHorizontalFlip(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[:, 10:42, 20:52],
        lambda t: t[..., -32:, :32].float() / 255,
        lambda t: t[:, 5:][..., 7:][:, :32, torch.tensor(3) : np.int64(35)],
        lambda t: t.flip(-1)[:, 9:, 4:90].flip(1, 2)[:, :32, 3:35],
        lambda t: torch.flip(t, dims=[1]).narrow(1, 4, 32).narrow(-1, 8, 32),
        lambda t: t.clone().detach().unsqueeze(0)[..., :32, :32],
        lambda t: (t[:, : t.shape[1] - 168, : t.size(2) - 268], len(t), t.ndim, t.numel()),
        v1.RandomCrop(32),
        v1.CenterCrop(32),
        v1.Compose([v1.RandomVerticalFlip(1), v1.RandomCrop(32), v1.ColorJitter(0.5)]),
        v2.RandomCrop(32),
        v2.Compose([v2.ToImage(), FLIP, v2.RandomCrop(32)]),
        v2.Compose([v2.ToImage(), v2.CenterCrop(32), FLIP, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]),
        v2.Compose([v2.ToImage(), v2.RandomCrop(32), v2.Resize(20), v2.RandomRotation(30), v2.ColorJitter(0.3, 0.3)]),
        v2.Compose([v2.ToImage(), v2.RandomCrop(32), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None})]),
    ],
)
def test_crops_read_only_their_own_pixels(function):
    assert compare(function) == 32 * 32


@pytest.mark.parametrize("transforms", [v1, v2])
def test_five_crop_reads_five_windows(transforms):
    assert compare(transforms.FiveCrop(32)) == 5 * 32 * 32


def change_in_place(t):
    a, b = t[:, :20, :20], t[:, 10:40, 10:40]
    a.zero_()
    b += 1
    t[:, 15:17] = 9
    return a, b, t[:, 100:, 100:], t.flip(-1)


def change_a_copy(t):
    flipped, cloned = t.flip(-1), t.clone()
    flipped[:, :5].fill_(1)
    t[:, 3:8].numpy()[:] = 2
    return t, flipped, cloned


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t, lambda t: t[0], lambda t: t[1:], lambda t: t[:, ::2], lambda t: t[:, 5:5], lambda t: t[t > 9],
        lambda t: t[None], lambda t: t.flip(0), lambda t: t.permute(1, 2, 0), lambda t: t.sum().item(),
        lambda t: t.numpy(), np.asarray, lambda t: t[:, :2, :2].tolist(), lambda t: torch.stack([t, t]),
        lambda t: torch.ones(1) + t, lambda t: tv_tensors.Image(REAL) + t, lambda t: t.to(torch.int32), torch.as_tensor,
        lambda t: len(repr(t)), copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), lambda t: list(t),
        lambda t: torch.zeros_like(REAL).copy_(t), lambda t: t.contiguous().view(-1), lambda t: t.data,
        lambda t: np.array(v2.ToPILImage()(t)), v2.RandomResizedCrop(16), v2.RandomCrop(16, 4), v2.RandAugment(),
        v2.Compose([v2.RandomCrop(32), v2.RandomErasing(1, inplace=True)]), change_in_place, change_a_copy,
    ],
)  # fmt: skip
@pytest.mark.parametrize("make", [lambda tensor: tensor, tv_tensors.Image])
def test_anything_else_gives_the_real_result(function, make):
    compare(function, make)


@pytest.mark.parametrize("key", [np.s_[:, :, :, :], np.s_[5], np.s_[:, ::-1], np.s_[:, 1.5:]])
def test_errors_are_the_real_ones(key):
    with pytest.raises((IndexError, ValueError, TypeError)) as real:
        REAL[key]
    with pytest.raises(real.type):
        lazy()[0][key]


def test_a_mask_stays_a_mask_and_lazy():
    pipeline = v2.Compose([FLIP, v2.RandomCrop(32), v2.Pad(2, fill={tv_tensors.Mask: 255, "others": 0}), v2.Resize(50)])
    mask, areas = lazy(REAL[0])
    torch.manual_seed(0)
    _, found = loaded(pipeline(REAL, mask.as_subclass(tv_tensors.Mask)))
    torch.manual_seed(0)
    _, expected = pipeline(REAL, tv_tensors.Mask(REAL[0]))
    assert type(found) is tv_tensors.Mask and torch.equal(found, expected) and areas == [[32 * 32]]


def test_unread_results_are_read_in_one_call():
    tensor, areas = lazy()
    results = [{"a": tensor[:, :5, :5]}, tensor.flip(-1)[:, :4, :4], tensor[:, 9:12, :3]]
    load_together(results)
    assert torch.equal(loaded(results)[1], REAL.flip(-1)[:, :4, :4]) and [sorted(call) for call in areas] == [
        [9, 16, 25]
    ]
