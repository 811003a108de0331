"""The four formats: the sample sets, files as people save them, and what is wrong with a file."""

import csv
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO
from torchvision import tv_tensors

import tilestream as ts
from tests.objects.support import extent, listing, picture, write
from tilestream._cli import main
from tilestream.errors import SourceError

SIDES = ["xmin", "ymin", "xmax", "ymax"]
TRUTH = {"a.jpg": [("café", 8, 6, 28.5, 36), ("dog", 40, 30, 80, 60)], "b.jpg": [("dog", 0, 15, 20, 45)], "c.jpg": []}


@pytest.fixture
def ingest(tmp_path):
    names = iter(range(99))
    return lambda source, **options: ts.ingest(source, tmp_path / f"{next(names)}.zarr", progress=False, **options)


def coco_content():
    ids = {"café": 3, "dog": 18}
    boxes = [(name, *own) for name, found in TRUTH.items() for own in found]
    return {
        "images": [{"id": name[0], "file_name": name, "height": 60, "width": 80} for name in TRUTH],
        "categories": [{"id": 18, "name": "dog"}, {"id": 3, "name": "café"}],
        "annotations": [
            {"id": 70 + n, "image_id": name[0], "category_id": ids[label], "bbox": [x, y, x1 - x, y1 - y]}
            for n, (name, label, x, y, x1, y1) in enumerate(boxes)
        ],
    }


def texts(format):
    """The annotation files of TRUTH, by their paths."""
    if format == "coco":
        return {"annotations/train.json": json.dumps(coco_content(), indent=1, ensure_ascii=False)}
    if format == "table":
        rows = [",".join(map(str, [name, *box, label])) for name, found in TRUTH.items() for label, *box in found]
        return {"boxes.csv": "\n".join(["file,xmin,ymin,xmax,ymax,label", *rows, "c.jpg,,,,,"]) + "\n"}
    files = {"data.yaml": "train: images\nnames:\n  0: café\n  1: dog\n"} if format == "yolo" else {}
    for name, found in list(TRUTH.items())[: 3 if format == "voc" else 2]:
        lines = ["<annotation>", "<size><width>80</width><height>60</height></size>"] * (format == "voc")
        for label, x, y, x1, y1 in found:
            box = "".join(f"<{side}>{own}</{side}>" for side, own in zip(SIDES, (x, y, x1, y1), strict=True))
            shares = f"{(x + x1) / 160} {(y + y1) / 120} {(x1 - x) / 80} {(y1 - y) / 60}"
            voc = f"<object><name>{label}</name><bndbox>{box}</bndbox></object>"
            lines.append(voc if format == "voc" else f"{int(label == 'dog')} {shares}")
        lines += ["</annotation>"] * (format == "voc")
        files[f"Annotations/{name[0]}.xml" if format == "voc" else f"labels/{name[0]}.txt"] = "\n".join(lines) + "\n"
    return files


def made(folder, format, change=str, encoding="utf-8"):
    for name in TRUTH:
        picture(folder / "images" / name)
    for path, text in texts(format).items():
        write(folder / path, change(text), encoding)
    return {
        "coco": ts.Coco(folder / "annotations/train.json"),
        "yolo": ts.Yolo(folder / "data.yaml"),
        "voc": ts.Voc(folder),
        "table": ts.Manifest(folder / "boxes.csv", boxes=SIDES, root=folder / "images"),
    }[format]


FORMATS = ["coco", "yolo", "voc", "table"]
SAVED_AGAIN = {
    "clean": (str, "utf-8"),
    "crlf": (lambda text: text.replace("\n", "\r\n"), "utf-8"),
    "byte order mark": (str, "utf-8-sig"),
    "utf-16": (str, "utf-16"),
    "cp1252": (str, "cp1252"),
    "empty lines": (lambda text: "\n" + text.replace("\n", "\n\n"), "utf-8"),
    "spaces at the ends": (lambda text: text.replace("\n", "  \n").rstrip("\n"), "utf-8"),
}


