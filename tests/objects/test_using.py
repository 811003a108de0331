"""Aiming at objects, stitching detections, changing, showing and exporting."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO

import tilestream as ts
from tests.objects.support import NAMES, check, extent, pairs, sample, store
from tilestream._display.colours import of_class


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return store(tmp_path_factory.mktemp("painted") / "store", step=4)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Nine cars and a boat in one image, and nothing in another."""
    boxes = [[100 * n + 3, 20, 100 * n + 9, 26] for n in range(9)] + [[500, 700, 508, 706]]
    values = [ts.Objects(boxes, ["car"] * 9 + ["boat"]), ts.Objects([], [])]
    rows = [{"images": np.zeros((800, 900), np.uint8), "objects": own} for own in values]
    return ts.ingest(rows, tmp_path_factory.mktemp("sparse") / "store", progress=False)


def labels_in_crops(view, **aim):
    loader = view.pytorch(50, crop=ts.RandomCrop(32, on="objects", **aim), crops_per_image=300)
    return [own["labels"].tolist() for batch in loader for own in batch["objects"]]


def test_crops_aim_at_each_class_equally(sparse):
    found = labels_in_crops(sparse[:1])
    assert all(found) and 120 < found.count([0]) < 180
    assert labels_in_crops(sparse[:1], classes=["boat"]) == [[0]] * 300
    assert labels_in_crops(sparse[:1].downsample(4), classes=[0]) == [[0]] * 300
    assert labels_in_crops(sparse.windows([(0, 600, 400, 104, 103)])) == [[0]] * 300
    assert 60 < labels_in_crops(sparse[:1], classes=["boat"], p=0.3).count([0]) < 120
    assert labels_in_crops(sparse[1:]) == [[]] * 300
    with pytest.raises(ValueError, match="plane"):
        labels_in_crops(sparse, classes=["plane"])


@pytest.mark.parametrize("factor", [1, 2])
def test_grids_keep_the_windows_that_hold_objects(sparse, factor):
    view = sparse.downsample(factor)
    every = view.grid(50, 35)
    for classes, held in [(None, every.objects.counts().any(axis=1)), (["boat"], every.objects.counts()[:, 0] > 0)]:
        assert held.any() and view.grid(50, 35, on="objects", classes=classes).box.tolist() == every.box[held].tolist()


def detect(images):
    """A perfect detector of painted boxes."""
    for image in images:
        found = {label: box for label, channel in enumerate(image.numpy()) if (box := extent(channel))}
        boxes = torch.tensor(list(found.values()), dtype=torch.float32).reshape(-1, 4)
        yield {"boxes": boxes, "labels": torch.tensor(list(found)).long(), "scores": torch.full([len(found)], 0.9)}


def by_class(objects):
    return objects["boxes"][objects["labels"].argsort()]


@pytest.mark.parametrize(
    ("size", "stride", "crop", "tolerance"),
    [
        (128, 20, None, 0),
        (64, 48, None, 0),
        (40, 40, None, 0),
        ((50, 90), (31, 77), None, 0),
        (200, 150, ts.CenterCrop(200, pad=True), 0),
        (100, 70, ts.Resize(50), 2),
    ],
)
def test_stitching_gives_each_object_once_and_whole(ds, size, stride, crop, tolerance):
    grid = ds.grid(size, stride)
    merged = grid.stitch(list(detect(batch["images"])) for batch in grid.pytorch(7, crop=crop, shuffle=False))
    for found, truth in zip(merged, ds.objects, strict=True):
        assert sorted(found["labels"]) == [0, 1, 2] and found["scores"].tolist() == pytest.approx([0.9] * 3)
        np.testing.assert_allclose(by_class(found), by_class(truth), atol=tolerance)


def test_stitching_keeps_neighbours_and_other_classes_and_the_best_score(sparse):
    grid = sparse[:1].windows([(0, 0, 0, 100, 100), (0, 0, 50, 100, 100)])
    left = {"boxes": [[60, 10, 80, 30], [62, 10, 82, 30], [60, 50, 80, 70]], "labels": [0, 0, 0], "scores": [1, 2, 3]}
    right = {"boxes": [[10, 10, 30, 30], [11, 50, 31, 70], [10, 50, 30, 70]], "labels": [0, 0, 1], "scores": [0, 5, 4]}
    (found,) = grid.stitch([[left, right]])
    assert found["scores"].tolist() == [5, 4, 2, 1] and found["labels"].tolist() == [0, 1, 0, 0]
    assert found["boxes"].tolist() == [[61, 50, 81, 70], [60, 50, 80, 70], [62, 10, 82, 30], [60, 10, 80, 30]]
    with pytest.raises(ValueError, match="1 output for 2 windows"):
        list(grid.stitch([[left]]))


