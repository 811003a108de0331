"""Later tables and COCO files are read as the store's fields have it."""

import json

import pytest

import tilestream as ts
from tests.objects.support import picture, write
from tilestream.errors import SourceError


@pytest.fixture
def add(tmp_path):
    picture(tmp_path / "a.png")
    return lambda source: ts.ingest(source, tmp_path / "store", mode="append", progress=False)


@pytest.fixture
def boxes(tmp_path):
    def table(*rows):
        text = "file,x1,y1,x2,y2,site,depth,note\n" + "".join(f"a.png,1,1,9,9,{row}\n" for row in rows)
        return ts.Manifest(write(tmp_path / "boxes.csv", text), boxes=["x1", "y1", "x2", "y2"])

    return table


def test_columns_keep_their_type_and_what_they_belong_to(add, boxes):
    add(boxes("A1,3,x", "A1,7,y"))
    ds = add(boxes("12,4,5"))
    assert list(ds.site) == ["A1", "12"] and list(ds.note) == [["x", "y"], ["5"]]
    assert ds.objects[1]["depth"].tolist() == [4]
    assert ds[[1]].update({"objects": boxes("12,6,5")}, progress=False).objects[1]["depth"].tolist() == [6]
    with pytest.raises(SourceError, match=r"'site' .* differs within an image"):
        add(boxes("B,1,x", "C,1,x"))


def test_image_ids_stay_text(add, tmp_path):
    for own in ("x1", 5):
        content = {"images": [{"id": own, "file_name": "a.png"}], "annotations": [], "categories": []}
        ds = add(ts.Coco(write(tmp_path / f"{own}.json", json.dumps(content))))
    assert list(ds.image_id) == ["x1", "5"]


def test_vectors_of_zeros_and_ones_stay_vectors(add, tmp_path):
    for row in ("0.5,2", "1,0"):
        ds = add(ts.Manifest(write(tmp_path / "a.csv", f"file,x,y\na.png,{row}"), labels=["x", "y"]))
    assert ds.labels[:].tolist() == [[0.5, 2], [1, 0]]