@pytest.mark.parametrize("saved", SAVED_AGAIN)
@pytest.mark.parametrize("format", FORMATS)
def test_files_as_editors_save_them(tmp_path, ingest, format, saved):
    ds = ingest(made(tmp_path / "set", format, *SAVED_AGAIN[saved]))
    assert listing(ds) == TRUTH and ds.objects.classes == ["café", "dog"]


@pytest.mark.parametrize("name", ["café 池胺曹盎", "Ж", "👩‍💻 ✅", "ÿ¿"])
@pytest.mark.parametrize("format", FORMATS)
def test_unlikely_names_in_utf_8(tmp_path, ingest, format, name):
    assert name in ingest(made(tmp_path / "set", format, lambda text: text.replace("café", name))).objects.classes


def in_labels(old, new):
    return lambda text: text if "names" in text else text.replace(old, new)


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("table", lambda text: text.replace(",", ";").replace("28.5", "28,5")),
        ("table", lambda text: "Boxes of May,,,,,\n,,,,,\n" + text.replace("xmin", "XMin") + ",,,,,\n"),
        ("table", lambda text: text.replace("a.jpg", "C:\\data\\images\\a.jpg").replace("b.jpg", ".\\b.jpg")),
        ("yolo", in_labels(" ", "\t")),
        ("yolo", in_labels(" ", ",")),
        ("yolo", in_labels(".", ",")),
        ("yolo", lambda text: text.replace("train: images", "path: D:\\sets\\pets\ntrain: ..\\images")),
        ("yolo", lambda text: text.replace("1 0.125 0.5 0.25 0.5", "1 0 0.25 0.25 0.5 0.1 0.75")),
        ("voc", lambda text: '<?xml version="1.0" encoding="UTF-8"?>\n' + text.replace("28.5", " 28,5 ")),
        ("voc", lambda text: text.replace("<width>80", "<width>0").replace("<height>60", "<height>")),
        ("coco", lambda text: text.replace('"file_name": "', '"file_name": "C:\\\\sets\\\\images\\\\')),
        ("coco", lambda text: text.replace('"category_id": 18', '"category_id": "18"').replace(": 3,", ": 3.0,")),
    ],
)
def test_other_spellings(tmp_path, ingest, format, change):
    assert listing(ingest(made(tmp_path / "set", format, change))) == TRUTH


