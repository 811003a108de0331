"""Which images and labels a source has: the layouts that tools export, and what a missing path may never become."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import tilestream as ts
from tests.objects.support import write
from tests.sources.support import png
from tilestream._ingest.sources import open_source
from tilestream.errors import SourceError

BOX = "0 0.5 0.5 0.2 0.2"
image = cache(png)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def lay(names="", **texts):
    """Each label file's or XML's box starts at its place in `names`, which tells whose objects a sample got."""
    for number, name in enumerate(names.split()):
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".txt":
            write(path, f"0 {number + 0.5} 0.5 1 1")
        elif path.suffix == ".xml":
            write(path, xml(number))
        else:
            path.write_bytes(image(0))
    for name, text in texts.items():
        write(Path(name), text)


def xml(left, more="", filename=""):
    box = f"<bndbox><xmin>{left}</xmin><ymin>90</ymin><xmax>200</xmax><ymax>110</ymax></bndbox>"
    return f"<annotation><filename>{filename}</filename><object><name>a</name>{box}{more}</object></annotation>"


def coco(*names, key="file_name", **more):
    annotations = [{"image_id": n, "category_id": 1, "bbox": [n, 0, 1, 1], **more} for n in range(len(names))]
    images = [{"id": n, key: name} for n, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]})


def read(source):
    """For each path: where its first box starts, None without boxes, or "problem"."""
    return {
        record.values["paths"]: "problem" if record.problem else next(iter(record.values["objects"].boxes[:, 0]), None)
        for record in open_source(source, None).records
    }


def objects(source):
    return [record.problem or record.values["objects"] for record in open_source(source, None).records]


YOLO_EXPORTS = {
    "roboflow": (
        "d/train/labels/1.txt d/valid/labels/1.txt d/train/images/1.jpg d/valid/images/1.jpg",
        {"d/data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: [a]"},
    ),
    "roboflow, renamed": (
        "d/train/labels/1.txt d/valid/labels/1.txt d/train/images/1.jpg d/valid/images/1.jpg",
        {"d/data.yaml": "train: B-1/train/images\nval: B-1/valid/images\ntest: ../test/images\nnames: [a]"},
    ),
    "ultralytics, renamed": (
        "d/labels/train/1.txt d/labels/val/1.txt d/images/train/1.jpg d/images/val/1.jpg",
        {"d/data.yaml": "path: ../datasets/old\ntrain: images/train\nval: images/val\nnames: [a]"},
    ),
    "cvat": (
        "d/labels/Train/1.txt d/labels/Validation/1.txt d/images/Train/1.jpg d/images/Validation/1.jpg",
        {
            "d/data.yaml": "path: .\nTrain: Train.txt\nValidation: Validation.txt\nnames:\n  0: a",
            "d/Train.txt": "data/images/Train/1.jpg",
            "d/Validation.txt": "data/images/Validation/1.jpg",
        },
    ),
    "cvat for darknet": (
        "d/obj_train_data/1.txt d/obj_valid_data/1.txt d/obj_train_data/1.jpg d/obj_valid_data/1.jpg",
        {"d/obj.names": "a", "d/train.txt": "data/obj_train_data/1.jpg", "d/valid.txt": "data/obj_valid_data/1.jpg"},
    ),
    "fiftyone, moved": (
        "d/labels/train/1.txt d/labels/val/1.txt d/images/train/1.jpg d/images/val/1.jpg",
        {"d/data.yaml": "path: /gone/export\ntrain: ./images/train/\nval: ./images/val/\nnames:\n  0: a"},
    ),
    "lists that divide one folder": (
        "d/labels/train/1.txt d/labels/train/2.txt d/images/train/1.jpg d/images/train/2.jpg",
        {
            "d/data.yaml": "train: lists/a.list\nvalidation: lists/b.txt\nnames: [a]",
            "d/lists/a.list": "./../images/train/1.jpg",
            "d/lists/b.txt": "C:\\sets\\images\\train\\2.jpg\r\n",
        },
    ),
}


@pytest.mark.parametrize("tool", YOLO_EXPORTS)
def test_yolo_exports_as_yaml_folder_and_zip(tool):
    names, texts = YOLO_EXPORTS[tool]
    lay(names, **texts)
    shutil.make_archive("d", "zip", "d")
    train, val = (name.removeprefix("d/") for name in names.split()[2:])
    yamls = ["d/data.yaml", "d.zip/data.yaml", Path("d/data.yaml").absolute().as_uri()]
    for data in ["d", "d.zip", *yamls * ("d/data.yaml" in texts)]:
        assert read(ts.Yolo(data, "train")) == {train: 0} and read(ts.Yolo(data, "val")) == {val: 1}
        assert read(ts.Yolo(data)) == {train: 0, val: 1}


@pytest.mark.parametrize("val", ["valid/images", "other/images", "/gone/other/images", "../images", "IMAGES", "val"])
def test_a_missing_yolo_split_is_not_another(val):
    lay("d/labels/1.txt d/images/1.jpg", **{"d/data.yaml": f"train: images\nval: {val}\nnames: [a]"})
    for source in (ts.Yolo("d/data.yaml", "val"), ts.Yolo("d", "val"), ts.Yolo("d/data.yaml")):
        with pytest.raises(SourceError, match=r"the 'val' of .*data.yaml, is not there"):
            read(source)


@pytest.mark.parametrize("line", ["valid/images/1.jpg", "./other/images/1.jpg", "/gone/valid/images/1.jpg", "1.jpg"])
def test_a_missing_line_of_a_list_is_not_another_image(line):
    lay("d/labels/1.txt d/images/1.jpg", **{"d/data.yaml": "val: val.txt\nnames: [a]", "d/val.txt": line})
    assert read(ts.Yolo("d/data.yaml")) == {line: "problem"}


def test_the_path_of_a_yaml():
    lay("p/v2/labels/new.txt p/labels/old.txt p/v2/images/new.jpg p/images/old.jpg")
    for path, expected in [("p/v2", "new"), ("v2", "new"), ("../datasets/p", "old"), ("D:\\sets\\q", "old")]:
        lay(**{"p/a.yaml": f"path: {path}\ntrain: images\nnames: [a]"})
        assert list(read("p/a.yaml")) == [f"images/{expected}.jpg"]
    lay(**{"p/a.yaml": "path: p/v3\ntrain: images\nnames: [a]"})
    with pytest.raises(SourceError, match="not there under path: p/v3"):
        read("p/a.yaml")
    lay(**{"p/a.yaml": "path: v3\ntrain: images\nnames: [a]"})
    with pytest.raises(SourceError, match="not there under path: v3"):
        read("p/a.yaml")
    lay("images/other.jpg", **{"p/a.yaml": "path: .\ntrain: images\nnames: [a]"})
    with pytest.raises(SourceError, match="could be"):
        read("p/a.yaml")
    assert read(ts.Yolo("p", "train")) == {"images/old.jpg": 1}


def test_a_list_may_lead_out_of_the_dataset(tmp_path):
    lay("far/labels/1.txt d/labels/1.txt far/images/1.jpg d/images/1.jpg")
    for line in ("far/images/1.jpg", "./../far/images/1.jpg", f"{tmp_path}/work/far/images/1.jpg"):
        lay(**{"d/data.yaml": "train: train.txt\nnames: [a]", "d/train.txt": line})
        assert read("d/data.yaml") == {f"{tmp_path}/work/far/images/1.jpg": 0}


def test_a_line_that_the_working_folder_has_too():
    lay("d/labels/1.txt labels/1.txt d/images/1.jpg images/1.jpg")
    lay(**{"d/data.yaml": "val: val.txt\nnames: [a]", "d/val.txt": "images/1.jpg"})
    with pytest.raises(SourceError, match="could count from the working folder"):
        read("d/data.yaml")
    shutil.rmtree("images")
    Path("images").symlink_to("d/images")
    assert len(read("d/data.yaml")) == 1


@pytest.mark.parametrize("neighbour", ["valid", "test"])
def test_roboflow_takes_no_neighbour(neighbour):
    lay(f"d/valid/labels/1.txt d/valid/images/1.jpg {neighbour}/labels/2.txt {neighbour}/images/2.jpg")
    lay(**{"d/data.yaml": "val: ../valid/images\ntest: ../test/images\nnames: [a]"})
    shutil.make_archive("d", "zip", "d")
    assert read("d.zip/data.yaml") == read(ts.Yolo("d")) == {"valid/images/1.jpg": 0}
    with pytest.raises(SourceError, match="could lead to"):
        read("d/data.yaml")


def test_splits_of_any_name_and_the_exact_one_first():
    config = "val: images/a\nvalid: images/b\nnight: ./images/night/\ntrain_notes: none\nmini: images/b\nnames: [a]"
    lay("labels/a/1.txt labels/b/1.txt labels/night/1.txt images/a/1.jpg images/b/1.jpg images/night/1.jpg")
    lay(**{"data.yaml": config})
    assert [[*read(ts.Yolo("data.yaml", split)).values()] for split in ("val", "valid", "night", None)] == [
        [0], [1], [2], [0, 1, 2],
    ]  # fmt: skip
    assert read(ts.Yolo("data.yaml", "mini")) == read(ts.Yolo(".", "mini")) == {"images/b/1.jpg": 1}
    with pytest.raises(SourceError, match="could be 'val' or 'valid'"):
        read(ts.Yolo("data.yaml", "validation"))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("labels/a.txt labels/A.txt images/a.jpg images/A.jpg", {"images/a.jpg": 0, "images/A.jpg": 1}),
        ("labels/a.txt images/a.jpg images/A.jpg", {"images/a.jpg": 0, "images/A.jpg": None}),
        ("Labels/a.TXT Images/A.JPG", {"Images/A.JPG": 0}),
        ("labels/a.txt images/b.txt images/a.jpg images/b.jpg", {"images/a.jpg": 0, "images/b.jpg": 1}),
        ("labels/a.txt images/a.txt images/a.jpg images/b.jpg", {"images/a.jpg": 0, "images/b.jpg": None}),
        (
            "labels/a.txt labels/valid/b.txt images/a.jpg images/val/b.jpg",
            {"images/a.jpg": 0, "images/val/b.jpg": "problem"},
        ),
        ("labels/a.txt runs/labels/b.txt images/a.jpg images/b.jpg", {"images/a.jpg": 0, "images/b.jpg": None}),
        ("labels/a.txt images/a.jpg images/val/a.jpg", {"images/a.jpg": 0, "images/val/a.jpg": None}),
        ("labels/a.txt images/a.jpg val/a.jpg", {"images/a.jpg": 0, "val/a.jpg": "problem"}),
        ("labels/a.txt photos/a.jpg", {"photos/a.jpg": 0}),
        ("labels/a.txt a.jpg", {"a.jpg": 0}),
    ],
)
def test_whose_label_file_it_is(names, expected):
    lay(names)
    assert read(ts.Yolo(".")) == expected


def test_a_folder_of_images_finds_its_labels_and_names_and_two_lists_of_names_must_agree():
    lay("d/labels/train/1.txt d/images/train/1.jpg", **{"d/classes.txt": "a\nb"})
    assert read(ts.Yolo("d/images/train")) == {"1.jpg": 0} and objects(ts.Yolo("d/images/train"))[0].names == ["a", "b"]
    lay(**{"d/more/classes.txt": "b\na"})
    with pytest.raises(SourceError, match="disagree"):
        read(ts.Yolo("d"))


@pytest.mark.parametrize(
    ("lines", "config", "expected"),
    [
        (f"{BOX} 0.25\n{BOX} 1", "", {"scores": [0.25, 1]}),
        (f"{BOX} 1\n{BOX} 17", "", {"track_id": [1, 17]}),
        (f"{BOX} 0\n{BOX}", "", {"track_id": [0, -1]}),
        (f"{BOX} 0.25 1\n{BOX} 0.5 2", "", {"scores": [0.25, 0.5], "track_id": [1, 2]}),
        ("0 0.4 0.5 0.5 0.4 0.6 0.5 0.5 0.6 3", "", {"track_id": [3]}),
        (f"{BOX} 0.9 0.9 2 0.1 0.1 1", "kpt_shape: [2, 3]", {}),
        (f"{BOX} 0.9 0.9 0.25 7", "kpt_shape: [1, 2]", {"scores": [0.25], "track_id": [7]}),
        (f"{BOX}\n{BOX}", "", {}),
        (f"{BOX} 0.9 0.9 2", "", "kpt_shape"),
        (f"{BOX} 0.9 0.9 2 0.1 0.1 1 0.2 0.2 1", "kpt_shape: [1, 3]", "kpt_shape"),
        (f"{BOX} -0.7", "", "rotated box"),
        ("3 0.5 0.5 0.2 0.2", "nc: 3", "class id 3"),
    ],
)
def test_what_follows_a_yolo_box(lines, config, expected):
    lay("images/a.jpg", **{"labels/a.txt": lines, "data.yaml": f"train: images\n{config}"})
    (found,) = objects("data.yaml")
    if isinstance(expected, str):
        assert expected in found
    else:
        assert {key: own.tolist() for key, own in found.attributes.items()} == expected
        np.testing.assert_allclose(found.boxes, [[0.4, 0.4, 0.6, 0.6]] * len(set(lines.splitlines())))


TWO = "Annotations/day/1.xml Annotations/night/1.xml JPEGImages/day/1.jpg JPEGImages/night/1.jpg"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (TWO + " SegmentationClass/day/1.png", {"JPEGImages/day/1.jpg": 0, "JPEGImages/night/1.jpg": 1}),
        ("labels/a.xml data/a.jpg data/b.jpg", {"data/a.jpg": 0, "data/b.jpg": "problem"}),
        ("train/a.xml valid/a.xml train/a.jpg valid/a.jpg", {"train/a.jpg": 0, "valid/a.jpg": 1}),
        ("val_ann/a.xml train_ann/a.xml val_img/a.jpg train_img/a.jpg", {"val_img/a.jpg": 0, "train_img/a.jpg": 1}),
        ("Annotations/a.xml Annotations/b.xml one/a.jpg two/b.jpg", {"one/a.jpg": 0, "two/b.jpg": 1}),
        ("a.xml A.xml b.xml a.jpg A.jpg B.JPG", {"a.jpg": 0, "A.jpg": 1, "B.JPG": 2}),
        ("night/a.xml day/a.jpg", {"night/a.xml": "problem", "day/a.jpg": "problem"}),
        ("boxes/val/a.xml scans/valid/a.jpg", {"scans/valid/a.jpg": 0}),
        ("val/a.xml train/a.jpg", {"val/a.xml": "problem", "train/a.jpg": "problem"}),
        ("x/a.xml x/b.xml x/a.jpg y/b.jpg", {"x/a.jpg": 0, "x/b.xml": "problem", "y/b.jpg": "problem"}),
        ("a.xml a.jpg a.png", dict.fromkeys(["a.xml", "a.jpg", "a.png"], "problem")),
    ],
)
def test_whose_xml_file_it_is(names, expected):
    lay(names)
    assert read(ts.Voc(".")) == expected


def test_an_image_that_cannot_be_read_is_listed():
    lay("train/a.txt train/a.xml train/a.jpg train/b.cr2 val/c.cr2")
    for source in (ts.Yolo(".", "train"), ts.Voc(".", "train")):
        assert [name for name, _ in open_source(source, None).skipped] == ["train/b.cr2"]


def test_a_filename_counts_only_where_no_name_fits():
    lay("a.jpg b.jpg", **{"1.xml": xml(1, filename="b.jpg"), "2.xml": xml(2, filename="a.jpg")})
    assert read(ts.Voc(".")) == {"a.jpg": 2, "b.jpg": 1}
    lay("a.xml")
    assert read(ts.Voc(".")) == {"a.jpg": 0} | dict.fromkeys(["b.jpg", "1.xml", "2.xml"], "problem")


def test_exact_voc_folders_win():
    lay("Annotations/c_1/a.xml Annotations/c-1/a.xml JPEGImages/c_1/a.jpg JPEGImages/c-1/a.jpg")
    lay(**{"ImageSets/Main/val.txt": "c-1/a"})
    assert read(ts.Voc(".")) == {"JPEGImages/c_1/a.jpg": 0, "JPEGImages/c-1/a.jpg": 1}
    assert read(ts.Voc(".", "val")) == {"JPEGImages/c-1/a.jpg": 1}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("night/1", {"JPEGImages/night/1.jpg": 1}),
        ("JPEGImages\\night\\1.jpg", {"JPEGImages/night/1.jpg": 1}),
        ("night/1 -1", {"JPEGImages/night/1.jpg": 1}),
        ("night/1\nday/1 2\ndusk/1", {"JPEGImages/night/1.jpg": 1, "day/1 2": "problem", "dusk/1": "problem"}),
        ("1", {"1": "problem"}),
    ],
)
def test_the_lines_of_a_voc_list(lines, expected):
    lay(TWO, **{"ImageSets/Main/val.txt": lines, "ImageSets/Main/valid.txt": "day/1", "ImageSets/Layout/val.txt": ""})
    assert read(ts.Voc(".", "val")) == expected


@pytest.mark.parametrize(
    ("file", "name", "root", "names", "expected"),
    [
        ("valid/_annotations.coco.json", "a.jpg", None, "train/a.jpg valid/a.jpg", "a.jpg"),
        ("labels.json", "a.jpg", None, "data/a.jpg", "data/a.jpg"),
        ("annotations/instances_Day.json", "a.jpg", None, "images/Day/a.jpg images/Night/a.jpg", "images/Day/a.jpg"),
        ("annotations/val_boxes.json", "a.jpg", None, "val/images/a.jpg train/images/a.jpg", "val/images/a.jpg"),
        ("annotations/a.json", "img/a.jpg", None, "img/a.jpg annotations/drawn/img/a.jpg", "img/a.jpg"),
        ("a.json", "sets/img/a.jpg", "img", "img/a.jpg", "a.jpg"),
        ("a.json", "/gone/val/a.jpg", "img", "img/a.jpg", "a.jpg"),
        ("annotations/instances_val2017.json", "a.jpg", None, "train2017/a.jpg", None),
        ("annotations/instances_val2017.json", "a.jpg", None, "val2014/a.jpg", None),
        ("annotations/instances_minival2014.json", "a.jpg", None, "train2014/a.jpg", None),
        ("annotations/instances_minival2014.json", "a.jpg", None, "val2014/a.jpg", "val2014/a.jpg"),
        ("annotations/instancesVal.json", "a.jpg", None, "train/a.jpg", None),
        (
            "annotations/val.json",
            "a.jpg",
            None,
            "images/Train/a.jpg images/Validation/a.jpg",
            "images/Validation/a.jpg",
        ),
        ("valid/_annotations.coco.json", "a.jpg", ".", "train/a.jpg", None),
        ("valid/_annotations.coco.json", "a.jpg", ".", "train/a.jpg valid/a.jpg", "valid/a.jpg"),
        ("test/a.json", "a.jpg", None, "test/train/a.jpg", "train/a.jpg"),
        ("a.json", "/gone/val/a.jpg", "train", "train/a.jpg", None),
        ("a.json", "night/a.jpg", None, "a.jpg day/a.jpg", None),
        ("a.json", "a.jpg", None, "a/a.jpg.png", None),
        ("b.json", "a.jpg", None, "day/a.jpg night/a.jpg", None),
        ("scanner/a.json", "a.jpg", None, "camera/a.jpg", None),
    ],
)
def test_where_a_coco_file_has_its_images(file, name, root, names, expected):
    lay(names, **{file: coco(name)})
    assert read(ts.Coco(file, root)) == ({expected: 0} if expected else {name: "problem"})


def test_a_missing_image_is_not_taken_from_another_folder():
    lay("x/day/a.jpg x/night/b.jpg b.jpg", **{"instances_day.json": coco("a.jpg", "c.jpg")})
    lay("x/night/c.jpg", **{"a.json": coco("C:/x/day/a.jpg", "C:/x/day/b.jpg")})
    assert read(ts.Coco("instances_day.json")) == {"x/day/a.jpg": 0, "c.jpg": "problem"}
    assert read(ts.Coco("a.json")) == {"x/day/a.jpg": 0, "C:/x/day/b.jpg": "problem"}


def test_lvis_names_its_images_by_url():
    urls = [f"http://images.invalid/{name}" for name in ("train2017/1.jpg", "val2017/2.jpg")]
    lay("c/train2017/1.jpg c/val2017/2.jpg c/val2017/1.jpg flat/1.jpg flat/2.jpg")
    lay(**{"lvis_v1_val.json": coco(*urls, key="coco_url")})
    assert read(ts.Coco("lvis_v1_val.json")) == {"c/train2017/1.jpg": 0, "c/val2017/2.jpg": 1}
    assert read(ts.Coco("lvis_v1_val.json", "c")) == {"train2017/1.jpg": 0, "val2017/2.jpg": 1}
    assert read(ts.Coco("lvis_v1_val.json", "flat")) == {"1.jpg": 0, "2.jpg": 1}
    assert read(ts.Coco("lvis_v1_val.json", "c/val2017")) == {"train2017/1.jpg": "problem", "2.jpg": 1}


def test_rotated_boxes_become_the_upright_ones_around_them():
    cvat = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
    lay("a.jpg b.jpg", **{"a.xml": xml(100, cvat), "b.xml": xml(100, "<rotation>30</rotation>")})
    for number, angle in enumerate([{"attributes": {"rotation": 30}}, {"rotation": 210.0}]):
        lay(**{f"{number}.json": coco("a.jpg", bbox=[100, 90, 100, 20], segmentation=[], **angle)})
    reach = np.array([50 * 3**0.5 + 10, 50 + 10 * 3**0.5]) / 2
    for found in [*objects(ts.Voc(".")), *objects(ts.Coco("0.json")), *objects(ts.Coco("1.json"))]:
        np.testing.assert_allclose(found.boxes, [np.hstack([-reach, reach]) + np.tile([150, 100], 2)])


@pytest.mark.parametrize(
    ("header", "message"),
    [("cx,cy,w,h,angle", "rotate"), ("a,b,c,d,e", "box_format"), ("y,x,h,w,e", "box_format")],
)
def test_a_table_of_boxes_that_could_be_misread(header, message):
    lay("a.jpg", **{"a.csv": f"file,{header}\na.jpg,1,2,3,4,30"})
    with pytest.raises(SourceError, match=message):
        read(ts.Manifest("a.csv", boxes=header.split(",")[:4]))


@pytest.mark.parametrize(
    ("name", "names", "expected"),
    [
        ("s.1", "s.1.svs s.1.xml", "s.1.svs"),
        ("s", "s.ome.tif", "s.ome.tif"),
        ("s", "s.svs s.png", None),
        ("\xe9.png", "\xe9.png e\u0301.png", "\xe9.png"),
        ("e\u0301.png", "\xe9.png e\u0301.png", "e\u0301.png"),
    ],
)
def test_the_file_that_a_manifest_names(name, names, expected):
    lay(names, **{"a.csv": f"image,label\n{name},x"})
    (record,) = open_source("a.csv", None).records
    assert record.values["paths"] == expected if expected else "could be" in record.problem


@pytest.mark.parametrize(
    ("stored", "file", "listed", "expected"),
    [
        ("day/a.png night/a.png", "a.json", "x/night/a.png x/day/a.png", [1, 0]),
        ("cats/a.png dogs/b.png", "a.json", "b.png a.png", [1, 0]),
        ("a.png day/a.png", "a.json", "day/a.png a.png", [1, 0]),
        ("images/day/a.png", "a.json", "JPEGImages/day/a.png", [0]),
        ("day/a.png", "a.json", "night/a.png", "does not list"),
        ("train/a.png", "val.json", "a.png", "another split"),
        ("train/a.png", "val/a.json", "a.png", "another split"),
        ("day/a.png night/a.png", "a.json", "a.png", "does not tell"),
        ("a.png", "a.json", "day/a.png night/a.png", "does not tell"),
    ],
)
def test_update_matches_paths_but_takes_no_namesake(stored, file, listed, expected):
    lay(**{file: coco(*listed.split())})
    rows = [{"images": np.zeros((9, 9), np.uint8), "objects": ts.Objects([], []), "paths": p} for p in stored.split()]
    ds = ts.ingest(rows, "store", progress=False)
    if isinstance(expected, str):
        with pytest.raises(SourceError, match=expected):
            ds[[0]].update({"objects": ts.Coco(file)}, progress=False)
    else:
        assert [own["boxes"][0, 0] for own in ds.update({"objects": ts.Coco(file)}, progress=False).objects] == expected
