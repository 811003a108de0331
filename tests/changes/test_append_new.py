import pytest

import tilestream as ts
from tests.changes.support import label_names, objects, update
from tests.ingest.support import Inline, arrays, assert_images, save
from tests.support.pictures import store
from tilestream._cli import main
from tilestream.errors import SourceError

NAMES = ["cats/0.png", "dogs/1.png", "cats/2.png", "birds/3.png"]


def grow(folder, count):
    return [save(folder / name, pixels) for name, pixels in zip(NAMES, arrays(count), strict=False)]


@pytest.mark.parametrize("form", ["folder", "list", "generator", "manifest", "view", "command"])
def test_only_new_files_are_added_and_fixes_stay(form, url, tmp_path):
    folder = tmp_path / "photos"

    def add(count):
        paths = grow(folder, count)
        if form == "command":
            assert main(["ingest", str(folder), str(url), "--mode", "append_new", "-q"]) == 0
            return ts.open(url)
        (folder / "all.csv").write_text("\n".join(["image,label", *(f"{n},{n[:-6]}" for n in NAMES[:count])]))
        sources = {
            "folder": lambda: folder,
            "list": lambda: [(path, path.parent.name) for path in paths],
            "generator": lambda: ((path, path.parent.name) for path in paths),
            "manifest": lambda: folder / "all.csv",
            "view": lambda: store(folder, tmp_path / "all", mode="overwrite"),
        }
        return store(sources[form](), url, mode="append_new")

    update(add(2)[[0]], {"labels": ["dogs"]})
    ds = add(4)
    order = [next(i for i, name in enumerate(NAMES) if path.endswith(name)) for path in ds.paths]
    assert_images(ds.images, [arrays(4)[i] for i in order])
    assert dict(zip(order, label_names(ds), strict=True)) == {0: "dogs", 1: "dogs", 2: "cats", 3: "birds"}
    before = objects(url)
    assert len(add(4)) == 4 and objects(url) == before


def test_a_skipped_file_is_tried_again_and_listed_once(url, tmp_path):
    grow(folder := tmp_path / "photos", 2)
    (folder / "cats/2.png").write_bytes(b"broken")
    for _ in range(2):
        assert store(folder, url, mode="append_new", on_error="skip").skipped == ["cats/2.png"]
    grow(folder, 3)
    ds = store(folder, url, mode="append_new", executor=(executor := Inline()))
    assert (len(ds), ds.skipped, executor.jobs) == (3, [], 1)


def test_the_same_files_by_other_paths_are_not_stored_twice(url, tmp_path):
    paths = grow(tmp_path / "photos", 2)
    store(tmp_path / "photos", url)
    with pytest.raises(SourceError, match=r"may be the file that it has as '(cats/0|dogs/1).png'"):
        store([(path, path.parent.name) for path in paths], url, mode="append_new")
    spelled = [{"images": paths[0], "labels": "cats", "paths": ".\\cats\\0.png"}]
    assert len(store(spelled, url, mode="append_new")) == 2


def test_both_sides_need_paths(url, tmp_path):
    store(arrays(1), url)
    with pytest.raises(ValueError, match="field 'paths'"):
        store(grow(tmp_path, 1), url, mode="append_new")
    store(grow(tmp_path, 1), url, mode="overwrite")
    with pytest.raises(SourceError, match="item 0 has none"):
        store(arrays(1), url, mode="append_new")
