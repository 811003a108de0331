"""The window kernel equals libjpeg, and keeps inside its buffers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import simplejpeg

import tilestream as ts
from tests.format import kernel_fuzz
from tests.support.compiled import BUILDS, checked_kernel
from tests.support.pictures import jpeg, noise, photo, reference, same, store
from tilestream._codecs.jpeg import codec
from tilestream._format import chunks
from tilestream._kernels import loading

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, cwd=ROOT, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


@pytest.fixture
def left_to_libjpeg(monkeypatch):
    """The number of windows in each call."""
    calls, libjpeg = [], codec._libjpeg
    monkeypatch.setattr(codec, "_libjpeg", lambda *arguments: (calls.append(len(arguments[0])), libjpeg(*arguments)))
    return calls


def test_random_windows_equal_pillow_in_every_orientation_and_layout(fuzz_rounds):
    refused, _ = kernel_fuzz.run(loading.kernels["jpeg"], fuzz_rounds // 2)
    assert refused > fuzz_rounds // 10


@pytest.mark.timeout(600)
@pytest.mark.parametrize("build", BUILDS)
def test_damaged_tiles_cause_no_access_out_of_bounds(build, fuzz_rounds):
    refused, compared = map(
        int, python("-m", "tests.format.kernel_fuzz", checked_kernel("jpeg", build), fuzz_rounds).split()
    )
    assert refused > fuzz_rounds // 5 and compared > fuzz_rounds // 5


def test_the_kernel_takes_the_usual_jpegs_and_batches_are_the_same_without_it(tmp_path, left_to_libjpeg, drop_kernels):
    files = [jpeg(photo(300, 531, n), n % 8 + 1, subsampling=n % 3) for n in range(24)] + [
        jpeg(photo(300, 300)[..., 0]),
        jpeg(photo(300, 300), 6, keep_rgb=True),
    ]
    ds = store(files, tmp_path / "store")

    def batches():
        crops = [224, 7, ts.RandomCrop(400, pad=True), ts.RandomResizedCrop(224)]
        return list(ds.pytorch(7, crop=crops)), list(ds.images)

    found = batches()
    assert not left_to_libjpeg
    drop_kernels()
    assert same(batches(), found) and sum(left_to_libjpeg) == 5 * len(files)


def huge_steps():
    """Its quantisation tables were changed afterwards, so that the inverse DCT overflows."""
    file = jpeg(noise(40, 40, 3), quality=100)
    at = file.index(b"\xff\xdb") + 5
    return file[:at] + bytes([200]) * 64 + file[at + 64 :]


@pytest.mark.parametrize(
    "make",
    [
        huge_steps,
        lambda: simplejpeg.encode_jpeg(photo(40, 70), colorsubsampling="440"),
        lambda: simplejpeg.encode_jpeg(photo(40, 70), colorsubsampling="411"),
    ],
)
def test_unusual_jpegs_are_left_to_libjpeg(make, tmp_path, left_to_libjpeg):
    assert np.array_equal(store([make()], tmp_path / "store").images[0], reference(make())) and left_to_libjpeg == [1]


def test_a_tile_that_is_damaged_behind_its_checksum_raises(tmp_path):
    ds = store([jpeg(photo(200, 200))], tmp_path / "store")
    (shard,) = tmp_path.glob("store/tiles-*/*/c.*")
    data = shard.read_bytes()
    start = data.index(b"\xff\xd8\xff\xe9")
    shard.write_bytes(data[:start] + chunks.seal(data[start:-400] + b"\xff\x00" * 198))
    with pytest.raises(ts.errors.CorruptError, match=shard.name):
        ds.images[0]


def test_windows_keep_their_places_where_decoders_alternate(tmp_path):
    """Reduced decodes and RGB components both go to libjpeg, and here give windows of one size."""
    colours = np.random.default_rng(0).integers(256, size=(24, 3), dtype=np.uint8)
    kinds = [(400, False), (200, True), (400, False), (200, True), (200, False), (200, None)] * 4
    images = [np.tile(colour, (side, side, 1)) for colour, (side, _) in zip(colours, kinds, strict=True)]
    files = [image if rgb is None else jpeg(image, keep_rgb=rgb) for image, (_, rgb) in zip(images, kinds, strict=True)]
    for batch_size in (4, 6, 24):
        loader = store(files, tmp_path / "store").pytorch(batch_size, crop=ts.Resize(100), shuffle=False, num_workers=0)
        found = np.concatenate([batch["images"][:, :, 50, 50] for batch in loader])
        assert abs(found.astype(int) - colours).max() <= 3
