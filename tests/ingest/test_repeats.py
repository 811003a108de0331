"""A call counts as done already only if the store holds the same content."""

import os

import fsspec
import numpy as np
import pandas as pd
import pytest

import tilestream as ts
from tests.ingest.support import Inline, arrays, assert_images, assert_same_dataset, folder_of, ingest, noise, save
from tilestream._ingest.sources.items import hold_image
from tilestream.errors import ConflictError


def objects(*values):
    array = np.empty(len(values), object)
    array[:] = values
    return array


@pytest.mark.parametrize("form", ["frame", "list"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.ones(4, "f8"), np.ones(4, "f2")),
        (np.ones(4, "i8"), np.ones(4, "u1")),
        ([np.ones(2, "f8")], [np.ones(2, "f4")]),
        (np.ones((0, 4)), np.ones((0, 5))),
        (b"x", "b'x'"),
        (objects(np.zeros(2000), np.zeros(1)), objects(np.eye(1, 2000, 900)[0], np.zeros(1))),
    ],
)
def test_values_that_print_alike_are_told_apart(first, second, form, tmp_path, store):
    path = str(save(tmp_path / "0.png", noise(0, 8, 8)))

    def source(value):
        return (
            pd.DataFrame({"image": [path], "v": objects(value, None)[:1]})
            if form == "frame"
            else [{"images": path, "v": value}]
        )

    ingest(source(first), store, mode="overwrite")
    with pytest.raises(ConflictError):
        ingest(source(second), store)
    assert_same_dataset(ingest(source(second), store, mode="overwrite"), ingest(source(second), tmp_path / "fresh"))


def test_a_columns_own_dtype_counts(tmp_path, store):
    path = str(save(tmp_path / "0.png", noise(0, 8, 8)))
    for dtype in ("f8", "f4", "i2", "i8"):
        assert (
            ingest(pd.DataFrame({"image": [path], "v": np.ones(1, dtype)}), store, mode="overwrite").v[:].dtype == dtype
        )


def test_the_error_for_a_folder_that_has_grown_suggests_no_append(tmp_path, store):
    ingest(folder_of(tmp_path / "in", arrays(2)), store)
    with pytest.raises(ConflictError, match="overwrite") as caught:
        ingest(folder_of(tmp_path / "in", arrays(3)), store)
    assert "append" not in str(caught.value).replace(str(store), "")


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("how", ["hashed", "by its time", "read by window"])
def test_a_file_that_is_edited_during_the_ingest_stops_it(how, on_error, tmp_path, store, monkeypatch):
    if how == "by its time":
        monkeypatch.setattr("tilestream._ingest.sources.fingerprint.CONTENT_BYTES", 0)
    if how == "read by window":
        monkeypatch.setattr("tilestream._ingest.readers.dispatch._READ_AT_ONCE", 0)
        monkeypatch.setattr("tilestream._ingest.readers.files._BLOCK", 64)
    path = save(tmp_path / "in/0.tif", noise(0, 20, 24, 3))
    os.utime(path, (1, 1))
    with pytest.raises(ConflictError, match=r"0\.tif changed during the ingest"):
        ingest(path.parent, store, on_error=on_error, executor=Inline(lambda _: save(path, noise(1, 20, 24, 3))))
    os.utime(save(path, noise(0, 20, 24, 3)), (1, 1))
    assert_images(ingest(path.parent, store, on_error=on_error).images, arrays(1))


def test_an_object_that_is_replaced_during_the_ingest_stops_it(s3, tmp_path, store):
    bucket = fsspec.filesystem("s3", **s3.options)
    first, second = (save(tmp_path / "a.bmp", image).read_bytes() for image in arrays(2))
    bucket.pipe(f"{s3.url}/a.bmp", first)
    replacing = Inline(lambda _: bucket.pipe(f"{s3.url}/a.bmp", second))
    with pytest.raises(ConflictError, match="changed during the ingest"):
        ingest(s3.url, store, storage_options=s3.options, executor=replacing)
    assert_images(ingest(s3.url, store, storage_options=s3.options).images, arrays(1, 1))


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_file_system_whose_listing_spells_times_differently(chain, tmp_path, store):
    memory, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    first, second = (save(tmp_path / "a.bmp", image).read_bytes() for image in arrays(2))
    memory.pipe(f"{folder}/a.bmp", first)
    try:
        assert_images(ingest(chain + folder, store).images, arrays(1))
        replacing = Inline(lambda _: memory.pipe(f"{folder}/a.bmp", second))
        with pytest.raises(ConflictError, match="changed during the ingest"):
            ingest(chain + folder, tmp_path / "other", executor=replacing)
    finally:
        memory.rm(folder, recursive=True)


def test_a_large_array_of_many_bands_keeps_the_fingerprint_of_the_first_release():
    image = np.broadcast_to(np.arange(420 * 420, dtype=np.uint32).astype(np.uint8).reshape(420, 420), (100, 420, 420))
    assert hold_image(image, "item 0", None, reused=False)[2].hex() == "10b1fc04cbd6de8c483dbc9af7829e232d72c1e8"


def test_a_generator_may_reuse_or_delete_its_file(tmp_path, store):
    def frames():
        for image in arrays(9):
            yield save(tmp_path / "frame.png", image)
        (tmp_path / "frame.png").unlink()

    assert_images(ingest(frames(), store).images, arrays(9))


BIG = 2**53 + 1


@pytest.mark.parametrize("join", ["append", "concat", "one ingest"])
@pytest.mark.parametrize(
    "values", [(BIG, 0.5), (np.uint64(2**63 + 1), -1), ([BIG], [0.5]), (np.array([BIG]), np.array([0.5])), (BIG, 1j)]
)
def test_a_large_integer_keeps_its_value_beside_other_numbers(values, join, tmp_path, store):
    items = [{"images": image, "v": value} for image, value in zip(arrays(2), values, strict=True)]
    if join == "one ingest" and values[1] == 1j:
        with pytest.raises(ts.errors.SourceError, match="'v' cannot be stored"):
            ingest(items, store)
        return
    dataset = ingest(items if join == "one ingest" else items[:1], store)
    if join != "one ingest":
        second = ingest(items[1:], store if join == "append" else tmp_path / "other", mode="append")
        dataset = second if join == "append" else ts.concat([dataset, second])
    assert [np.asarray(value).tolist() for value in dataset.v] == [np.asarray(value).tolist() for value in values]


def test_small_integers_still_share_an_array_with_floats(store):
    ingest([{"images": arrays(1)[0], "v": 3, "pair": [BIG, 0.5]}], store)
    dataset = ingest([{"images": arrays(1)[0], "v": 0.5, "pair": [1, 2]}], store, mode="append")
    np.testing.assert_array_equal(dataset.v[:], np.array([3, 0.5]), strict=True)
    assert dataset.pair[0] == [BIG, 0.5]
