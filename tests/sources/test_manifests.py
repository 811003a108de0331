import csv
import gzip
import itertools
import json
import sys

import numpy as np
import pandas as pd
import pytest

from tests.sources.support import levels, paths, png, records, values, write, zipped
from tilestream._ingest.sources import Manifest, open_source
from tilestream.errors import MissingError, SourceError

CLEAN = 'image,label,score,code,text\nimg/a.png,cat,0.5,007,"one, two"\nimg/é.png,dog,1234.25,12, as is \n'
ROWS = [
    {"labels": "cat", "score": 0.5, "code": "007", "text": "one, two", "paths": "img/a.png"},
    {"labels": "dog", "score": 1234.25, "code": "12", "text": " as is ", "paths": "img/é.png"},
]
GERMAN = "image;label;score;code;text\nimg/a.png;cat;0,5;007;one, two\nimg/é.png;dog;1.234,25;12; as is \n"


@pytest.fixture
def table(tmp_path):
    write(tmp_path, "img/a.png", "img/é.png", "img/007.png")

    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        GERMAN,
        GERMAN.replace(";", "\t"),
        "sep=;\n" + GERMAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Images,,,,\nExported today, by me\n\n" + CLEAN,
        "Photos, 2024\n;;;;\n" + GERMAN,
        CLEAN.replace("\n", ",,\n,,,,,,\n\n"),
        CLEAN.replace("img/", ".\\img\\"),
        CLEAN.replace(".png", ""),
        CLEAN.replace("img/", ""),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("image,label", " File Name ,Class").replace("cat", " cat "),
        gzip.compress(CLEAN.encode(), mtime=0),
        GERMAN.encode("cp1252"),
        GERMAN.replace(";", "\t").encode("utf-16"),
    ],
    ids=range(16),
)
def test_spreadsheet_forms_equal_the_clean_one(text, table):
    clean = open_source(table(CLEAN), None).fingerprint
    assert values(table(text)) == ROWS
    assert open_source(table(text), None).fingerprint == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"image,label\nimg/a.png,\x81\n", "line 2 of .* is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-16"),
        ('{"image": "img/a.png"}'.encode("utf-16-le"), "UTF-16"),
        (CLEAN.encode("utf-8-sig") + b"img/\xe9.png\n", "line 4 of .* is not UTF-8"),
        ("image,text\nimg/a.png,é\n".encode() + b"img/a.png,\xe9\n", "line 3 of .* is not UTF-8"),
        ("image,text\nimg/a.png,кошка\n".encode("cp1251"), "line 2 of .* is not UTF-8"),
        ("image,text\nimg/a.png,猫咪\n".encode("gbk"), "line 2 of .* is not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        ("", "no rows"),
        ("image,label\n", "no rows"),
        ("img/a.png,cat\n", "no header"),
        ("image,x,x\nimg/a.png,1,2\n", "2 columns named 'x'"),
        ("image,x\nimg/a.png,0,5\n", "line 2 .*3 cells"),
        ('image,x\nimg/a.png,"open\nimg/é.png,b\n', "stray quote"),
        ("image;x\nimg/a.png;1.234\n", "line 2 .*'1.234'.*ambiguous"),
        ('image,x\nimg/a.png,"1,234"\n', "ambiguous"),
        ("left,right\nimg/a.png,img/a.png\n", r"images=\.\.\..*left.*right"),
        ('{"image": "img/a.png"}\n{oops\n', "line 2 .*JSON"),
    ],
)
def test_what_cannot_be_read_names_the_cause(text, message, table):
    with pytest.raises(SourceError, match=message):
        records(table(text))


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        *itertools.product(["utf-8", "utf-8-sig", "utf-16"], ["café 池胺曹盎", "Ã©", "é charset=cp1252", "\x81±¶"]),
        *itertools.product(["cp1252"], ["é", "5 € ½ ±", "coding: utf-8 ß"]),
    ],
)
def test_rare_words_in_each_encoding(encoding, word, table):
    source = open_source(table(f"image,text\nimg/a.png,{word}\n".encode(encoding)), None)
    assert [record.values["text"] for record in source.records] == [word]
    assert any("as cp1252" in note for note in source.notes) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2"], [1, -2]),
        (["1.234", "1e3"], [1.234, 1000.0]),
        (["1", ""], [1, None]),
        (["+4912", "12"], ["+4912", "12"]),
        (["9" * 30, "1"], ["9" * 30, "1"]),
        (["NA", "2024-01-02"], ["NA", "2024-01-02"]),
        (["x" * 200_000, ""], ["x" * 200_000, ""]),
    ],
    ids=range(7),
)
def test_types_of_cells(cells, expected, table):
    rows = values(table("image,x\n" + "".join(f"img/a.png,{cell}\n" for cell in cells)))
    assert repr([row["x"] for row in rows]) == repr(expected)


