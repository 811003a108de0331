import datetime

import numpy as np
import pytest
from PIL import Image

import tilestream as ts
from tests.ingest.support import arrays, assert_images, assert_same_value, exif, folder_of, ingest, noise, save
from tilestream.errors import SourceError

COLUMNS = {
    "text": ["", "é\n\0\udc80", "=1+1"],
    "a/../b": [b"", b"\0\xff", b"x"],
    "flags": list(np.array([True, False, True])),
    "small": list(np.array([0.1, np.nan, -np.inf], np.float32)),
    "large": list(np.array([0, 2**64 - 1, 1], np.uint64)),
    "waves": list(np.array([0.1j, 1, -2], np.complex64)),
    "huge": [2**70, 1, -1],
    "inexact": [2**60 + 1, 0.5, 1],
    "gaps": [1.5, None, "n/a"],
    "vectors": list(noise(0, 3, 5, dtype="float16")),
    "boxes": [noise(0, n, 4, dtype="float32") for n in (2, 0, 1)],
    "never": [np.empty((0, 4), np.int16)] * 3,
    "shapes": [noise(0, 2, 3), noise(0, 0, 2, dtype="int32"), noise(0, 4, dtype="float64")],
    "words": [["a", "b"], [], ["c"]],
    "nested": [{"a": [1, {"b": None}]}, {}, [[1], [2, 3]]],
}


def with_columns():
    return [{"images": image, **{key: COLUMNS[key][i] for key in COLUMNS}} for i, image in enumerate(arrays(3))]


def labelled(*labels, start=0):
    return [{"images": image, "labels": label} for image, label in zip(arrays(len(labels), start), labels, strict=True)]


def test_every_kind_of_column_comes_back_untouched(store):
    dataset = ingest(with_columns(), store)
    for name, values in COLUMNS.items():
        for found, wanted in zip(dataset[name], values, strict=True):
            assert_same_value(found, wanted)


def test_lists_of_numbers_become_arrays_and_dates_text(store):
    day = datetime.date(2024, 2, 29)
    dataset = ingest([{"images": arrays(1)[0], "b": b, "day": day} for b in ([[1, 2]], [])], store)
    assert [b.shape for b in dataset.b] == [(1, 2), (0, 2)] and dataset.day[0] == "2024-02-29"


@pytest.mark.parametrize(
    ("second", "message"),
    [({"x": {1}}, "field 'x' cannot be stored"), ({}, "item 1 has the fields"), ({"x": 1, "y": 1}, "item 1 has the")],
)
def test_unfit_values_are_named(second, message, store):
    with pytest.raises(SourceError, match=message):
        ingest([{"images": arrays(1)[0], **values} for values in ({"x": 1}, second)], store)


@pytest.mark.parametrize(
    ("labels", "classes", "names", "ids"),
    [
        (["dog", "cat"], None, ["cat", "dog"], [1, 0]),
        (["dog", "cat"], ["dog", "eel", "cat"], ["dog", "eel", "cat"], [0, 2]),
        (["dog", "cat"], {"cat": 1, "dog": 0}, ["dog", "cat"], [0, 1]),
        ([2, 0], None, ["0", "1", "2"], [2, 0]),
        ([np.uint8(255), np.uint8(0)], None, [str(i) for i in range(256)], [255, 0]),
        ([1, 0], ["x", "y"], ["x", "y"], [1, 0]),
        ([["b", "a"], [], "a"], None, ["a", "b"], [[1, 1], [0, 0], [1, 0]]),
        ([np.array(["b", "a"]), np.array(["a"])], None, ["a", "b"], [[1, 1], [1, 0]]),
        ([-1, 3], None, None, [-1, 3]),
        ([0.5, 2.0], None, None, [0.5, 2.0]),
    ],
)
def test_labels(labels, classes, names, ids, store):
    dataset = ingest(labelled(*labels), store, classes=classes)
    assert (getattr(dataset.labels, "classes", None), dataset.labels[:].tolist()) == (names, ids)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [(["a", "b"], ["a"], "item 1 has the label 'b'"), ([0, 1], ["a"], "label 1"), (["a", None], None, "None")],
)
def test_unfit_labels_are_named(labels, classes, message, store):
    with pytest.raises(SourceError, match=message):
        ingest(labelled(*labels), store, classes=classes)


