import json
import re

import numpy as np
import pytest
import zarr

import tilestream as ts
from tests.support.pictures import jpeg, noise, photo, reference, same, store
from tilestream._format import chunks
from tilestream._storage import open_store
from tilestream.errors import CorruptError, MissingError, TilestreamError


def everything(url, options=None):
    ds = ts.open(url, storage_options=options)
    return list(ds), ds.skipped


@pytest.fixture
def root(tmp_path):
    images = [jpeg(photo(70, 90), subsampling=2), noise(40, 50, 3), np.zeros((40, 50, 3), np.uint8)]
    items = [{"images": image, "labels": "ab"[i % 2], "note": f"n{i}"} for i, image in enumerate(images)]
    store(items, tmp_path / "store", tile=32)
    return tmp_path / "store"


def data_files(root):
    return sorted(root.glob("*/*/c.*"))


def test_a_flipped_bit_in_any_object_raises_and_names_it(root):
    rng = np.random.default_rng(0)
    for path in [*data_files(root), root / "zarr.json"]:
        original = path.read_bytes()
        start = original.index(b'"generation"') if path.name == "zarr.json" else 0
        for at in [start, len(original) - 1, *rng.integers(start, len(original), 8)]:
            damaged = bytearray(original)
            damaged[at] ^= 1 << rng.integers(5)
            path.write_bytes(damaged)
            with pytest.raises(CorruptError, match=re.escape(str(path.relative_to(root)))):
                everything(root)
                ts.open(root).verify(progress=False)
        path.write_bytes(original)


@pytest.mark.parametrize("keep", [None, 0, 0.9])
def test_a_lost_or_shortened_object_raises_and_names_it(root, keep):
    for path in data_files(root):
        original = path.read_bytes()
        path.unlink() if keep is None else path.write_bytes(original[: int(keep * len(original))])
        with pytest.raises((MissingError, CorruptError), match=re.escape(str(path.relative_to(root)))):
            everything(root)
            ts.open(root).verify(progress=False)
        path.write_bytes(original)


def test_a_black_image_reads_and_a_lost_shard_does_not_pass_for_one(place):
    ds = store([np.zeros((300, 300, 3), np.uint8)], place)
    assert ds.images[0].shape == (300, 300, 3) and not ds.images[0].any()
    objects = open_store(place.url, place.options)
    (folder,) = (name for name in objects.children() if name.startswith("tiles"))
    objects.delete_tree(folder)
    for dataset in (ds, ts.open(place.url, storage_options=place.options)):
        with pytest.raises(MissingError, match=folder):
            dataset.images[0, :4, :4]


def test_damage_on_the_wire_is_fetched_again(s3):
    pixels = noise(200, 200, 3)
    ds = store([pixels], s3)
    ds.images[0, :1, :1]
    s3.proxy.fail("corrupt", times=1, method="GET")
    assert np.array_equal(ds.images[0], pixels)


def test_only_the_touched_tiles_are_decoded(tmp_path):
    file = jpeg(photo(600, 600))
    ds = store([file], tmp_path / "store", overviews=False)
    (shard,) = tmp_path.glob("store/tiles-*/*/c.*")
    shard.write_bytes(shard.read_bytes()[:-50] + bytes(50))
    assert np.array_equal(ds.images[0, :511, :], reference(file)[:511])
    with pytest.raises(CorruptError):
        ds.images[0, -1, -1]


def test_mutated_shards_give_clean_errors_or_the_right_pixels(root, fuzz_rounds):
    rng = np.random.default_rng(0)
    expected, files = everything(root), data_files(root)
    for _ in range(fuzz_rounds // 15):
        path = files[rng.integers(len(files))]
        original = path.read_bytes()
        at, size = rng.integers(len(original)), rng.integers(1, 9)
        path.write_bytes(original[:at] + rng.bytes(rng.choice([0, size, 2 * size])) + original[at + size :])
        try:
            assert same(everything(root), expected)
        except TilestreamError as error:
            assert path.name in str(error)
        path.write_bytes(original)


def test_nonsense_behind_a_good_checksum_is_still_a_clean_error(root, fuzz_rounds):
    rng = np.random.default_rng(0)
    parts = json.loads((root / "zarr.json").read_text())["attributes"]["tilestream"]["fields"][0]
    shapes, refused = ts.open(root).images.shapes, 0
    for part in parts["images"]["parts"]:
        (path,) = (root / part["path"]).glob("c.*")
        original = path.read_bytes()
        entries = part["shard_rows"] * part["shard_tiles"] ** 2
        spans = [
            (0, 16 * entries + 4),
            *(row for row in np.frombuffer(original, "<i8", 2 * entries).reshape(-1, 2) if row[0] > 0),
        ]
        for _ in range(fuzz_rounds // 20):
            start, length = spans[rng.integers(len(spans))]
            chunk = bytearray(original[start : start + length - 4])
            chunk[rng.integers(min(len(chunk), rng.choice([12, 48, 10_000])))] = rng.integers(256)
            path.write_bytes(original[:start] + chunks.seal(bytes(chunk)) + original[start + length :])
            try:
                assert [image.shape for image in ts.open(root).images] == list(map(tuple, shapes))
            except CorruptError:
                refused += 1
        path.write_bytes(original)
    assert refused > 10


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("count", 10**15, "limits of 0 to 4,294,967,295"),
        ("tile", 10**9, "limits of 16 to 1,024"),
        ("channels", 10**6, "limits of 1 to 4,096"),
        ("shard_rows", 60_000, "limits of 1 to 65,536"),
        ("chunk_rows", 10**9, "limits of 1 to 1,073,741,824"),
        ("largest", [10**9, 5], "limits of 1 to 1,000,000"),
        ("path", "../../elsewhere", "path"),
        ("dtype", "object", "unknown dtype"),
        ("version", 4, "upgrade tilestream"),
        ("role", "sound", "upgrade tilestream"),
        ("runs", [[0, 1, 3]], "limits of 1 to 2"),
        ("runs", [[5, 0, 3]], "piece of 5"),
        ("fields", 7, "malformed"),
    ],
)
def test_absurd_metadata_is_refused_against_a_stated_limit(root, key, value, message):
    text = (root / "zarr.json").read_text()
    document = json.loads(text, object_hook=lambda found: {**found, key: value} if key in found else found)
    (root / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(CorruptError, match=message):
        ts.open(root)


def test_a_bare_zarr_group_is_no_dataset(tmp_path):
    zarr.open_group(tmp_path / "store", mode="a")
    for url in (tmp_path / "store", tmp_path / "nothing"):
        with pytest.raises(FileNotFoundError, match="no tilestream dataset"):
            ts.open(url)
