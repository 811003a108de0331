"""The lazy tensor gives what a real one gives, and reads only what it must."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.lazy.support import HEIGHT, WIDTH, error_of, real_image

REAL = real_image("tensor")
FLIP = v2.RandomHorizontalFlip(1)
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), [0.2, 0.3, 0.25]


def changed_constant(t):
    mean = MEAN.clone()
    centred = t / 255 - mean
    mean.zero_()
    return centred[:, :32, :32]


def in_place_on_all(t):
    floats = t.float()
    seen_later, copied_before = floats.permute(1, 2, 0), floats + 0
    floats /= 255
    floats[1].sub_(0.5).clamp_(min=0)
    floats[floats > 0.7] = 0
    return seen_later[:16, :32], copied_before[:, 20:36, :32]


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[:, 10:42, 20:52],
        lambda t: t[..., -32:, :32].float() / 255,
        lambda t: t[:, 5:][..., 7:][:, :32, torch.tensor(3) : np.int64(35)],
        lambda t: t.flip(-1)[:, 9:, 4:90].flip(1, 2)[:, :32, 3:35],
        lambda t: torch.flip(t, dims=[1]).narrow(1, 4, 32).narrow(-1, -40, 32),
        lambda t: t.clone().detach().unsqueeze(0)[..., :32, :32],
        lambda t: (t[:, : t.shape[1] - HEIGHT + 32, : t.size(2) - WIDTH + 32], len(t), t.ndim, t.numel(), t.stride()),
        lambda t: t.permute(1, 2, 0)[5:37, 9:41],
        lambda t: t.permute(2, 1, 0).contiguous()[5:21, 9:73].flip(0),
        lambda t: (t.permute(1, 2, 0).float().permute(2, 0, 1).stride(), t[:, :32, :32]),
        lambda t: torch.rot90(t, 1, (1, 2))[:, 3:19, 7:71],
        lambda t: t[None].to(torch.float64).squeeze()[[2, 1, 0]][:2, :32, :32],
        lambda t: ((t.float() / 255 - MEAN) * 2).clamp(-1, 1).mean(0, keepdim=True).repeat(3, 1, 1)[:, :32, :32],
        lambda t: (lambda r, g, b: torch.stack([b, g, r]))(*t)[:, 2:34, :32],
        lambda t: torch.cat([t, (t[:1] > 99).byte()]).view(1, 4, HEIGHT, WIDTH)[0, :, :32, 1:33],
        lambda t: torch.arange(256).flip(0)[t.long()][:, :32, :32],
        lambda t: copy.deepcopy({"t": t})["t"][:, :32, :32],
        lambda t: F.pad(t, (9, 9, 9, 9), value=7)[:, :41, :41],
        lambda t: torch.cat(t.chunk(3)[::-1])[:, :32, :32],
        lambda t: t.split([700, 36, 32], dim=1)[2].split(32, 2)[1],
        lambda t: t[:1].expand(3, HEIGHT, WIDTH)[:, :32, :32],
        changed_constant,
        in_place_on_all,
        v1.RandomCrop(32),
        v1.CenterCrop(32),
        v1.Compose([v1.ConvertImageDtype(torch.float), v1.Normalize(MEAN.flatten(), STD), v1.RandomCrop(32)]),
        v1.Compose([v1.ToPILImage(), v1.RandomHorizontalFlip(1), v1.RandomCrop(32), v1.ToTensor()]),
        v1.Compose([v1.Grayscale(), v1.RandomInvert(1), v1.RandomCrop(32)]),
        v2.RandomCrop(32),
        v2.Compose([v2.ToImage(), FLIP, v2.RandomCrop(32, padding=4, padding_mode="reflect")]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(STD, STD), v2.RandomCrop(32)]),
        v2.Compose([v2.ToPILImage(), v2.RandomCrop(32), v2.ToImage()]),
        v2.Compose([v2.ToImage(), v2.CenterCrop(32), FLIP, v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]),
        v2.Compose([v2.ToImage(), v2.RandomCrop(32), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None})]),
    ],
)
def test_crops_read_only_their_own_pixels_and_only_at_the_end(bench, function):
    assert bench.compare(function) == 32 * 32 and not bench.reads_midway


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[:, 10:43:2, 20:51:3][:, :16],
        v1.Compose([v1.RandomVerticalFlip(1), v1.RandomCrop(32), v1.ColorJitter(0.5, 0.5)]),
        v2.Compose([v2.ToImage(), v2.RandomCrop(32), v2.Resize(20), v2.RandomRotation(30), v2.ColorJitter(0.3, 0.3)]),
        lambda t: (t[:, :16, :16].sum(), t.flip(-1).float()[:, :16, :16], t[:, 100, 200]),
    ],
)
def test_reads_midway_take_only_their_own_pixels(bench, function):
    assert bench.compare(function) <= 32 * 32 and bench.reads_midway


@pytest.mark.parametrize("transforms", [v1, v2])
def test_five_crop_reads_five_windows_in_one_call(bench, transforms):
    assert bench.compare(transforms.FiveCrop(32)) == 5 * 32 * 32 and len(bench.calls) == 1


def test_windows_that_overlap_a_little_are_not_read_as_their_hull(bench):
    assert bench.compare(lambda t: (t[:, :16], t[:, :, :16])) == 16 * (HEIGHT + WIDTH) and len(bench.calls) == 1


@pytest.mark.parametrize(
    "function",
    [
        v1.Resize(100),
        v2.Compose([v2.ToImage(), FLIP, v2.Resize(120, v2.InterpolationMode.BICUBIC), v2.CenterCrop(100)]),
        v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize(STD, STD), v2.Resize((90, 130)), v2.RandomCrop(64)]),
        lambda t: v2.functional.resize(t.transpose(1, 2), [80, 140]),
        lambda t: v2.functional.resize(t.permute(1, 2, 0).contiguous().permute(2, 0, 1), [80, 140]),
        lambda t: F.interpolate(t[None].float(), scale_factor=0.13, mode="bilinear", antialias=True)[0],
        lambda t: F.interpolate(t[None].float(), (64, 64), mode="area"),
        lambda t: (t[:, :9, :9].sum(), v2.Resize(100)(t))[1],
    ],
)
def test_large_reductions_read_overviews(bench, function):
    assert bench.compare(function) < 100 and bench.reads_overviews


@pytest.mark.parametrize(
    "before", [lambda t: t > 99, lambda t: t + 200, lambda t: t.float() ** 2, lambda t: 1 / (t + 1.0), v2.Pad(9)]
)
def test_overviews_never_stand_in_after_a_change_that_does_not_commute(bench, before):
    assert bench.compare(lambda t: v2.Resize(100)(before(t).float())) == HEIGHT * WIDTH


@pytest.mark.parametrize("size", [(500, 400), (1000, 1300)])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("transforms", [v1, v2])
def test_a_crop_after_a_mild_resize_is_exact_and_reads_little(bench, transforms, mode, antialias, size):
    resize = transforms.Resize(size, v2.InterpolationMode(mode), antialias=antialias)
    assert bench.compare(transforms.Compose([resize, transforms.RandomCrop(32)]), seed=size[0]) < 80 * 80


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
    return t, flipped, cloned, t.float()[:, :20, :20]


def change_through_views(t):
    same, copied, turned = t.contiguous().byte(), t[:, :50, :50].contiguous(), t.permute(2, 1, 0)
    same.add_(1)
    turned[:5, :9, 1] = 0
    t[0] += t[1]
    return t, copied, turned[:30, :20]


def set_data(t):
    t.data = t.data[:2] + 1
    return t, t.shape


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
        change_through_views, set_data, lambda t: (t.transpose_(1, 2), t.shape, t[:, :3]), lambda t: t.unsqueeze_(0),
        lambda t: t.swapaxes_(0, 2).flip(0), lambda t: t.resize_(3, 5, 5).zero_(), lambda t: t[:, :1].squeeze() + 1,
        lambda t: (t.float().requires_grad_() * 2).requires_grad, lambda t: t.bfloat16().float(),
        lambda t: (t + 1).squeeze()[:, 5:6, :1], lambda t: t[:, :43, :47] * torch.arange(47), lambda t: t.split(99, 1),
        lambda t: t + t[:, :1], lambda t: t[:, :50, :50] + t[:, :50, :50].mT,
        lambda t: torch.cat([t, t], 1)[:, 700:800],
        lambda t: t.float().mean((1, 2), keepdim=True), lambda t: t[:, [3, 1], 5:9], lambda t: t[[0, 2], 4, 5:9],
        lambda t: t[:1].expand(3, -1, -1)[:, :9].contiguous(), lambda t: t.view(torch.int8)[:, :4],
        lambda t: (t[:, :9, :9].reshape(-1).zero_(), t.flatten(1).add_(1), t)[2],
    ],
)  # fmt: skip
@pytest.mark.parametrize("make", [lambda tensor: tensor, tv_tensors.Image])
def test_anything_else_gives_the_real_result(bench, function, make):
    assert bench.compare(lambda tensor: function(make(tensor))) <= 4 * HEIGHT * WIDTH


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[:, :, :, :], lambda t: t[5], lambda t: t[:, ::-1], lambda t: t[:, 1.5:], lambda t: t.div_(2),
        lambda t: t.permute(1, 2), lambda t: t - torch.ones(4, 1, 1), lambda t: t[:, :9].view(-1),
        lambda t: t.narrow(1, 700, 99), lambda t: t[:, :5] + t[:, :6], lambda t: F.interpolate(t[None], (0, 5)),
        lambda t: F.pad(t[:, :5].float(), (0, 0, 9, 9), "reflect"),
    ],
)  # fmt: skip
def test_errors_are_the_real_ones_and_come_at_once(bench, function):
    real, _ = error_of(function, REAL.clone())
    assert real in (IndexError, ValueError, TypeError, RuntimeError)
    assert bench.lazily(lambda t: error_of(function, t), "tensor", ["images"])[0] is real


def test_a_mask_stays_a_mask_and_lazy(bench):
    pipeline = v2.Compose([FLIP, v2.RandomCrop(32), v2.Pad(2, fill={tv_tensors.Mask: 255, "others": 0}), v2.Resize(50)])
    assert bench.compare(pipeline, fields=["images", "masks"]) == 2 * 32 * 32


def test_torchvisions_return_type_is_kept(bench):
    with tv_tensors.set_return_type("TVTensor"):
        assert bench.compare(lambda mask: (mask[:8, :8], mask[9:17, :8] + 1), fields=["masks"]) == 2 * 8 * 8


def test_a_long_chain_and_many_patches_stay_cheap(bench):
    def function(t):
        total = t.float()
        for _ in range(1200):
            total = (total + total) / 2
        return total[:, :4, :4], [t[:, y, 5].sum() for y in range(0, 600, 2)]

    bench.compare(function)
    assert len(bench.calls) < 260
