"""`append_new` of a source that has changed in other ways than by growing."""

import os
import shutil
from pathlib import Path

import pytest

import tilestream as ts
from tests.changes.support import update
from tests.schema.support import IDS, names, save, table
from tests.support.pictures import store
from tilestream.errors import ConflictError, SourceError

SOURCE = {"images": "img", "masks": "ann", "captions": "txt"}


def grow(*numbers):
    Path("txt").mkdir(exist_ok=True)
    for number in numbers:
        save(f"img/{number}.png"), save(f"ann/{number}.png", IDS), Path(f"txt/{number}.txt").write_text("old")


def add_new(source, url):
    return store(source, url, mode="append_new")


@pytest.mark.parametrize("options", [{}, {"tile": 16}])
def test_dropped_files_stay_out_of_the_store_and_its_copy(options, url):
    grow(0, 1, 2)
    store(store(SOURCE, url)[[0, 2]], url, mode="overwrite", **options)
    store(store(ts.open(url)[1:], url, mode="overwrite"), "copy")
    grow(3)
    for own in (url, "copy", url):
        assert list(add_new(SOURCE, own).paths) == ["2.png", "3.png"]
    again = [{"images": "img/0.png", "masks": "ann/0.png", "captions": "back", "paths": "0.png"}]
    assert len(store(again, url, mode="append")) == 3


EDITS = {
    "images": ("img/1.png", lambda name: save(name)),
    "masks": ("ann/1.png", lambda name: save(name, IDS[::-1])),
    "captions": ("txt/1.txt", lambda name: Path(name).write_text("new")),
    "world file": ("img/1.pgw", lambda name: Path(name).write_text("2\n0\n0\n-2\n10\n10\n")),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_is_named_until_an_update_takes_it(edit, url):
    grow(0, 1)
    ds = store(SOURCE, url)
    name, change = EDITS[edit]
    change(name)
    grow(2)
    with pytest.raises(SourceError, match=rf"{name}.* has changed since .* sample 1"):
        add_new(SOURCE, url)
    field = edit.replace("world file", "images")
    update(ds[[1]], {field: ["new" if field == "captions" else f"{SOURCE[field]}/1.png"]})
    assert len(add_new(SOURCE, url)) == 3


def test_an_edit_after_an_update_from_another_folder_is_noticed(url):
    grow(0)
    update(store(SOURCE, url), {"masks": [save("fixed.png", IDS.T)]})
    assert add_new(SOURCE, url).masks[0][0, -1] == 2
    save("ann/0.png", IDS * 2)
    with pytest.raises(SourceError, match=r"ann/0\.png has changed"):
        add_new(SOURCE, url)


@pytest.mark.parametrize("hashed", [0, 1 << 30])
def test_files_that_were_only_copied_or_zipped_are_no_edits(hashed, url, monkeypatch):
    monkeypatch.setattr("tilestream._ingest.sources.fingerprint.CONTENT_BYTES", hashed)
    grow(0, 1)
    store("img", url)
    os.utime("img/0.png", (1e9, 1e9))
    Path("img/0.png.aux.xml").write_text("<PAMDataset/>")
    grow(2)
    assert len(add_new("img", url)) == 3
    grow(3)
    assert len(add_new(shutil.make_archive("all", "zip", "img"), url)) == len(add_new("img", url)) == 4


def test_an_edited_sidecar_makes_another_source(url):
    save("img/0.png"), Path("img/0.pgw").write_text("2\n0\n0\n-2\n10\n10\n")
    store("img", url, mode="overwrite")
    Path("img/0.pgw").write_text("3\n0\n0\n-3\n10\n10\n")
    with pytest.raises(ConflictError):
        store("img", url)
    assert store("img", url, mode="overwrite").images.info(0)["transform"][0] == 3


def test_a_table_may_grow_by_rows_of_known_images_but_not_change(url):
    images = [save("a.png"), save("b.png")]
    add_new(table("t", image=images, label=["cat", "dog"], score=[1, 2]), url)
    ds = add_new(table("t", image=["b.png", *images], label=["owl", "cat", "dog"], score=[0.5, 1, 2]), url)
    assert (list(ds.paths), names(ds.labels)) == ([*images, "b.png"], ["cat", "dog", "owl"])
    with pytest.raises(SourceError, match=r"'labels' of a\.png \(line 2 of t\.csv\) has changed"):
        add_new(table("t", image=images, label=["dog", "dog"], score=[1, 2]), url)


def test_an_edited_box_is_noticed(url):
    Path("set/labels").mkdir(parents=True)
    Path("set/classes.txt").write_text("car\n")
    for number in range(2):
        save(f"set/images/{number}.png"), Path(f"set/labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
        assert len(add_new(ts.Yolo("set"), url)) == number + 1
    Path("set/labels/0.txt").write_text("0 0.5 0.5 0.4 0.2\n")
    with pytest.raises(SourceError, match=r"labels/0\.txt\) has changed"):
        add_new(ts.Yolo("set"), url)


def test_a_file_that_moved_to_another_class_is_not_stored_twice(url):
    save("photos/cats/0.png"), save("photos/cats/1.png"), save("photos/dogs/2.png")
    store("photos", url)
    os.rename("photos/cats/1.png", "photos/dogs/1.png")
    with pytest.raises(SourceError, match=r"dogs/1\.png is the file that .* has as 'cats/1\.png'"):
        add_new("photos", url)
    update(ts.open(url)[[1]], {"paths": ["dogs/1.png"], "labels": ["dogs"]})
    assert len(add_new("photos", url)) == 3


def test_another_unicode_form_is_the_same_file_only_if_there_are_not_both(url):
    composed, decomposed = "photos/\u00e9.png", "photos/e\u0301.png"
    save(composed)
    store("photos", url)
    os.rename(composed, decomposed)
    assert len(add_new("photos", url)) == 1
    os.rename(decomposed, composed), save(decomposed)
    assert len(add_new("photos", url)) == len(add_new("photos", url)) == 2


def test_a_class_that_was_renamed_does_not_come_back(url):
    save("photos/cat/0.png"), save("photos/dog/1.png")
    update(store("photos", url), {}, classes={"labels": ["kitten", "dog"]})
    save("photos/cat/2.png")
    with pytest.raises(SourceError, match="class 'cat' under another name"):
        add_new("photos", url)
