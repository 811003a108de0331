"""Arrays whose bands come first, and arrays in .npy files, from source to store."""

import io
import zipfile

import numpy as np
import pytest
import torch
import zarr

import tilestream as ts
from tests.decoding.support import assert_same, encoded, noise, read
from tests.sources.support import records
from tilestream._ingest.readers import dispatch
from tilestream._ingest.sources import items
from tilestream.errors import SourceError

IDS = noise(24, 30, dtype="int32")


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("img", "ann"):
        (tmp_path / folder).mkdir()
    (tmp_path / "img/a.png").write_bytes(encoded(noise(24, 30, 3), "PNG"))
    np.save("ann/a.npy", IDS)


def ingest(source, **options):
    return ts.ingest(source, "store", progress=False, **options)


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["list", "stack", "memmap", "zarr", "zarr items", "files"])
def test_bands_first_arrays_are_turned(kind, large, monkeypatch):
    stack = noise(2, 13, 40, 50, dtype="uint16")
    for name, array in (("all", stack), ("0", stack[0]), ("1", stack[1])):
        np.save(name, array)
    source = {
        "list": lambda: list(stack),
        "stack": lambda: stack,
        "memmap": lambda: np.load("all.npy", mmap_mode="r"),
        "zarr": lambda: zarr.create_array("a.zarr", data=stack),
        "zarr items": lambda: [zarr.create_array(f"{n}.zarr", data=stack[n]) for n in range(2)],
        "files": lambda: ["0.npy", "1.npy"],
    }[kind]()
    if large:
        monkeypatch.setattr(items, "LARGE", 3000)
        monkeypatch.setattr(dispatch, "_READ_AT_ONCE", 3000)
    with pytest.warns(UserWarning, match=r"\(13, 40, 50\) is read as \(bands, height, width\)"):
        dataset = ingest(source)
    for index in range(2):
        assert_same(dataset.images[index], np.moveaxis(stack[index], 0, 2))


def test_a_later_item_may_be_bands_first_and_wider_than_the_limit_on_bands():
    wide = noise(3, 20, 5000)
    np.save("wide.npy", wide)
    with pytest.warns(UserWarning, match="moveaxis"):
        dataset = ingest([noise(20, 20, 3), np.load("wide.npy", mmap_mode="r")])
    assert_same(dataset.images[1], np.moveaxis(wide, 0, 2))


@pytest.mark.parametrize("shape", [(200, 64, 64), (8, 900, 100), (12, 16, 16), (3, 8, 8)])
def test_a_doubtful_order_is_refused(shape):
    with pytest.raises(SourceError, match=f"channels={shape[0]} if they come first, or channels={shape[2]}"):
        read(noise(*shape))


@pytest.mark.filterwarnings("error")
def test_channels_settles_the_order():
    for array in (noise(13, 64, 64), noise(200, 64, 64), noise(3, 16, 16), noise(12, 16, 16)):
        assert_same(read(array, channels=array.shape[2]), array)
        assert_same(read(array, channels=len(array)), np.moveaxis(array, 0, 2))
    for shape in ((3, 900, 3), (2, 900, 13), (9, 9, 200), (145, 145, 200), (64, 48, 31)):
        assert_same(read(noise(*shape)), noise(*shape))


def test_a_small_bands_first_array_is_turned():
    array = noise(3, 16, 16)
    with pytest.warns(UserWarning, match=r"\(3, 16, 16\) is read as \(bands, height, width\)"):
        assert_same(ingest([array]).images[0], np.moveaxis(array, 0, 2))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("shape", [(32, 8, 32), (16, 3, 16), (64, 200, 64), (13, 40, 50), (8, 8, 32)])
def test_a_tensor_is_turned_once(shape, large, monkeypatch):
    if large:
        monkeypatch.setattr(items, "LARGE", 3000)
    array = noise(*shape)
    assert_same(ingest([torch.from_numpy(array)]).images[0], np.moveaxis(array, 0, 2))


def test_a_tensor_that_looks_channels_last_is_refused():
    array = noise(40, 50, 13)
    held = records([torch.from_numpy(array)])[0].images["images"]
    with pytest.raises(SourceError, match=r"\(40, 50, 13\).*channels=40.*permute"):
        read(held)
    assert_same(read(held, channels=40), np.moveaxis(array, 0, 2))


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("named", [False, True])
def test_a_mask_with_a_leading_axis(form, named):
    image, mask = form(noise(5, 24, 30)), form(IDS[None])
    dataset = ingest([{"images": image, "masks": mask} if named else (image, mask)], channels=5)
    np.testing.assert_array_equal(dataset.masks[0].reshape(IDS.shape), IDS, strict=True)


@pytest.mark.parametrize("form", ["folder", "zip", "function", "manifest", "manifest by stem", "dict", "tuple"])
def test_masks_in_npy_files(form, tmp_path):
    (tmp_path / "m.csv").write_text("image,mask\nimg/a.png,ann/a.npy\n")
    (tmp_path / "stems.csv").write_text("image,mask\nimg/a,ann/a\n")
    with zipfile.ZipFile("ann.zip", "w") as archive:
        archive.write("ann/a.npy")
    source = {
        "folder": {"images": "img", "masks": "ann"},
        "zip": {"images": "img", "masks": "ann.zip"},
        "function": {"images": "img", "masks": lambda path: "ann/a.npy"},
        "manifest": "m.csv",
        "manifest by stem": ts.Manifest("stems.csv", masks="mask"),
        "dict": [{"images": "img/a.png", "masks": "ann/a.npy"}],
        "tuple": [("img/a.png", "ann/a.npy")],
    }[form]
    np.testing.assert_array_equal(ingest(source).masks[0].reshape(IDS.shape), IDS, strict=True)


def test_a_picture_wins_over_an_array_and_other_kinds_are_named(tmp_path):
    (tmp_path / "ann/a.png").write_bytes(encoded(noise(24, 30), "PNG"))
    assert records({"images": "img", "masks": "ann"})[0].images["masks"].name == "ann/a.png"
    (tmp_path / "ann/a.png").unlink()
    (tmp_path / "ann/a.npy").rename(tmp_path / "ann/a.npz")
    assert "ann/a.npz has its stem" in records({"images": "img", "masks": "ann"})[0].problem


def test_any_layout_of_npy():
    for array in (np.asfortranarray(IDS), IDS.astype(">i4"), IDS[None], IDS[:, :, None]):
        assert_same(read(npy(array), mask=True), IDS)


@pytest.mark.parametrize(
    ("data", "message"),
    [(npy(np.array([[{}]])), "pickled"), (npy(IDS)[:-1], "truncated"), (npy(IDS[0]), r"shape \(30,\)")],
    ids=["objects", "truncated", "vector"],
)
def test_bad_npy_files(data, message):
    with pytest.raises(SourceError, match=f"item 7.*{message}"):
        read(data, mask=True)