@pytest.mark.parametrize("odd", ['"0,5"', "n/a", "(2.5)", "#DIV/0!"])
def test_numbers_that_stay_text_warn(odd, table):
    with pytest.warns(UserWarning, match="'x' is kept as text.*line 4"):
        assert values(table(f"image,x\nimg/a.png,1\nimg/a.png,2\nimg/a.png,{odd}\n"))[0]["x"] == "1"


def test_json_lines_parquet_and_frames(table, tmp_path, monkeypatch):
    rows = [
        {"file_name": "img/a.png", "labels": ["x", "y"], "boxes": [[1, 2, 3, 4]], "code": "007"},
        {"file_name": "img/é.png", "labels": [], "boxes": [], "code": None},
    ]
    expected = [{"paths" if key == "file_name" else key: value for key, value in row.items()} for row in rows]
    frame = pd.DataFrame(rows, index=[5, 3])
    frame.to_parquet(tmp_path / "table.parquet")
    monkeypatch.chdir(tmp_path)
    lines = table("\r\n".join(map(json.dumps, rows)), "table.jsonl")
    for source in (lines, table(json.dumps(rows), "t.json"), "table.parquet", frame, frame.set_index("file_name")):
        assert values(source) == expected
    assert [row["labels"] for row in values(pd.read_parquet("table.parquet"))] == [["x", "y"], []]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SourceError, match="pip install pyarrow"):
        records("table.parquet")


def test_parquet_keeps_float32_vectors_and_may_hold_the_images(tmp_path):
    vector = np.array([0.1, 0.2], np.float32)
    pd.DataFrame({"image": [{"bytes": png(9), "path": "x.png"}], "v": [vector]}).to_parquet(tmp_path / "t.parquet")
    assert levels(tmp_path / "t.parquet") == [9]
    np.testing.assert_array_equal(values(tmp_path / "t.parquet")[0]["v"], vector, strict=True)


def test_forms_of_labels(table):
    path = table("id,tags,a,b,c,labels\n007,x  y,1,0,0.5,k\na,,1,1,2,l\n")

    def labels(**options):
        return [row["labels"] for row in values(Manifest(path, **options))]

    assert labels(labels="tags", label_sep=" ") == [["x", "y"], []]
    assert labels(labels="b") == [0, 1]
    assert labels(labels=["b", "a"]) == [["a"], ["b", "a"]]
    assert open_source(Manifest(path, labels=["b", "a"]), None).classes == ["b", "a"]
    np.testing.assert_array_equal(labels(labels=["a", "c"]), [[1, 0.5], [1, 2]])
    assert values(Manifest(path, labels="a"))[0]["labels_column"] == "k"
    assert "has no label on line 3" in records(Manifest(path, labels="tags"))[1].problem
    with pytest.raises(SourceError, match=r"labels='tag' is not a column.*'tags'"):
        labels(labels="tag")


def test_a_zip_as_root_with_masks(table, tmp_path):
    root = zipped(tmp_path / "a.zip", "data/train/1.png", "data/ann/1.png", "data/test/1.png")
    manifest = Manifest(table("id,mask\ntrain/1,ann/1.png\n"), root=root)
    assert paths(manifest) == ["data/train/1.png"] and levels(manifest, field="masks") == [1]
    assert "could be" in records(Manifest(table("id\n1\n"), root=root))[0].problem
    assert levels(Manifest(pd.DataFrame({"id": [1]}), root=f"{root}/data/test")) == [2]


def test_a_missing_file_is_not_replaced_by_a_namesake(table, tmp_path):
    write(tmp_path, "top.png")
    good, missing, absolute = records(table(f"image\ntop.png\na.png\n{tmp_path}/img/007\n"))
    assert good.problem is absolute.problem is None
    assert "a.png does not exist; it is named on line 3" in missing.problem


def test_values_change_the_fingerprint(table):
    assert (
        open_source(table(CLEAN), None).fingerprint != open_source(table(CLEAN.replace("0.5", "0.6")), None).fingerprint
    )


def test_arguments_are_checked(table):
    for options in ({"images": 0}, {"labels": []}, {"label_sep": ""}, {"root": 3}):
        with pytest.raises(TypeError, match=next(iter(options))):
            Manifest("a.csv", **options)
    with pytest.raises(TypeError, match="table"):
        Manifest([1])
    with pytest.raises(MissingError, match="root 'nowhere'"):
        records(Manifest(table(CLEAN), root="nowhere"))
    with pytest.raises(MissingError, match=r"nothing\.csv"):
        records("nothing.csv")


def test_a_guessed_encoding_is_noted(table):
    assert "cp1252" in open_source(table(CLEAN.encode("cp1252")), None).notes[0]


def test_a_long_cell_leaves_the_limit_of_the_csv_module_alone(table):
    limit = csv.field_size_limit()
    assert values(table(f"image,rle\nimg/a.png,{'x' * (limit + 1)}\n"))[0]["rle"] == "x" * (limit + 1)
    assert csv.field_size_limit() == limit