@pytest.mark.parametrize(
    ("format", "old", "new", "message"),
    [
        ("coco", "    40,", "    400,", r"annotation 71 of .*train.json lies outside"),
        ("coco", '"category_id": 3', '"category_id": 4', r"annotation 70 of .*train.json has the category_id 4"),
        ("coco", '"width": 80', '"width": 160', r"train.json says that .*a.jpg is 160 wide and 60 high, but it is 80"),
        ("coco", '"bbox"', '"box"', r"annotation 70 of .* needs a 'bbox'"),
        ("coco", "a.jpg", "z.jpg", r"z.jpg.*image a of .*train.json"),
        ("coco", '"categories"', "categories", r"train.json is not valid JSON: .*line \d+"),
        ("yolo", "1 0.75", "2 0.75", r"line 2 of .*a.txt has the class id 2, but .*data.yaml names 2"),
        ("yolo", "1 0.75", "1 60", r"line 2 of .*a.txt lies outside .* from 0 to 1"),
        ("yolo", "1 0.75", "dog 0.75", r"line 2 of .*a.txt is 'dog"),
        ("yolo", "1 0.75", "1 0.1 0.3 2 0.2 0.4 2 0.75", r"line 2 of .*a.txt is no box, and no polygon"),
        ("voc", "<xmax>80", "<xmax>20", r"object 2 of .*a.xml ends before it starts"),
        ("voc", "<ymin>6<", "<ymin>nan<", r"object 1 of .*a.xml is not finite"),
        ("voc", "<height>60", "<height>61", r"a.xml says that .*a.jpg is 80 wide and 61 high"),
        ("voc", "</size>", "", r"a.xml cannot be read as XML .*line"),
        ("voc", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', r"a.xml cannot be read as XML \(Entit"),
        ("table", "40,30,80", "90,30,99", r"line 3 of .*boxes.csv lies outside"),
        ("table", "40,30,80", "40,,80", r"line 3 of .*boxes.csv lacks"),
    ],
)
def test_faults_name_the_file_and_the_place(tmp_path, ingest, format, old, new, message):
    with pytest.raises(SourceError, match=message):
        ingest(made(tmp_path / "set", format, lambda text: text.replace(old, new)))


@pytest.mark.parametrize("format", FORMATS)
def test_an_unknown_class_and_skipping(tmp_path, ingest, format):
    source = made(tmp_path / "set", format)
    with pytest.raises(SourceError, match=r"of .*(train.json|a.txt|a.xml|boxes.csv) has the class 'café'"):
        ingest(source, classes=["background", "dog"])
    ds = ingest(source, classes=["background", "dog"], on_error="skip")
    assert listing(ds) == {name: TRUTH[name] for name in ("b.jpg", "c.jpg")}
    assert ds.objects[0]["labels"].tolist() == [1] and len(ds.skipped) == 1


def test_yaml_builds_no_objects(tmp_path, ingest):
    tagged = f"note: !!python/object/apply:os.mkdir [{tmp_path / 'made'}]\ntrain:"
    ds = ingest(made(tmp_path / "set", "yolo", lambda text: text.replace("train:", tagged).replace("dog", "no")))
    assert ds.objects.classes == ["café", "no"] and not (tmp_path / "made").exists()


def test_a_box_that_overhangs_is_kept_and_clipped_in_batches(tmp_path, ingest):
    with pytest.warns(UserWarning, match=r"1 of the boxes .* reach past the image.*line 3"):
        ds = ingest(made(tmp_path / "set", "table", lambda text: text.replace("40,30,80", "40,30,120")))
    assert ds.objects[0]["boxes"][1].tolist() == [40, 30, 120, 60]
    objects = next(iter(ds.pytorch(1, shuffle=False)))["objects"][0]
    assert objects["boxes"][1].tolist() == [40, 30, 80, 60] and objects["visibility"].tolist() == [1, 0.5]


@pytest.mark.parametrize("format", FORMATS)
def test_from_s3_a_zip_and_the_command_line(tmp_path, s3, format):
    import fsspec

    made(folder := tmp_path / "set", format)
    fsspec.filesystem("s3", **s3.options).put(str(folder), s3.url, recursive=True)
    archive = shutil.make_archive(tmp_path / "set", "zip", folder)
    for number, root in enumerate([folder, s3.url, *[archive] * (format in ("yolo", "voc"))]):
        arguments = {
            "coco": [f"{root}/annotations/train.json"],
            "yolo": ["--format", "yolo", f"{root}"],
            "voc": ["--format", "voc", f"{root}"],
            "table": ["--boxes", ",".join(SIDES), "--root", f"{root}/images", f"{root}/boxes.csv"],
        }[format]
        arguments += ["--storage-options", json.dumps(s3.options)] * (root == s3.url)
        assert main(["ingest", "--quiet", *arguments, str(tmp_path / f"{number}.zarr")]) == 0
        assert listing(ts.open(tmp_path / f"{number}.zarr")) == TRUTH


@pytest.mark.parametrize("format", FORMATS)
def test_update_finds_each_sample_by_its_path(tmp_path, ingest, format):
    source = made(tmp_path / "set", format)
    ds = ingest([tmp_path / "set/images" / name for name in ("c.jpg", "a.jpg", "b.jpg")])
    assert listing(ds.update({"objects": source}, progress=False)) == TRUTH


@pytest.mark.parametrize("format", FORMATS)
def test_changed_annotations_are_another_source(tmp_path, format):
    ts.ingest(made(tmp_path / "set", format), tmp_path / "store", progress=False)
    assert listing(ts.ingest(made(tmp_path / "set", format), tmp_path / "store", progress=False)) == TRUTH
    changed = made(tmp_path / "set", format, lambda text: text.replace("dog", "cat"))
    with pytest.raises(FileExistsError):
        ts.ingest(changed, tmp_path / "store", progress=False)


@pytest.mark.parametrize("relative", [True, False])
@pytest.mark.parametrize("place_of_yaml", ["a", "configs"])
def test_yolo_splits_outside_the_folder_of_the_yaml(tmp_path, ingest, monkeypatch, relative, place_of_yaml):
    for name in "ab":
        picture(tmp_path / f"sets/{name}/images/{name}.jpg")
        write(tmp_path / f"sets/{name}/labels/{name}.txt", texts("yolo")[f"labels/{name}.txt"])
    above = ".." if relative else tmp_path / "sets"
    config = f"train: {above}/a/images\nval: {above}/b/images\nnames: [café, dog]"
    monkeypatch.chdir(write(tmp_path / f"sets/{place_of_yaml}/data.yaml", config).parent)
    for split, names in [("train", "a"), ("val", "b"), (None, "ab")]:
        assert listing(ingest(ts.Yolo("data.yaml", split))) == {f"{n}.jpg": TRUTH[f"{n}.jpg"] for n in names}


def test_an_image_of_another_split_does_not_stand_in(tmp_path, ingest):
    source = made(tmp_path / "set", "coco", lambda text: text.replace('"file_name": "', '"file_name": "val/'))
    (tmp_path / "set/images").rename(tmp_path / "set/train")
    with pytest.raises(SourceError, match=r"val/a.jpg does not exist"):
        ingest(source)


def test_voc_lists_hold_for_their_own_folder_and_names_with_spaces(tmp_path, ingest):
    for year, listed in [("2007", "img 1"), ("2012", "img")]:
        write(tmp_path / f"voc/{year}/ImageSets/Main/train.txt", listed)
        for name in ("img", "img 1"):
            picture(tmp_path / f"voc/{year}/JPEGImages/{name}.jpg")
            write(tmp_path / f"voc/{year}/Annotations/{name}.xml", texts("voc")["Annotations/a.xml"])
    source = ts.Voc(tmp_path / "voc", "train")
    assert ingest(source).paths[:] == ["2007/JPEGImages/img 1.jpg", "2012/JPEGImages/img.jpg"]
    write(tmp_path / "voc/2012/ImageSets/Main/train.txt", "img\nlost")
    with pytest.raises(SourceError, match=r"train.txt lists 'lost'"):
        ingest(source)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("XMin,XMax,YMin,YMax", "10,40,20,50"),
        ("left,top,width_px,height_px", "10,20,30,30"),
        ("cx,cy,w,h", "25,35,30,30"),
    ],
)
def test_the_names_of_columns_say_what_they_hold(tmp_path, ingest, header, row):
    picture(tmp_path / "a.jpg")
    table = write(tmp_path / "a.csv", f"file,{header},confidence\na.jpg,{row},0.5\na.jpg,{row},")
    objects = ingest(ts.Manifest(table, boxes=header.split(","))).objects[0]
    assert objects["boxes"].tolist() == [[10, 20, 40, 50]] * 2 and objects["scores"].tolist() == [0.5, 1]


