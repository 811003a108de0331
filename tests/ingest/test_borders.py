"""Random sets that cross the format's borders read back whole: tile, shard, size class, job, table chunk, segment."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import tilestream as ts
from tests.ingest.support import Inline, Stop, assert_images, assert_no_garbage, ingest, noise, stopping_at
from tests.support.pictures import jpeg, photo, psnr, reference
from tests.support.rounds import FUZZ_ROUNDS
from tilestream._format.part import Content, choose_tiling, design_part, size_class
from tilestream._ingest.write import worker
from tilestream._ingest.write.tiles import encode
from tilestream.errors import MissingError, StorageError

# Dtype, channels and the longest side. Shards of many bands are only 512 or 1,024 pixels wide.
KINDS = [
    ("jpeg", 3, 17_000), ("jpeg", 1, 17_000), ("uint8", 3, 9000), ("uint8", 1, 17_000), ("uint16", 4, 9000),
    ("bool", 1, 9000), ("float32", 40, 1100), ("int16", 130, 1100),
]  # fmt: skip


def random_size(rng, longest):
    borders = [side for side in (16, 96, 128, 256, 512, 1024, 2048, 4096, 8192, 16384) if side < longest]
    border = rng.choice(borders[-3:] if rng.random() < 0.7 else borders)
    size = [int(rng.choice([1, 7, 16, 17, 33])), int(border + rng.choice([-1, 0, 1, 1, 40]))]
    return size[:: rng.choice([1, -1])]


def random_sample(rng, size, dtype, channels, masks):
    """What is ingested, and what must come back."""
    seed = int(rng.integers(1 << 30))
    if dtype == "jpeg":
        pixels = photo(*size, seed)
        given = jpeg(pixels if channels == 3 else pixels[..., 0], int(rng.integers(1, 9)), subsampling=seed % 3)
        wanted = {"images": reference(given)}
    else:
        wanted = {"images": (given := noise(seed, *size, channels, dtype=dtype))}
    if masks:
        wanted["masks"] = noise(seed, *wanted["images"].shape[:2]) % 5
    return {**wanted, "images": given, "number": seed}, {**wanted, "number": seed}


@pytest.mark.parametrize("seed", range(FUZZ_ROUNDS // 90))
def test_random_sets_read_back_whole(seed, tmp_path, monkeypatch, request):
    rng = np.random.default_rng(seed)
    dtype, channels, longest = KINDS[seed % len(KINDS)]
    monkeypatch.setattr("tilestream._ingest.write.jobs._MOST_ROWS", int(rng.choice([2, 4, 4096])))
    monkeypatch.setattr("tilestream._format.table._CHUNK_BYTES", int(rng.choice([48, 1 << 16])))
    options = {
        "tile": [None, 16, 48, 256][rng.integers(3 if channels > 4 else 4)],
        "channels": channels if channels > 3 else None,
        "overviews": bool(rng.random() < 0.7),
        "codec": "zstd" if rng.random() < 0.2 else "exact",
    }
    dest = request.getfixturevalue("s3") if seed % 11 == 2 else tmp_path / "store"
    masks, wanted = rng.random() < 0.5, []
    for segment in range(rng.integers(1, 3)):
        sizes = [random_size(rng, longest) for _ in range(2)]  # few, so that neighbours share their part
        samples = [
            random_sample(rng, sizes[rng.integers(2)], dtype, channels, masks) for _ in range(rng.integers(3, 8))
        ]
        items, mode = [item for item, _ in samples], "append" if segment else "create"
        wanted += [sample for _, sample in samples]
        if rng.random() < 0.5:
            with suppress(Stop):
                ingest(iter(items), dest, mode=mode, executor=stopping_at(1), **options)
        with [Inline(), ThreadPoolExecutor(3)][rng.integers(2)] as executor:
            dataset = ingest(iter(items), dest, mode=mode, executor=executor, **options)
    dataset.verify(progress=False)
    assert dataset.number[:].tolist() == [sample["number"] for sample in wanted]
    for field in ["images", "masks"][: 1 + masks]:
        assert_images(dataset[field], [sample[field] for sample in wanted])


@pytest.mark.parametrize(("kind", "width"), [("png", 4200), ("tif", 4200), ("jpg", 8300)])
def test_files_wider_than_a_shard(kind, width, place, tmp_path):
    paths = [tmp_path / f"{i}.{kind}" for i in range(6)]
    for i, path in enumerate(paths):
        Image.fromarray(photo(16, width, i)).save(path)
    assert_images(ingest(paths, place).images, list(map(reference, paths)))
    assert_no_garbage(place)


def test_lossy_images_and_their_overviews_wider_than_a_shard(store):
    images = [photo(16, 4200, seed) for seed in range(4)]
    dataset = ingest(images, store, codec="jpeg:95", tile=16)  # shards of 1,024 pixels
    dataset.verify(progress=False)
    assert min(map(psnr, dataset.images, images)) > 30


def test_a_shard_holds_whole_images_or_a_piece_of_one():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        side, tile = int(2 ** rng.uniform(0, 19.9)), [None, 16 * int(rng.integers(1, 65))][rng.integers(2)]
        codec, channels = [("jpeg", 3), (rng.choice(["zstd", "blosc"]), int(2 ** rng.uniform(0, 8)))][rng.integers(2)]
        own, content = size_class(1, side), Content(codec, "uint8", channels)
        part = design_part("a/b", content, own, choose_tiling(content, own, tile, True), 64)
        assert all(level.shard_rows == 1 or -(-side // level.reduction) <= level.shard_side for level in part.levels)


def test_no_shard_is_written_twice(store, monkeypatch):
    monkeypatch.setattr(worker, "design_part", lambda *arguments: replace(design_part(*arguments), shard_rows=2))
    with pytest.raises(RuntimeError, match="written twice"):
        ingest([noise(i, 8, 4200, 3) for i in range(2)], store)


def test_a_lost_tile_stops_the_commit(store, monkeypatch):
    blocks = encode.blocks
    monkeypatch.setattr(encode, "blocks", lambda *arguments: list(blocks(*arguments))[:-1])
    with pytest.raises(RuntimeError, match="do not hold every tile"):
        ingest([noise(0, 8, 1100, 3)], store)
    with pytest.raises(MissingError):
        ts.open(store)


@pytest.mark.usefixtures("small_jobs")
def test_a_shard_that_vanishes_stops_the_commit_and_is_written_again(store):
    def delete_a_shard(job):
        if job == 2:
            next(store.glob("tiles-*/*/c.0.*")).unlink()

    images = [noise(i, 9, 9, 3) for i in range(6)]
    with pytest.raises(StorageError, match="was deleted"):
        ingest(images, store, executor=Inline(delete_a_shard))
    assert_images(ingest(images, store, executor=(executor := Inline())).images, images)
    assert executor.jobs == 1