def test_an_append_only_adds_ids(store):
    ingest(labelled("dog", "cat"), store)
    dataset = ingest(labelled("dog", "ant", start=2), store, mode="append")
    assert (dataset.labels.classes, dataset.labels[:].tolist()) == (["cat", "dog", "ant"], [1, 0, 1, 2])
    with pytest.raises(ValueError, match="would change the ids"):
        ingest(labelled("dog"), store, mode="append", classes=["dog", "cat"])
    with pytest.raises(SourceError, match="labels are of the kind"):
        ingest(labelled(["dog", "cat"]), store, mode="append")


def test_class_folders_and_an_append_of_a_single_one(tmp_path, store):
    for name in ("in/a", "in/b", "in/.ipynb_checkpoints", "in/__MACOSX", "more/wrapper/c", "most/a/2024"):
        folder_of(tmp_path / name, arrays(1))
    (tmp_path / "in" / ".DS_Store").write_bytes(b"\0")
    assert ingest(tmp_path / "in", store).labels.classes == ["a", "b"]
    for name in ("more/wrapper", "more/wrapper", "most"):
        dataset = ingest(tmp_path / name, store, mode="append")
    assert (dataset.labels.classes, dataset.labels[:].tolist()) == (["a", "b", "c"], [0, 1, 2, 0])
    assert ingest(tmp_path / "more", tmp_path / "plain").fields == ["images", "paths"]
    assert ingest(tmp_path / "most", tmp_path / "plain", mode="append").fields == ["images", "paths"]
    assert ingest(tmp_path / "more", tmp_path / "named", classes=["b", "c"]).labels[0] == 1


def test_a_manifest_with_multi_labels(tmp_path, store):
    folder_of(tmp_path / "img", arrays(2))
    (tmp_path / "t.csv").write_bytes("id;tags;size\n01;zoé b;0,5\n00;;2\n".encode("cp1252"))
    dataset = ingest(ts.Manifest(tmp_path / "t.csv", labels="tags", label_sep=" ", root=tmp_path / "img"), store)
    assert_images(dataset.images, arrays(2)[::-1])
    assert (dataset.labels.classes, dataset.labels[:].tolist()) == (["b", "zoé"], [[1, 1], [0, 0]])
    assert dataset["size"][:].tolist() == [0.5, 2]


@pytest.fixture
def pair(tmp_path):
    """A photo that is 40x60 as stored and 60x40 upright."""
    save(tmp_path / "img" / "a.jpg", noise(0, 40, 60, 3), exif=exif(6))
    return {"images": tmp_path / "img", "masks": tmp_path / "ann"}


def test_a_palette_mask_in_the_upright_frame(pair, store):
    ids = np.array([0, 5, 15, 255], np.uint8)[noise(0, 60, 40) % 4]
    mask = Image.fromarray(ids).convert("P")
    mask.putpalette(noise(1, 768).tobytes())
    save(pair["masks"] / "a.png", mask)
    dataset = ingest(pair, store)
    assert dataset.images[0].shape == (60, 40, 3)
    assert_images(dataset.masks, [ids])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a.png", (40, 60), r"a\.png is 40x60.*a\.jpg has EXIF orientation 6"),
        ("a.png", (61, 40), r"a\.png is 61x40.*a\.jpg is 60x40"),
        ("b.png", (60, 40), r"a\.jpg has no partner"),
    ],
)
def test_a_mask_that_does_not_fit_names_both_files(name, shape, message, pair, store):
    save(pair["masks"] / name, noise(0, *shape))
    with pytest.raises(SourceError, match=message):
        ingest(pair, store)


def test_colour_masks_need_their_classes(pair, store):
    ids = noise(0, 60, 40) % 2
    save(pair["masks"] / "a.png", np.array([(0, 0, 0), (255, 0, 0)], np.uint8)[ids])
    with pytest.raises(SourceError, match="has colours"):
        ingest(pair, store)
    assert_images(ingest(pair, store, classes={(0, 0, 0): 0, (255, 0, 0): 7}).masks, [ids * 7])


def test_pairs_keep_one_whole_factor(store):
    items = [{"low": noise(n, 10, 12, 3), "high": noise(n, 10 * k, 12 * k, 3)} for n, k in enumerate((4, 4, 2))]
    with pytest.raises(SourceError, match="one size relative to its partners"):
        ingest(items, store)
    assert_images(ingest(items[:2], store).high, [item["high"] for item in items[:2]])
