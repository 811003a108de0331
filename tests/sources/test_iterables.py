import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

from tests.decoding.support import encoded, noise
from tests.sources.support import levels, pixels, png, records, values, write
from tilestream._ingest.sources import items, open_source
from tilestream.errors import SourceError

IMAGE = noise(20, 30, 3)


def test_every_kind_of_item(tmp_path):
    data = encoded(IMAGE, "PNG")
    (tmp_path / "a.png").write_bytes(data)
    tensor = torch.from_numpy(IMAGE)
    kinds = [IMAGE, tensor.permute(2, 0, 1), tensor, Image.fromarray(IMAGE), data, bytearray(data), tmp_path / "a.png"]
    kinds += [{"bytes": data, "path": "x.png"}, {"bytes": None, "path": str(tmp_path / "a.png")}]
    source = open_source(kinds, None)
    assert (source.count, source.fingerprint) == (len(kinds), None)
    for record in source.records:
        assert record.digest and record.weight
        np.testing.assert_array_equal(pixels(pickle.loads(pickle.dumps(record))), IMAGE)


def test_a_generator_may_reuse_and_close_what_it_yields():
    def generate():
        buffer, boxes = np.zeros((4, 4), np.uint8), [[0]]
        for level in range(3):
            buffer[:] = boxes[0][0] = level
            image = Image.new("L", (4, 4), level)
            yield {"images": buffer, "other": image, "boxes": boxes, "vector": buffer[0]}
            image.close()

    for level, record in enumerate(records(generate())):
        assert pixels(record).max() == pixels(record, "other").max() == record.values["vector"][0] == level
        assert record.values["boxes"] == [[level]]


def test_digests_tell_images_apart():
    flat = np.zeros((2, 8), np.uint8)
    palettes = [Image.new("P", (2, 2), colour) for colour in ("red", "blue")]
    different = [flat, flat + 1, flat.reshape(4, 4), flat.view(np.int8), *palettes, png(1), png(2)]
    digests = [record.digest for record in records(different)]
    assert len(set(digests)) == len(different)
    assert digests == [record.digest for record in records(iter(different))]


def test_only_an_unmodified_jpeg_is_stored_from_its_file(tmp_path):
    data = encoded(IMAGE, "JPEG")
    (tmp_path / "a.jpg").write_bytes(data)

    def held(change, file=tmp_path / "a.jpg"):
        with Image.open(file) as image:
            change(image)
            (record,) = records([image])
            np.testing.assert_array_equal(pixels(record), np.atleast_3d(image))
        return record.images["images"]

    assert held(lambda image: None) == held(lambda image: image.load()) == data
    assert held(lambda image: None, io.BytesIO(data)) == data
    assert held(lambda image: image.putpixel((0, 0), (1, 2, 3))) != data
    assert held(lambda image: image.draft("L", None)) != data
    assert held(lambda image: image.thumbnail((8, 8))) != data


def test_eps_is_not_rendered():
    with Image.open(io.BytesIO(encoded(IMAGE, "EPS"))) as image:
        assert "another program" in records([image])[0].problem


def test_dicts_tell_images_from_other_arrays():
    others = {
        "boxes": np.zeros((20, 4)),
        "keypoints": np.zeros((2, 17, 3)),
        "embedding": np.zeros(30),
        "num_images": 1,
        "file": "a.png",
        "meta": {"a": [1, None]},
    }
    layers = {
        "mask": IMAGE[:, :, 0],
        "depth": np.zeros((20, 30)),
        "small": IMAGE[:10, :15],
        "pil": Image.new("L", (2, 2)),
    }
    (record,) = records([{**layers, **others, "label": torch.tensor(3), "img": IMAGE}])
    assert next(iter(record.images)) == "images" and set(record.images) == {"images", "masks", "depth", "small", "pil"}
    np.testing.assert_equal(record.values, others | {"labels": 3})


