"""Blosc tiles: the kernel equals c-blosc and keeps inside its buffers, and they live beside zstd tiles."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tilestream as ts
from tests.format.test_format_1 import STORE, samples
from tests.format.test_other_readers import images_of, with_tensorstore, with_zarr
from tests.kernels.support import python
from tests.support.compiled import BUILDS, checked_kernel
from tests.support.pictures import jpeg, noise, photo, reference, same, store
from tilestream._codecs.blosc.codec import BloscCodec
from tilestream._format import chunks
from tilestream._format.manifest import DTYPES
from tilestream.errors import CorruptError

PHOTO = photo(230, 270) // 8 * 8


def codecs(ds, field="images"):
    return sorted({(part.codec, part.tile) for part in ds._view.catalog.parts(field)})


def assert_holds(ds, images):
    ds.verify(progress=False)
    assert all(np.array_equal(a, b) for a, b in zip(ds.images, images, strict=True))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("build", BUILDS)
def test_windows_equal_their_pixels_and_damaged_tiles_cause_no_access_out_of_bounds(build, fuzz_rounds):
    rounds = fuzz_rounds // 3
    refused, compared = map(
        int, python("-m", "tests.format.blosc_fuzz", checked_kernel("blosc", build), rounds).split()
    )
    assert refused > rounds // 5 and compared > rounds // 10


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_read_alike_by_the_kernel_its_twin_and_other_libraries(dtype, tmp_path, drop_kernels):
    channels = {"uint8": 3, "int8": 5, "uint16": 4, "uint32": 1}.get(dtype, 2)
    images = [noise(70, 75, channels, seed=1).astype(dtype), (noise(20, 20, channels) // 128).astype(dtype)]
    ds = store(images, tmp_path / "store", codec="blosc")
    assert_holds(ds, images)
    for read in (with_zarr, with_tensorstore):
        assert same(images_of(tmp_path / "store", read), images)
    drop_kernels()
    assert_holds(ds, images)


def test_tiles_of_several_blocks_and_big_endian_pixels(tmp_path):
    images = [(noise(64, 70, 150, dtype=np.uint16) // 64 * 300).astype(">u2")]
    assert_holds(store(images, tmp_path / "store", channels=150), images)
    assert np.array_equal(images_of(tmp_path / "store", with_zarr), images)


def test_batches_are_those_of_zstd_with_the_kernel_and_without_it(tmp_path, monkeypatch, drop_kernels):
    images = [jpeg(photo(130, 170, turn), turn) for turn in range(1, 9)] + [
        PHOTO[..., 0],
        Image.new("RGBA", (90, 90), 7),
    ]
    blosc, zstd = (store(images, tmp_path / codec, codec=codec) for codec in ("blosc", "zstd"))
    assert np.array_equal(blosc.images[5], reference(images[5]))

    def batches(ds):
        crops = [80, 7, ts.RandomCrop(200, pad=True), ts.RandomResizedCrop(40)]
        return [list(ds.pytorch(5, crop=crop, num_workers=0)) for crop in crops]

    with monkeypatch.context() as patch:
        patch.delattr(BloscCodec, "run_twin")
        assert same(batches(blosc), batches(zstd))
    drop_kernels()
    assert same(batches(blosc), batches(zstd))


def test_small_images_get_zstd_and_others_blosc_and_every_change_takes_both(tmp_path):
    images, url = [PHOTO, PHOTO[:200, :200], PHOTO[::-1], PHOTO[:32, :32]], tmp_path / "store"
    assert codecs(store(images, url)) == [("blosc", 64), ("zstd", 32), ("zstd", 128)]
    ds = store([PHOTO + 1], url, mode="append", codec="zstd")
    ds = ds[[1]].update({"images": [PHOTO + 2]}, progress=False)
    images = [PHOTO + 2, *images[2:], PHOTO + 1]
    ds = store(store(ds[1:], url, mode="overwrite"), url, mode="overwrite")
    copy = store(ds, tmp_path / "copy")
    assert codecs(ds) == codecs(copy) == [("blosc", 64), ("zstd", 32), ("zstd", 128)]
    ds.export(tmp_path / "files", progress=False)
    again = store(tmp_path / "files/manifest.csv", tmp_path / "again")
    for own in (ds, copy, again, converted := store(ds, tmp_path / "converted", codec="blosc")):
        assert_holds(own, images)
    assert codecs(converted) == [("blosc", 32), ("blosc", 64)]


def test_a_store_of_format_1_takes_blosc_tiles(tmp_path):
    before = list(ts.open(shutil.copytree(STORE, tmp_path / "store")).images)
    sample = {**list(samples())[-1], "images": photo(400, 400), "masks": noise(400, 400) // 128}
    ds = store([sample], tmp_path / "store", mode="append")
    assert_holds(ds, [*before, sample["images"]])
    assert ("blosc", 128) in codecs(ds, "masks") and np.array_equal(ds.masks[-1].squeeze(), sample["masks"])


@pytest.mark.parametrize("at", [0, 4, 12, 16, 20])
def test_nonsense_under_a_good_checksum_is_an_error_that_names_the_shard(at, tmp_path, either_decoder):
    store([PHOTO[:64, :64]], tmp_path / "store", codec="blosc")
    (shard,) = tmp_path.glob("store/tiles-*/*/c.*")
    data = bytearray(shard.read_bytes())
    start = int.from_bytes(data[:8], "little")
    data[start + at + (at > 0)] ^= 0x40
    shard.write_bytes(data[:start] + chunks.seal(bytes(data[start:-4])))
    with pytest.raises(CorruptError, match=shard.parent.name):
        ts.open(tmp_path / "store").images[0]


def test_a_program_can_still_choose_its_start_method():
    code = """if True:
        import multiprocessing, numpy as np
        from tilestream._codecs.blosc.codec import encode_blosc
        encode_blosc(np.zeros((16, 16, 3), np.uint8), 16)
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert python("-c", code).strip() == b"None"
