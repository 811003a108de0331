import pytest

from tests.sources.support import levels, records, values, write, zipped
from tilestream._ingest.sources import open_source


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_images_masks_and_captions(tmp_path):
    write(tmp_path, "img/a/1.jpg", "img/b/2.v2.jpg", "ann/2.v2.png", "ann/1.png", "ann/spare.png")
    (tmp_path / "txt/a").mkdir(parents=True)
    (tmp_path / "txt/a/1.txt").write_bytes("\ufeff un café \r\n".encode())
    (tmp_path / "txt/2.v2.txt").write_text("two\nlines")
    source = {"masks": "ann", "images": tmp_path / "img", "captions": "txt/"}
    assert values(source) == [
        {"labels": "a", "paths": "a/1.jpg", "captions": " un café "},
        {"labels": "b", "paths": "b/2.v2.jpg", "captions": "two\nlines"},
    ]
    assert list(records(source)[0].images) == ["images", "masks"]
    assert levels(source, field="masks") == [3, 2]
    before = open_source(source, None)
    assert [name for name, _ in before.skipped] == ["ann/spare.png"]
    (tmp_path / "txt/2.v2.txt").write_text("two\nlinez")
    assert open_source(source, None).fingerprint != before.fingerprint


def test_one_folder_for_everything(tmp_path):
    write(tmp_path, "d/1.jpg", "d/1.png")
    (tmp_path / "d/1.jpg.txt").write_text("one")
    source = {"images": "d/*.jpg", "masks": "d", "captions": "d/*.txt"}
    assert values(source) == [{"paths": "1.jpg", "captions": "one"}]
    assert levels(source, field="masks") == [1]


def test_sub_folders_tell_equal_stems_apart(tmp_path):
    write(tmp_path, "img/a/1.png", "img/b/1.png", "ann/b/1.png", "ann/a/1.png")
    assert levels({"images": "img", "masks": "ann"}, field="masks") == [3, 2]
    (tmp_path / "ann/b/1.png").unlink()
    first, second = records({"images": "img", "masks": "ann"})
    assert first.problem is None and "img/b/1.png has no partner" in second.problem and "ann/b/1.*" in second.problem


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["img/1.png", "ann/1.png", "ann/1.tif"], ["img/1.png", "ann/1.png", "ann/1.tif"]),
        (["img/a/1.png", "img/b/1.png", "ann/1.png"], ["img/a/1.png", "ann/1.png"]),
        (["img/1.png", "ann/1_mask.png"], ["img/1.png", "1_mask.png", "function"]),
    ],
)
def test_an_ambiguous_or_missing_partner_names_the_files(files, names, tmp_path):
    write(tmp_path, *files)
    problem = records({"images": "img", "masks": "ann"})[0].problem
    assert all(name in problem for name in names)


def test_a_function_finds_partners_also_in_a_zip(tmp_path):
    zipped(tmp_path / "a.zip", "lr/1x4.png", "lr/2x4.png", "hr/1.png")
    source = {"lr": "a.zip/lr", "hr": lambda path: path.replace("/lr/", "/hr/").replace("x4", "")}
    first, second = records(source)
    assert list(first.images) == ["lr", "hr"] and first.images["hr"].name == "a.zip/hr/1.png"
    assert "a.zip/lr/2x4.png" in second.problem and "a.zip/hr/2.png" in second.problem


def test_text_that_does_not_fit(tmp_path):
    write(tmp_path, "d/1.png", "d/2.png", "d/3.png")
    for stem, text in enumerate([b"cat\n", b"caf\xe9", b"0 0.5 0.5 0.1 0.1\n"], 1):
        (tmp_path / f"d/{stem}.txt").write_bytes(text)
    good, latin, boxes = records({"images": "d", "labels": "d"})
    assert good.values["labels"] == "cat" and "not UTF-8" in latin.problem and "not one class name" in boxes.problem
    with pytest.raises(TypeError, match=r"source\['masks'\]"):
        records({"images": "d", "masks": 3})
