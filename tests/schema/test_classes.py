import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tilestream as ts
from tests.changes.support import update
from tests.schema.support import IDS, names, sample, save, table
from tests.support.pictures import store
from tilestream.errors import SourceError

ROWS = ["ground", "road", "car"]
COLOURS = {(0, 0, 0): 0, (255, 255, 255): 1, (255, 0, 0): 2}
PAINTED = np.array(list(COLOURS), np.uint8)[IDS]
CAR = ts.Objects([[1, 1, 5, 5]], ["car"])


def test_each_field_has_its_own_classes_in_the_store_its_copy_and_its_export(url):
    given = {"labels": ["night", "day"], "masks": ROWS, "objects": ["bus", "car"], "site": ["b", "a"]}
    ds = store([sample(masks=IDS, labels="day", objects=CAR, site="a")], url, classes=given)
    ds.export("out", progress=False)
    for own in (ds, store(ds, "copy"), store("out/manifest.csv", "again")):
        assert {field: own[field].classes for field in given} == given
    ds = store([sample(masks=IDS, labels=0, objects=CAR, site="c")], url, mode="append")
    assert (names(ds.labels), names(ds.site), ds.masks.classes) == (["day", "night"], ["a", "c"], ROWS)
    assert names(update(ds[[0]], {"site": ["b"]}).site) == ["b", "c"]


def test_plain_names_are_for_objects_and_masks_else_for_labels(url):
    ds = store([sample(masks=IDS, objects=CAR, labels="day")], url, classes=ROWS)
    assert (ds.masks.classes, ds.objects.classes, ds.labels.classes) == (ROWS, ROWS, ["day"])
    assert store([sample(masks=IDS, labels="car")], "other", classes=ROWS).masks.classes == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"lables": ["a"]}, "names the field 'lables'"),
        ({"images": ["a"]}, "does not apply to 'images'"),
        ({"labels": ["a"], "b": 1}, r"classes\['b'\] must be a list"),
        ({(0, 0, 0): 0}, "are for masks, but there are none"),
    ],
)
def test_classes_that_apply_to_nothing_are_refused(classes, message, url):
    with pytest.raises((ValueError, TypeError), match=message):
        store([sample(labels="a")], url, classes=classes)


def test_update_names_ids_by_field(url):
    ds = store([sample(masks=IDS, labels=label) for label in (1, 0)], url)
    ds = update(ds, {"x": [1, 2]}, classes={"labels": ["cat", "dog"], "masks": ROWS})
    assert (names(ds.labels), ds.masks.classes) == (["dog", "cat"], ROWS)
    with pytest.raises(ValueError, match="would give the name 'dog' to other samples"):
        update(ds, {}, classes={"labels": ["dog", "cat"]})
    ds = update(ds, {"labels": ds.labels}, classes={"labels": ["dog", "cat"]})
    assert (names(ds.labels), ds.labels[:].tolist()) == (["dog", "cat"], [0, 1])


def test_masks_that_come_with_names_are_matched_by_them(url):
    other = store([sample(masks=np.where(np.arange(12) < 11, IDS, 255))], "other", classes=["car", "tree", "ground"])
    other.export("out", progress=False)
    store([sample(masks=IDS)], url, classes=ROWS)
    store(other, url, mode="append")
    ds = store("out/manifest.csv", url, mode="append")
    assert names(ds.masks) == [ROWS, *[["car", "tree", "ground"]] * 2] and ds.masks[1][0, -1] == 255
    assert ds.masks.counts(progress=False)[1].tolist() == [44, 0, 44, 44]
    assert names(update(ds[[0]], {"masks": other.masks}).masks)[0] == ["car", "tree", "ground"]
    assert store(other, "copy", classes=["ground", "tree", "car"]).masks[0][0, 0] == 2


def test_colours_hold_for_later_files_and_not_for_ids(url):
    source = {"images": "img", "masks": "ann"}
    for number in range(2):
        save(f"img/{number}.png"), save(f"ann/{number}.png", PAINTED)
        ds = store(source, url, mode="append_new", classes=None if number else COLOURS)
    ds = update(ds[[0]], {"masks": [ds.masks[1]]})
    ds = update(ds[[1]], {"masks": [save("white.png", np.full((12, 12), 255, np.uint8))]})
    ds = store(store(ds, "copy"), url, mode="append")
    assert [own[::4, 0].tolist() for own in ds.masks] == [[0, 1, 2], [1, 1, 1]] * 2
    assert np.array_equal(store([sample(masks=PAINTED, paths="x")], "copy", mode="append").masks[2], IDS)
    with pytest.raises(ValueError, match=r"gives \(255, 0, 0\) the id 1, but in 'masks' it has 2"):
        store([sample(masks=PAINTED, paths="x")], url, mode="append", classes={(255, 0, 0): 1})


