"""Crops and grids with `on=`, and `Weighted`."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import tilestream as ts
from tests.format.test_format_1 import STORE
from tests.support.pictures import noise, same, store, under

NAMES = ["ground", "road", "car", "boat"]


def scene(height, width, *points):
    mask = np.zeros((height, width), np.uint8)
    for y, x, own in points:
        mask[y, x] = own
    return mask


def of(masks, folder, **options):
    return store([{"images": np.zeros_like(mask), "masks": mask} for mask in masks], folder / "store", **options)


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    masks = [
        scene(300, 400, (150, 200, 2)),
        scene(260, 200, (0, 0, 2), (259, 199, 255)),
        scene(200, 200),
        scene(70, 90, (69, 3, 2)),
    ]
    masks[0][:40, :100] = 1
    return of(masks, tmp_path_factory.mktemp("scenes"), classes=NAMES)


def epoch(ds, crop, **options):
    batches = list(ds.pytorch(64, crop=crop, num_workers=0, **options))
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def holding(batch, own):
    return (batch["masks"] == own).flatten(1).any(dim=1)


def test_one_pixel_of_12_megapixels_is_in_every_crop_and_no_whole_mask_is_read(tmp_path):
    ds = of([scene(3000, 4000, (1234, 3210, 7))], tmp_path)
    loader = ds.pytorch(200, crop=ts.RandomCrop(64, on="masks"), crops_per_image=200, fields=["masks"], num_workers=0)
    (batch,) = loader
    _, y, x = torch.nonzero(batch["masks"], as_tuple=True)
    assert len(y) == 200 and loader.stats["requests"] < 10
    assert min(y.min(), x.min()) < 3 and min(y.max(), x.max()) > 60 and abs(y.float().mean() - 31.5) < 5


def test_p_is_the_share_that_is_aimed_and_the_rest_is_as_without(ds):
    aimed, plain = (
        epoch(ds[:1], crop, crops_per_image=600) for crop in (ts.RandomCrop(8, on="masks", classes="car", p=0.5), 8)
    )
    moved = (aimed["box"] != plain["box"]).any(dim=1)
    assert holding(aimed, 2)[moved].all() and moved.float().mean() == pytest.approx(0.5, abs=0.06)


def test_classes_come_equally_often_and_their_pixels_in_proportion(ds):
    batch = epoch(ds[:1], ts.RandomCrop(1, on="masks"), crops_per_image=1000)
    assert holding(batch, 2).float().mean() == pytest.approx(0.5, abs=0.05) and batch["masks"].all()
    assert (batch["box"][holding(batch, 1), 0] < 32).float().mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("size", [1, 20])
def test_small_crops_reach_all_of_a_class(size, tmp_path):
    mask = scene(300, 300)
    mask[100:104, 70:95] = mask[128:192, 128:160] = 1
    ds, seen = of([mask], tmp_path), np.zeros_like(mask)
    crop = ts.RandomCrop(size, on="masks")
    for view in (ds.windows([(0, 90, 60, 30, 60)]), ds.windows([(0, 128, 120, 70, 50)]))[size > 1 :]:
        for box in epoch(view, crop, crops_per_image=1500, fields=["masks"])["box"]:
            assert under(mask, box).any()
            under(seen, box)[:] = 1
    assert seen[100:104, 70:95].all() if size == 1 else seen[128:192, 128:160].all()


def test_a_class_that_just_reaches_into_a_window_gets_its_share(tmp_path):
    mask = scene(300, 300) + 1
    mask[100:122, 100:122] = 2
    window = of([mask], tmp_path).windows([(0, 120, 120, 100, 100)])
    batch = epoch(window, ts.RandomCrop(2, on="masks"), crops_per_image=400)
    assert holding(batch, 2).float().mean() == pytest.approx(0.5, abs=0.08)


def test_an_image_without_the_classes_gets_a_uniform_crop(ds):
    aimed, plain = (epoch(ds, crop, crops_per_image=20) for crop in (ts.RandomCrop(16, on="masks", classes=[2]), 16))
    lacking = aimed["index"] == 2
    assert holding(aimed, 2)[~lacking].all() and torch.equal(aimed["box"][lacking], plain["box"][lacking])
    assert same(epoch(ds, ts.RandomCrop(16, on="masks", classes=["boat"])), epoch(ds, 16))
    assert not holding(epoch(ds[1:2], ts.RandomCrop(16, on="masks"), crops_per_image=30), 255).any()
    assert holding(epoch(ds[1:2], ts.RandomCrop(16, on="masks", classes=[255])), 255).all()


@pytest.mark.parametrize("size", [(40, 56), (150, 200)])
@pytest.mark.parametrize("scale", [1, 2, 0.5])
def test_turned_masks_and_masks_of_another_size(scale, size, tmp_path):
    items, rng = [], np.random.default_rng(0)
    for turn in range(1, 9):
        mask = Image.fromarray(scene(*size, (rng.integers(size[0]), rng.integers(size[1]), 1)))
        (exif := Image.Exif())[0x0112] = turn
        mask.save(tmp_path / f"{turn}.png", exif=exif)
        shape = np.multiply(size[::-1] if turn > 4 else size, scale).astype(int)
        items.append({"images": np.zeros(shape, np.uint8), "masks": tmp_path / f"{turn}.png"})
    ds = store(items, tmp_path / "store")
    assert holding(epoch(ds, ts.RandomCrop((2, 6), on="masks"), crops_per_image=8), 1).all()
    assert [mask.sum() for mask in ds.grid(10, on="masks").masks] == [1] * len(ds.grid(10, on="masks"))
    assert set(ds.grid(10, on="masks").indices) == set(range(8))


@pytest.mark.parametrize(
    "crop",
    [
        ts.RandomResizedCrop(24, on="masks", classes=[2]),
        ts.RandomResizedCrop(24, (1, 1), (9, 10), on="masks", classes=[2]),
        ts.RandomCrop(100, pad=True, on="masks", classes=[2]),
        v2.Compose([v2.Resize(50), ts.RandomCrop(8, on="masks", classes=[2])]),
        [ts.CenterCrop(400, pad=True), ts.RandomCrop(8, on="masks", classes=[2]), v2.Identity()],
    ],
)
def test_the_box_holds_the_pixel_after_other_steps_and_through_resizing(crop, ds):
    if isinstance(crop, list):
        batch = epoch(ds[[0, 1, 3]], None, transform=v2.Compose(crop), crops_per_image=60)
    else:
        batch = epoch(ds[[0, 1, 3]], crop, crops_per_image=300)
    points = torch.tensor([[150, 200], [0, 0], [69, 3]])[batch["index"]]
    assert ((batch["box"][:, :2] <= points) & (points < batch["box"][:, :2] + batch["box"][:, 2:])).all()


@pytest.mark.parametrize("seed", range(6))
def test_windows_and_grids_are_exact_where_they_cut_through_cells(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("tilestream._format.class_index._MOST_POSITIONS", [1 << 16, 12, 2][seed % 3])
    rng = np.random.default_rng(seed)
    sizes = [(150, 333), (50, 60), (200, 140)]
    masks = [np.where(rng.random(size) < 0.003, rng.integers(1, 4, size), 0).astype(np.uint8) for size in sizes]
    ds, size = of(masks, tmp_path), int(rng.integers(10, 70))
    every, some = ds.grid(size, size - 3), ds.grid(size, size - 3, on="masks", classes=[1, 3])
    held = [np.isin(under(masks[i], box), [1, 3]).any() for i, box in zip(every.indices, every.box, strict=True)]
    assert np.array_equal(some.box, every.box[held]) and np.array_equal(some.indices, every.indices[held])
    batch = epoch(every, ts.RandomCrop(4, on="masks", classes=[1, 3]), shuffle=False)
    assert (holding(batch, 1) | holding(batch, 3)).tolist() == held


def test_a_grid_reads_no_mask_where_the_index_decides(tmp_path):
    mask = scene(1024, 1024)
    mask[256:512, 256:700] = 1
    ds = of([mask], tmp_path)
    for shard in tmp_path.glob("store/tiles-*/*/c.*"):
        shard.unlink()
    assert ds.grid(256, on="masks").box[:, :2].tolist() == [[256, 256], [256, 512]]


def test_a_store_of_the_first_release_aims_as_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tilestream._ingest.write.worker._UNLISTED_PIXELS", 0)
    old = ts.open(shutil.copytree(STORE, tmp_path / "old"))
    crop, options = ts.RandomCrop(4, on="masks", classes=[3]), {"crops_per_image": 9, "fields": ["masks"]}
    before = epoch(old[:2], crop, **options)
    assert holding(before, 3).all()
    assert same(before, epoch(old.update({"masks": old.masks}, progress=False)[:2], crop, **options))


@pytest.mark.parametrize("sampler", [None, ts.Weighted("area", samples=9), [3, 0, 0, 1, 1, 2]])
def test_aiming_depends_on_nothing_else_and_resumes(sampler, ds):
    def loader(batch_size=3, **options):
        crop = [ts.RandomCrop(16, on="masks", p=0.7), ts.RandomResizedCrop(8, on="masks")]
        return ds.pytorch(batch_size, crop=crop, crops_per_image=4, sampler=sampler, **{"num_workers": 0, **options})

    def boxes(batches):
        return torch.cat([torch.cat(batch["box"], dim=1) for batch in batches])

    whole = list(loader())
    assert same(list(pickle.loads(pickle.dumps(loader(num_workers=2, shuffle_buffer_mb=0)))), whole)
    assert torch.equal(boxes(loader(7)), boxes(whole))
    assert torch.equal(boxes(loader(rank=1, world_size=2)), boxes(whole)[1::2])
    next(iter(first := loader()))
    (resumed := loader()).load_state_dict(first.state_dict())
    assert same(list(resumed), whole[1:])


def test_with_transforms_a_stock_loader_and_several_stores(ds):
    crop, both = (
        ts.RandomCrop(16, on="masks", classes=["car"]),
        ts.concat([ds[:2], ts.open(ds._view.catalog.stores[0].url)[3:]]),
    )
    (batch,) = both.pytorch(12, crop=crop, crops_per_image=4, transform=v2.RandomHorizontalFlip(), num_workers=1)
    assert holding(batch, 2).all()
    assert holding(next(iter(torch.utils.data.DataLoader(both.torch_dataset(crop=crop), 3))), 2).all()
    images_only = epoch(both, crop, fields=["images"])
    assert torch.equal(images_only["box"], epoch(both, crop)["box"])


def test_what_cannot_be_aimed_at_is_refused_by_name(ds, tmp_path):
    binary = of([scene(9, 9, (1, 1, 255))], tmp_path)
    for dataset, options, message in [
        (ds, {"on": "masks", "classes": ["plane"]}, "no class 'plane'; its classes are 'ground'"),
        (ds, {"on": "masks", "classes": [4]}, "no class 4; its ids are 0, 1, 2, 3, 255"),
        (binary, {"on": "masks", "classes": [1]}, "no class 1; its ids are 0, 255"),
        (ds, {"on": "images"}, r"a mask field, and the dataset has \['masks'\]"),
        (ds, {"on": "masks", "classes": []}, "classes is empty"),
        (ds, {"classes": [1]}, "need on="),
    ]:
        with pytest.raises(ValueError, match=message):
            dataset.pytorch(crop=ts.RandomCrop(4, **options))
        with pytest.raises(ValueError, match=message):
            dataset.grid(4, **options)
    for options in ({"p": 0.5}, {"on": "masks", "p": 1.5}, {"on": "masks", "p": float("nan")}):
        with pytest.raises(ValueError, match="p"):
            ts.RandomResizedCrop(4, **options)
    with pytest.raises(ValueError, match=r"none of the ids in 'masks', \[0, 255\]"):
        binary.update({"masks": binary.masks}, classes=["a", "b"], progress=False).grid(4, on="masks")


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    items = [
        {"images": noise(4, 4 * n), "w": [0, 1, 0, 9][n - 1], "signed": 2 - n, "labels": "a"} for n in (1, 2, 3, 4)
    ]
    return store(items, tmp_path_factory.mktemp("sized") / "store")


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("area", [10, 20, 30, 40]),
        ("w", [0, 10, 0, 90]),
        ([1e308, 1e308, 0, 0], [50, 50, 0, 0]),
        (torch.ones(4), [25] * 4),
    ],
)
def test_weighted_draws_in_proportion(weights, expected, sized):
    loader = sized.pytorch(100, crop=4, sampler=ts.Weighted(weights, samples=100))
    (first,), (second,) = loader, loader
    assert first["index"].bincount(minlength=4).tolist() == expected and len(loader) == 1
    assert not torch.equal(first["index"], second["index"]) and len(set(first["index"][:50].tolist())) > 1


def test_small_weights_get_their_share_over_epochs_and_views_count(sized):
    loader = sized.pytorch(crop=4, sampler=ts.Weighted("area", samples=1), num_workers=0)
    drawn = [batch["index"].item() for _ in range(200) for batch in loader]
    assert np.bincount(drawn) / 200 == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.09)
    assert epoch(sized[:0:-1][:2], 4, sampler=ts.Weighted("w"))["index"].tolist() == [0, 0]


def test_bad_weights_are_refused(sized):
    for weights, message in [
        ([1, -1, 1, 1], "-1.0 for sample 1"),
        ([1, 1, np.nan, 1], "nan for sample 2"),
        ([0] * 4, "zero for all 4"),
        ([1] * 3, "3 weights, but the dataset has 4"),
        ("signed", "field 'signed' must be finite and not negative"),
        ("labels", r"numeric field \(\['w', 'signed'\]\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            sized.pytorch(sampler=ts.Weighted(weights))
    next(iter(loader := sized.pytorch(1, sampler=ts.Weighted("w"))))
    with pytest.raises(ValueError, match="saved in mid-epoch"):
        sized.pytorch(1, sampler=ts.Weighted("area")).load_state_dict(loader.state_dict())