def test_doubtful_ids_and_visibilities(ingest):
    image = np.zeros((9, 9), np.uint8)
    with pytest.raises(SourceError, match="has the class id 0, which is 'background'"):
        ingest([{"images": image, "objects": ts.Objects([[1, 1, 5, 5]], [0])}], classes=["background", "car"])
    with pytest.raises(SourceError, match="Coordinates are pixels"):
        ingest([{"images": image, "objects": ts.Objects([[0.1, 0.1, 0.5, 1]], [0])}])
    with pytest.warns(UserWarning, match="stored as 'visibility_'"):
        ds = ingest([{"images": image, "objects": ts.Objects([[1, 1, 5, 5]], [0], visibility=[4])}])
    objects = next(iter(ds.pytorch(1)))["objects"][0]
    assert (objects["visibility"].item(), objects["visibility_"].item()) == (1, 4)


def test_splits(tmp_path, ingest):
    for split, name in [("train", "a"), ("valid", "b")]:
        picture(tmp_path / f"yolo/{split}/images/{name}.jpg")
        write(tmp_path / f"yolo/{split}/labels/{name}.txt", texts("yolo")[f"labels/{name}.txt"])
    config = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['café', 'dog']"
    data = write(tmp_path / "yolo/data.yaml", config)
    for source in (ts.Yolo(data, "val"), ts.Yolo(data.parent, "val"), ts.Yolo(data.parent / "valid")):
        assert listing(ingest(source)) == {"b.jpg": TRUTH["b.jpg"]}
    assert len(ingest(data)) == 2
    made(tmp_path / "voc", "voc")
    write(tmp_path / "voc/ImageSets/Main/val.txt", "b\r\nc\r\n")
    assert list(listing(ingest(ts.Voc(tmp_path / "voc", "val")))) == ["b.jpg", "c.jpg"]
    with pytest.raises(SourceError, match="split='test'"):
        ingest(ts.Voc(tmp_path / "voc", "test"))