@pytest.mark.parametrize(
    ("item", "images", "others"),
    [
        ((IMAGE, 1), ["images"], ["labels"]),
        ([IMAGE, np.zeros(3)], ["images"], ["labels"]),
        ((IMAGE, IMAGE[:, :, 0], "cat"), ["images", "masks"], ["labels"]),
        ((png(), Image.new("P", (4, 3))), ["images", "masks"], []),
        ((IMAGE, np.zeros((3, 4))), ["images"], ["targets"]),
        ((IMAGE, [{"bbox": [1, 2]}]), ["images"], ["targets"]),
        ((IMAGE, {"boxes": np.zeros((3, 4))}), ["images"], ["boxes"]),
        ({"image": IMAGE, "label": Image.new("L", (30, 20))}, ["images", "masks"], []),
        ({"lr": IMAGE / 2, "hr": noise(40, 60, 3) / 2, "boxes": np.zeros((1, 4))}, ["lr", "hr"], ["boxes"]),
        ({"jpg": png(), "txt": "a"}, ["jpg"], ["txt"]),
    ],
)
def test_field_names(item, images, others):
    (record,) = records([item])
    assert (list(record.images), list(record.values), record.problem) == (images, others, None)


def test_later_items_that_differ_are_problems(tmp_path):
    found = records([{"image": IMAGE}, {"label": 1}, {"image": None}, {"image": tmp_path / "gone.png"}])
    for record, words in zip(found[1:], ["item 1 has no 'images'", "item 2 is NoneType", "gone.png"], strict=True):
        assert words in record.problem


def test_a_map_style_dataset_and_its_classes():
    class Squares:
        classes = ("crane", "cat", "crane")

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return Image.new("L", (2, 2), index), index

    assert values(Squares()) == [{"labels": 0}, {"labels": 1}, {"labels": 2}]
    assert open_source(torch.utils.data.Subset(Squares(), [1]), None).classes == ["crane", "cat", "crane (2)"]


def test_hugging_face_class_names():
    class Rows(list):
        features = {"label": SimpleNamespace(names=["cat", "dog"])}  # noqa: RUF012

    assert open_source(Rows([{"image": {"bytes": png(), "path": None}, "label": 1}]), None).classes == ["cat", "dog"]


def test_a_generator_of_paths_and_a_dict_of_columns(tmp_path):
    assert values(write(tmp_path, "a.png").glob("*.png")) == [{"paths": str(tmp_path / "a.png")}]
    assert values({"images": noise(2, 5, 5), "labels": np.array([4, 5])}) == [{"labels": 4}, {"labels": 5}]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["array", "tensor", "memmap", "zarr"])
def test_stacks(kind, large, tmp_path, monkeypatch):
    stack = noise(3, 40, 50, 3)
    np.save(tmp_path / "a.npy", stack)
    source = {
        "array": lambda: stack,
        "tensor": lambda: torch.from_numpy(stack).permute(0, 3, 1, 2),
        "memmap": lambda: np.load(tmp_path / "a.npy", mmap_mode="r"),
        "zarr": lambda: zarr.create_array(tmp_path / "a.zarr", data=stack),
    }[kind]()
    if large:
        monkeypatch.setattr(items, "LARGE", 3000)
    found = records(source)
    np.testing.assert_array_equal([pixels(record) for record in found], stack)
    assert len({record.digest for record in found}) == 3
    if large and kind in ("memmap", "zarr"):
        assert len(pickle.dumps(found[0])) < stack[0].nbytes


def test_a_large_item_is_only_read_by_window(monkeypatch):
    class Sliceable:
        shape, dtype = (100, 100), np.dtype("uint8")

        def __getitem__(self, window):
            part = np.ones(self.shape, self.dtype)[window]
            assert part.size <= 1024
            return part

    monkeypatch.setattr(items, "LARGE", 1024)
    (record,) = records([Sliceable()])
    assert isinstance(record.images["images"], Sliceable) and record.weight == 10_000


def test_channels_first_arrays_warn():
    with pytest.warns(UserWarning, match="moveaxis"):
        levels([noise(3, 32, 32)])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], SourceError, "source is empty"),
        (iter([]), SourceError, "only once"),
        ({}, SourceError, "empty dict"),
        (IMAGE, SourceError, r"\[image\]"),
        ([{"a": 1}], SourceError, "no image among its keys"),
        ({"images": [IMAGE], "labels": [1, 2]}, SourceError, "equally long"),
        (7, TypeError, "not int"),
    ],
)
def test_sources_that_are_refused(source, error, message):
    with pytest.raises(error, match=message):
        records(source)
