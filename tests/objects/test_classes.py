"""Objects' classes: matched by name, never confused with ids, and exported with the COCO ids that they came with."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO

import tilestream as ts
from tests.objects.support import picture, write
from tilestream.errors import SourceError

DIGITS = [str(number) for number in range(1, 13)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "a.png")


def ingest(source, store="store", **options):
    return ts.ingest(source, store, progress=False, **options)


def coco(folder, categories, annotations=None, **options):
    """By default with a box for each (id, name)."""
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [dict(zip(["id", "name", "supercategory"], own, strict=False)) for own in categories],
        "annotations": [
            {"image_id": 1, "bbox": [1, 1, 9, 9], **own}
            for own in annotations or [{"category_id": own[0]} for own in categories]
        ],
    }
    return ts.Coco(write(folder / f"{len(list(folder.iterdir()))}.json", json.dumps(content)), **options)


def table(folder, labels):
    text = "file,xmin,ymin,xmax,ymax,label\n" + "".join(f"a.png,1,1,9,9,{label}\n" for label in labels)
    return ts.Manifest(write(folder / "boxes.csv", text), boxes=["xmin", "ymin", "xmax", "ymax"])


def sample(labels):
    return {"images": "a.png", "objects": ts.Objects([[1, 1, 9, 9]] * len(labels), labels), "paths": "a.png"}


def names(ds, index=-1):
    return [ds.objects.classes[label] for label in ds.objects[index]["labels"]]


def exported(ds, folder):
    ds.export(folder, progress=False)
    found = COCO(f"{folder}/annotations.json")
    assert [own["name"] for own in found.cats.values()] == ds.objects.classes
    return [own["category_id"] for own in found.anns.values()]


def test_category_ids_survive_every_change(tmp_path):
    ds = ingest(coco(tmp_path, [(3, "car"), (9, "boat")]), classes=["background", "boat", "car"])
    assert exported(ds, "ingested") == [3, 9]
    for number, file in enumerate(["manifest.csv", "annotations.json"]):
        back = ingest(f"ingested/{file}", f"back{number}")
        assert back.objects.classes == ds.objects.classes and exported(back, f"again{number}") == [3, 9]
    ds = ingest(coco(tmp_path, [(1, "boat"), (3, "bus"), (20, "van")]), mode="append")
    assert names(ds) == ["boat", "bus", "van"] and exported(ds, "appended") == [3, 9, 9, 21, 20]
    ds = ds[[1]].update({"objects": coco(tmp_path, [(40, "ship"), (3, "car")])}, progress=False)
    assert exported(ds, "updated") == [3, 9, 40, 3]
    assert exported(ingest(ds[[1]].downsample(2), "copy"), "copied") == [40, 3]
    other = ingest(coco(tmp_path, [("x", "tram"), (9, "boat")]), "other")
    assert exported(ts.concat([other, ds[[0]]]), "joined") == ["x", 9, 3, 9]


def test_categories_of_one_name_are_two_classes(tmp_path):
    ds = ingest(coco(tmp_path, [(1, "crane", "bird"), (2, "crane", "machine")]))
    assert names(ds) == ["crane", "crane (2)"] and exported(ds, "out") == [1, 2]
    roboflow = coco(tmp_path, [(0, "boat", "none"), (1, "boat", "boat")], [{"category_id": 1}])
    assert names(ingest(roboflow, "other", classes=["background", "boat"])) == ["boat"]


def test_a_table_names_classes_that_are_digits(tmp_path):
    ingest([sample(DIGITS)])
    ds = ingest(table(tmp_path, [2, 3, 13]), mode="append")
    assert names(ds) == ["2", "3", "13"]
    assert names(ds[[0]].update({"objects": table(tmp_path, [11])}, progress=False), 0) == ["11"]
    assert names(ingest(table(tmp_path, [2, 12]), "fixed", classes=DIGITS)) == ["2", "12"]
    assert names(ingest(table(tmp_path, [1, 0]), "ids", classes=["car", "bus"])) == ["bus", "car"]
    with pytest.raises(SourceError, match=r"could be that id or the class named '1'.*classes="):
        ingest(table(tmp_path, [0, 1]), "mixed", classes=["car", "bus", "1"])


def test_an_id_that_is_also_a_name_needs_classes():
    ds = ingest([sample(DIGITS)], classes=DIGITS)
    with pytest.raises(SourceError, match="classes="):
        ingest([sample([2])], mode="append", on_error="skip")
    assert names(ds.update({"objects": [ds.objects[0]]}, progress=False)) == DIGITS
    assert names(ingest([sample([2])], mode="append", classes=DIGITS)) == ["3"]
    with pytest.raises(SourceError, match=r"others have names such as 'car'; pass classes="):
        ingest([sample(["car"]), sample([0])], "other")


def test_update_takes_the_id_of_the_background():
    ds = ingest([sample(["background", "a"])], classes=["background", "a"])
    assert names(ds.update({"objects": [ds.objects[0]]}, progress=False)) == ["background", "a"]


def test_predictions_by_name_export_the_ids_of_the_first_objects(tmp_path):
    for name, source, ids in [
        ("a", coco(tmp_path, [(7, "car"), (3, "van")]), [3, 8]),
        ("b", [sample(["car", "van"])], [2, 3]),
    ]:
        ds = ingest(source, name).update({"found": [sample(["van", "bus"])["objects"]]}, progress=False)
        ds.export(f"{name}-out", progress=False)
        assert [own["category_id"] for own in COCO(f"{name}-out/annotations-found.json").anns.values()] == ids


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_a_later_category_named_background(tmp_path):
    ds = ingest(coco(tmp_path, [(1, "a"), (2, "background")], [{"category_id": 2}], masks=True))
    assert ds.masks.classes == ["__background__", "a", "background"] and np.unique(ds.masks[0]).tolist() == [0, 2]


def test_labels_that_differ_only_in_case(tmp_path):
    with pytest.raises(SourceError, match="'Cat' and 'cat'"):
        ingest(table(tmp_path, ["cat", "Cat"]), on_error="skip")
    assert names(ingest(table(tmp_path, ["cat", "Cat"]), classes=["cat", "Cat"])) == ["cat", "Cat"]
    assert names(ingest(table(tmp_path, ["Cat", "cat", "dog"]), mode="append")) == ["Cat", "cat", "dog"]
    with pytest.raises(SourceError, match="'dog' and 'DOG'"):
        ingest(table(tmp_path, ["DOG"]), mode="append")


def test_nc_without_names(tmp_path):
    write(tmp_path / "a.txt", "1 0.5 0.5 0.2 0.2")
    data = write(tmp_path / "data.yaml", "train: .\nnc: 3")
    assert ingest(data).objects.classes == ["0", "1", "2"]
    assert names(ingest(data, "named", classes=["a", "b", "c"])) == ["b"]
    with pytest.raises(SourceError, match="2 names, but nc: 3"):
        ingest(write(data, "train: .\nnc: 3\nnames: [a, b c]"), "wrong")


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_smaller_objects_lie_on_top_and_rotated_ones_are_drawn_rotated(tmp_path):
    shapes = [(1, 10, 10, 6), (2, 8, 8, 12), (1, 4, 4, 30), (2, 36, 0, 40)]
    annotations = [
        {"id": n, "category_id": kind, "segmentation": [[x, y, x + side, y, x + side, y + side, x, y + side]]}
        for n, (kind, x, y, side) in enumerate(shapes)
    ]
    turned = {"id": 9, "category_id": 1, "bbox": [40, 48, 20, 4], "attributes": {"rotation": 30}}
    source = coco(tmp_path, [(1, "garden"), (2, "house")], [*annotations, turned], masks=True)
    mask, expected = ingest(source).masks[0], np.zeros((41, 80), np.uint8)
    for kind, x, y, side in shapes[::-1]:
        expected[y : y + side, x : x + side] = kind
    assert np.array_equal(mask[:41], expected)
    assert (mask[53, 56], mask[46, 56], mask[46, 43]) == (1, 0, 1)  # clockwise


def test_an_export_is_not_rotated_again():
    objects = ts.Objects([[1, 1, 9, 5]], ["a"], rotation=[90])
    ingest([{"images": "a.png", "objects": objects}]).export("out", progress=False)
    found = ingest("out/manifest.csv", "back").objects[0]
    assert found["boxes"].tolist() == [[1, 1, 9, 5]] and found["rotation"].tolist() == [90]


def test_category_ids_in_an_update_of_all_samples(tmp_path):
    ingest(coco(tmp_path, [(3, "car"), (9, "boat")]))
    ds = ts.open("store").update({"objects": coco(tmp_path, [(9, "car"), (4, "boat")])}, progress=False)
    assert exported(ds, "replaced") == [9, 4]
    ds = ds.update({"found": [sample([1, 0])["objects"]]}, classes=ds.objects.classes, progress=False)
    ds.export("found", progress=False)
    assert [own["category_id"] for own in COCO("found/annotations-found.json").anns.values()] == [4, 9]


def test_a_manifest_takes_no_image_of_another_split(tmp_path):
    picture(tmp_path / "train/b.png")
    with pytest.raises(SourceError, match=r"b\.png does not exist"):
        ingest(write(tmp_path / "val.csv", "image,label\nb.png,x"))


def test_update_takes_images_of_another_size_with_their_boxes():
    ds = ingest([sample(["a"]), sample(["b"])])
    images = [np.zeros((side, 2 * side, 3), np.uint8) for side in (100, 200)]
    boxes = [ts.Objects([[150, 90, 200, 100]], ["a"]), ts.Objects([[350, 190, 400, 200]], ["b"])]
    with pytest.raises(SourceError, match="lies outside sample 0, which is 200 wide"):
        ds.update({"images": images, "objects": boxes[::-1]}, progress=False)
    with pytest.raises(SourceError, match=r"80\b.*\b60|60\b.*\b80"):
        ds.update({"images": images, "found": boxes}, progress=False)
    ds = ds[::-1].update({"images": images, "objects": boxes}, progress=False)
    assert [own["boxes"][0, 2] for own in ds.objects] == [shape[1] for shape in ds.images.shapes] == [400, 200]