def test_values_are_mapped_in_appends_updates_and_copies(url):
    store([sample(masks=IDS * 100)], url, classes={0: 0, 100: 1, 200: 1})
    ds = store([sample(masks=IDS[::-1] * 100)], url, mode="append")
    assert [own[::4, 0].tolist() for own in ds.masks] == [[0, 1, 1], [1, 1, 0]]
    with pytest.raises(SourceError, match="value 1, which `classes` does not list"):
        store([sample(masks=IDS)], url, mode="append")
    assert store(ds, "copy", classes={0: 1, 1: 0}).masks[0][::4, 0].tolist() == [1, 0, 0]
    assert [own[::4, 0].tolist() for own in update(ds, {"masks": [IDS // 2, IDS * 100]}).masks] == [
        [0, 0, 1],
        [0, 1, 1],
    ]


def digit_folders(url):
    for name in range(1, 13):
        save(f"photos/{name}/0.png")
    return store("photos", url)


def test_numbers_in_a_table_are_names_if_the_classes_have_such(url):
    digit_folders(url)
    store(table("a", label=[2, 3]), url, mode="append")
    store(pd.read_csv(table("b", label=[4])), url, mode="append")
    assert names(store(table("c", label=[2, 13]), url, mode="append").labels)[12:] == ["2", "3", "4", "2", "13"]
    assert names(store(table("d", label=[1, 2]), "fixed", classes=["1", "2", "3"]).labels) == ["1", "2"]


def test_numbers_that_could_be_names_or_ids_are_refused(url):
    classes = digit_folders(url).labels.classes
    for source in ([sample(labels=2, paths="x")], table("a", label=[0, 2])):
        with pytest.raises(SourceError, match="could be the ids of the classes"):
            store(source, url, mode="append")
    assert names(store([sample(labels=2, paths="x")], url, mode="append", classes=classes).labels)[-1] == "11"
    store(table("b", label=["cat", "dog"]), "words")
    with pytest.raises(SourceError, match="could be the ids of the classes"):
        store(table("c", label=[1]), "words", mode="append")


def test_numbers_stay_ids_once_they_were(url):
    store(table("a", label=[0, 2]), url, classes=["1", "2", "3"])
    assert names(store(table("b", label=[1, 2]), url, mode="append").labels) == ["1", "3", "2", "3"]
    assert names(store(table("c", label=[7, 3]), "mapped", classes={3: 0, 7: 1}).labels) == ["7", "3"]


@pytest.mark.parametrize("labels", [["cat", "Cat"], ["07", "7"], ["1", "2", "n/a"], ["0,5", "1,5"]])
def test_labels_that_look_like_a_slip_need_classes(labels, url):
    with pytest.raises(SourceError, match="classes="):
        store(table("a", label=labels), url)
    assert names(store("a.csv", url, classes=labels).labels) == labels


def test_a_new_class_that_differs_only_in_case_needs_classes(url):
    ds = store([sample(labels=label) for label in ("a", "A", "cat")], url)
    with pytest.raises(SourceError, match="'Cat', and there is also 'cat'"):
        store([sample(labels="Cat")], url, mode="append")
    with pytest.raises(SourceError, match="'Cat', and there is also 'cat'"):
        update(ds[[0]], {"labels": ["Cat"]})
    assert names(update(ds[[0]], {"labels": ["A"]}).labels) == ["A", "A", "cat"]


def test_parquet_files_are_matched_by_their_own_class_names(url):
    for name, classes in (("a", ["cat", "dog"]), ("b", ["dog", "bird"])):
        features = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
        rows = pa.table({"image": [save(f"{name}{n}.png") for n in range(2)], "label": [0, 1]})
        pq.write_table(rows.replace_schema_metadata({"huggingface": json.dumps(features)}), f"{name}.parquet")
        ds = store(f"{name}.parquet", url, mode="append")
    assert names(ds.labels) == ["cat", "dog", "dog", "bird"]


def test_masks_whose_ids_have_other_names_are_not_joined(url):
    one, other = (store([sample(masks=IDS)], name, classes=own) for name, own in (("a", ROWS), ("b", ROWS[::-1])))
    with pytest.raises(ValueError, match="in one store, and"):
        ts.concat([one, other])
    assert names(ts.concat([one, store(other, url, classes=ROWS)]).masks) == [ROWS, ROWS[::-1]]


def test_labels_in_a_later_table_are_what_the_stored_ones_are(url):
    store(table("a", label=[1, 2]), url)
    assert store(table("b", label=["1.0"]), url, mode="append").labels[:].tolist() == [1, 2, 1]
    for label, message in (("2.5", "of the kind"), ("n/a", "the store's are numbers")):
        with pytest.raises(SourceError, match=message):
            store(table("c", label=[label]), url, mode="append")
    store(ts.Manifest(table("d", label=["x y"]), label_sep=" "), "several")
    with pytest.raises(SourceError, match="label_sep"):
        store(table("e", label=["x y"]), "several", mode="append")


def test_accents_written_in_two_ways_are_one_class(url):
    store([sample(labels="caf\u00e9")], url)
    assert store([sample(labels="cafe\u0301")], url, mode="append").labels[:].tolist() == [0, 0]


def test_a_mask_that_is_written_back_keeps_its_ids(url):
    ds = store([sample(masks=IDS + 1)], url, classes={1: 0, 2: 1, 3: 2})
    assert np.array_equal(update(ds, {"masks": [ds.masks[0]]}).masks[0], IDS)
    store([sample(masks=PAINTED)], "painted", classes=COLOURS)
    assert np.array_equal(store([sample(masks=IDS)], "painted", mode="append").masks[1], IDS)


def test_values_that_the_store_holds_unmapped_are_not_mapped_in_an_append(url):
    ds = store([sample(masks=IDS // 2 * 255)], url)
    with pytest.raises(ValueError, match="holds it as it is"):
        store([sample(masks=IDS // 2 * 255)], url, mode="append", classes={0: 0, 255: 1})
    assert update(ds, {"masks": ds.masks}, classes={0: 0, 255: 1}).masks[0].max() == 1