@pytest.mark.parametrize(
    ("turn", "stated"), [(turn, "upright") for turn in (3, 6)] + [(turn, "stored") for turn in (5, 6, 7, 8)]
)
def test_turned_photos(tmp_path, ingest, turn, stated):
    pixels, exif = np.zeros((64, 96, 3), np.uint8), Image.Exif()
    pixels[8:24, 16:56], exif[0x0112] = 255, turn
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))[..., 0]
    seen = upright if stated == "upright" else pixels[..., 0]
    x, y, x1, y1 = map(int, extent(seen))
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": seen.shape[0], "width": seen.shape[1]}],
        "categories": [{"id": 1, "name": "sign"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [x, y, x1 - x, y1 - y]}],
    }
    ds = ingest(ts.Coco(write(tmp_path / "a.json", json.dumps(content)), masks=True))
    assert ds.objects[0]["boxes"].tolist() == [extent(upright)]
    assert np.array_equal(ds.masks[0], upright > 127)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_masks_from_polygons_and_runs(tmp_path, ingest):
    source, content = made(tmp_path / "set", "coco"), coco_content()
    blob = np.asfortranarray(np.random.default_rng(0).random((60, 80)) < 0.3).astype(np.uint8, order="F")
    first, second, third = content["annotations"]
    first["segmentation"] = [[8, 6, 28.5, 10, 15, 36], [50, 2, 60, 2, 55, 9]]
    second |= {"segmentation": {"size": [60, 80], "counts": [3000, 900, 900]}, "iscrowd": 1}
    third["segmentation"] = {"size": [60, 80], "counts": rle.encode(blob)["counts"].decode()}
    write(path := tmp_path / "set/annotations/train.json", json.dumps(content))
    ds, reference = ingest(ts.Coco(source.annotations, masks=True)), COCO(path)
    cafe, crowd = (reference.annToMask(own) for own in (first, second))
    assert ds.masks.classes == ["background", "café", "dog"] and listing(ds) == TRUTH
    assert np.array_equal(ds.masks[0], np.where(cafe, 1, 2 * crowd))
    assert np.array_equal(ds.masks[1], 2 * blob) and not ds.masks[2].any()
    assert ds.objects[0]["iscrowd"].tolist() == [0, 1]
    second["segmentation"]["counts"] = [3000, 10**9]
    write(path, json.dumps(content))
    with pytest.raises(SourceError, match=r"segmentation of annotation 71 of .* do not add up"):
        ingest(ts.Coco(path, masks=True))