def test_storing_detections_of_a_downsampled_grid(tmp_path):
    ds = store(tmp_path / "store", 3, step=4)
    grid = (half := ds.downsample(2)).grid(48, 32, on="objects")
    found = grid.stitch(list(detect(batch["images"])) for batch in grid.pytorch(8, shuffle=False))
    half.update({"found": found}, classes=NAMES, progress=False)
    ds = ts.open(tmp_path / "store")
    for found, truth in zip(ds.found, ds.objects, strict=True):
        np.testing.assert_allclose(by_class(found), by_class(truth))
    assert ds.found.classes == NAMES


def test_changing_appending_and_copying(tmp_path):
    ds = store(tmp_path / "store", 3)
    ds[[1]].update({"objects": [ts.Objects([[1, 2, 3, 4]], ["grey"], scores=[0.5])]}, progress=False)
    ds = ts.ingest([sample(9)], tmp_path / "store", mode="append", progress=False)
    ds.verify(progress=False)
    assert ds.objects.classes == [*NAMES, "grey"]
    assert {key: own.tolist() for key, own in ds.objects[1].items()} == {
        "boxes": [[1, 2, 3, 4]],
        "labels": [3],
        "channel": [0],
        "whole_area": [0],
        "scores": [0.5],
    }
    for number, view in enumerate([ds[[3, 0, 2]], ds[[0, 3]].grid(100, 80), ds[[0, 3]].downsample(2)]):
        copy = ts.ingest(view, tmp_path / f"copy{number}", progress=False)
        assert copy.objects.classes == ds.objects.classes
        for found in pairs(copy.pytorch(4, crop=60)):
            check(*found, tolerance=number == 2, scale=0.25 if number == 2 else 1)


@pytest.mark.parametrize("view", [lambda ds: ds[[4, 2]], lambda ds: ds[:2].grid(96), lambda ds: ds[:2].downsample(2)])
def test_pycocotools_and_ingest_read_an_export(ds, tmp_path, view):
    view = view(ds)
    view.export(tmp_path / "out", progress=False)
    coco = COCO(tmp_path / "out/annotations.json")
    assert [own["name"] for own in coco.cats.values()] == NAMES
    for image, objects, shape in zip(coco.imgs.values(), view.objects, view.images.shapes, strict=True):
        assert (tmp_path / "out" / image["file_name"]).exists() and [image["height"], image["width"], 3] == list(shape)
        found = coco.loadAnns(coco.getAnnIds(image["id"]))
        corners = [[x, y, x + w, y + h] for x, y, w, h in (own["bbox"] for own in found)]
        assert corners == objects["boxes"].tolist()
        assert [own["category_id"] - 1 for own in found] == objects["labels"].tolist()
    for number, source in enumerate(["annotations.json", "manifest.csv"]):
        back = ts.ingest(tmp_path / "out" / source, tmp_path / f"back{number}", progress=False)
        assert back.objects.classes == NAMES
        for pixels, ours, theirs in zip(back.images, view.objects, back.objects, strict=True):
            assert all(theirs[key].tolist() == ours[key].tolist() for key in ours)
            check(pixels, theirs, 1)


def test_boxes_are_drawn_where_they_are(sparse):
    view = sparse.windows([(0, 690, 480, 40, 40)])
    batch = next(iter(view.pytorch(1)))
    for picture in (
        view.show(0),
        ts.show(batch, classes=sparse.objects.classes),
        ts.show((batch["images"], batch["objects"])),
    ):
        pixels = np.asarray(picture.to_pil().convert("RGB"))
        assert (pixels == of_class(0)).all(axis=2).sum() > 20 and not (pixels == of_class(1)).all(axis=2).any()
    named, numbered = (ts.show(batch, classes=names).to_pil().tobytes() for names in (["boat", "car"], None))
    assert named != numbered