@pytest.mark.parametrize("file", ["coco/combined_coco.json", "coco_aerial/coco_sample_file.json"])
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_the_coco_samples(shared, ingest, file):
    ds, reference = ingest(ts.Coco(shared / "samples" / file, masks=True)), COCO(shared / "samples" / file)
    assert ds.image_id[:].tolist() == list(reference.imgs)
    for objects, mask, key in zip(ds.objects, ds.masks, reference.imgs, strict=True):
        annotations = reference.imgToAnns[key]
        boxes = np.array([own["bbox"] for own in annotations])
        np.testing.assert_allclose(objects["boxes"], np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), rtol=1e-6)
        names = [reference.cats[own["category_id"]]["name"] for own in annotations]
        assert [ds.objects.classes[label] for label in objects["labels"]] == names
        assert np.array_equal(mask > 0, np.any([reference.annToMask(own) for own in annotations], axis=0))


def test_the_voc_samples_and_their_table(shared, ingest):
    folder = shared / "samples/voc"
    expected = {}
    for root in (ElementTree.parse(path).getroot() for path in folder.glob("*.xml")):
        expected[root.findtext("filename")] = [
            (own.findtext("name"), *(float(own.findtext(f"bndbox/{side}")) for side in SIDES))
            for own in root.iter("object")
        ]
    assert listing(ingest(ts.Voc(folder))) == expected
    rows = list(csv.DictReader((folder / "OSBS_029.csv").read_text().splitlines()))
    table = [(row["label"], *(float(row[side]) for side in SIDES)) for row in rows]
    assert listing(ingest(ts.Manifest(folder / "OSBS_029.csv", boxes=SIDES))) == {"OSBS_029.tif": table}


def test_the_yolo_sample(shared, ingest):
    ds = ingest(ts.Yolo(folder := shared / "samples/yolo"))
    assert ds.objects.classes == (folder / "obj.names").read_text().split() and len(ds) == 2
    for path, objects, (height, width, _) in zip(ds.paths, ds.objects, ds.images.shapes, strict=True):
        rows = np.loadtxt((folder / path.replace("images", "labels")).with_suffix(".txt"))
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2])
        np.testing.assert_allclose(objects["boxes"], corners * [width, height, width, height], atol=1e-4)
        assert objects["labels"].tolist() == rows[:, 0].tolist()


def test_formats_of_boxes(ingest):
    own = tv_tensors.BoundingBoxes([[2, 4, 6, 8]], format="XYWH", canvas_size=(20, 20))
    values = [
        ts.Objects([[2, 4, 8, 12]], ["a"]),
        ts.Objects(np.array([[2, 4, 6, 8]]), ["a"], "xywh"),
        ts.Objects(torch.tensor([[5, 8, 6, 8]]), ["a"], "cxcywh"),
        ts.Objects(own, ["a"]),
        ts.Objects([], []),
    ]
    ds = ingest([{"images": np.zeros((20, 20), np.uint8), "objects": value} for value in values])
    assert [own["boxes"].tolist() for own in ds.objects] == [[[2, 4, 8, 12]]] * 4 + [[]]
    assert ds.objects[4]["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1, 2, 3, 4], [0]), {}, r"shape \(n, 4\)"),
        (([[1, 2, 3, 4]], [0, 1]), {}, "each of the 1 boxes"),
        (([[1, 2, 3, 4]], [0.5]), {}, "whole numbers"),
        (([[1, 2, 3, 4]], [0], "yxyx"), {}, "format"),
        (([[1, 2, 3, 4]], [0]), {"scores": [1, 2]}, "scores must have one number"),
    ],
)
def test_wrong_objects(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ts.Objects(*arguments, **options)


def test_a_table_without_boxes_stores_a_repeated_image_once(tmp_path, ingest):
    picture(tmp_path / "a.png", 400, 400)
    once, often = (
        ingest(write(tmp_path / f"{count}.csv", "file,xmin\n" + "".join(f"a.png,{n}\n" for n in range(count))))
        for count in (1, 20)
    )
    sizes = [sum(f.stat().st_size for f in (tmp_path / f"{n}.zarr").rglob("*") if f.is_file()) for n in (0, 1)]
    assert often.xmin[:].tolist() == list(range(20)) and np.array_equal(often.images[19], once.images[0])
    assert sizes[1] < 1.1 * sizes[0]
