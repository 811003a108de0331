import io
import struct

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tilestream as ts
from tests.support.pictures import jpeg, noise, photo, reference, store
from tests.support.rounds import FUZZ_ROUNDS
from tilestream._codecs.jpeg import cut, parse, splice


def window_of(pieces, shape, tile, window):
    """A window through the splice, given only the tiles that it touches with its margin."""
    y0, x0, y1, x1 = window
    across = -(-shape[1] // tile)
    rows = range(max(y0 - 1, 0) // tile, (min(y1 + 1, shape[0]) - 1) // tile + 1)
    columns = range(max(x0 - 1, 0) // tile, (min(x1 + 1, shape[1]) - 1) // tile + 1)
    touched = [pieces[r * across + c] for r in rows for c in columns]
    return splice.one_window(touched, tile, window, shape[:2]).pixels(0)


def whole(data, tile=64):
    shape, pieces = cut.cut(data, tile)
    return window_of(pieces, shape, tile, (0, 0, *shape[:2]))


@st.composite
def spans(draw, size):
    start = draw(st.one_of(st.integers(0, size - 1), st.just(size - 1), st.just(0)))
    return start, draw(st.one_of(st.integers(start + 1, size), st.just(size)))


@settings(max_examples=FUZZ_ROUNDS // 8, derandomize=True, deadline=None)
@given(
    height=st.integers(1, 200),
    width=st.integers(5, 300),
    sampling=st.sampled_from(["444", "422", "420", "440", "411", "grey"]),
    quality=st.sampled_from([1, 30, 75, 95, 100]),
    progressive=st.booleans(),
    restarts=st.sampled_from([0, 0, 1, 5]),
    tile=st.sampled_from([32, 64, 96, 256]),
    make=st.sampled_from([photo, lambda h, w: noise(h, w, 3)]),
    data=st.data(),
)
def test_windows_equal_pillow(height, width, sampling, quality, progressive, restarts, tile, make, data):
    pixels = make(height, width)
    if sampling in ("440", "411"):
        file = simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=sampling)
    else:
        options = {"quality": quality, "progressive": progressive, "restart_marker_blocks": restarts}
        subsampling = {} if sampling == "grey" else {"subsampling": ":".join(sampling)}
        file = jpeg(pixels[..., 0] if sampling == "grey" else pixels, **options, **subsampling)
    expected = reference(file)
    shape, pieces = cut.cut(file, tile)
    assert shape == expected.shape
    for _ in range(4):
        (y0, y1), (x0, x1) = data.draw(spans(height)), data.draw(spans(width))
        assert np.array_equal(window_of(pieces, shape, tile, (y0, x0, y1, x1)), expected[y0:y1, x0:x1])
    assert np.array_equal(reference(cut.join(pieces, tile, height, width)), expected)


@pytest.mark.parametrize("width", [17, 18, 19, 20, 33, 34, 36, 38, 66, 68])
@pytest.mark.parametrize("tile", [16, 64])
def test_a_narrow_last_segment_decodes_like_the_whole(width, tile):
    file = jpeg(noise(40, width, 3), subsampling="4:2:0", quality=95)
    shape, pieces = cut.cut(file, tile)
    for x0 in range(width - 5, width):
        assert np.array_equal(window_of(pieces, shape, tile, (0, x0, 40, width)), reference(file)[:, x0:])


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.usefixtures("either_decoder")
def test_every_orientation_through_a_store(tmp_path, subsampling, progressive):
    files = [jpeg(photo(150, 202, o), o, subsampling=subsampling, progressive=progressive) for o in range(1, 9)]
    ds = store(files, tmp_path / "store", tile=64)
    rng = np.random.default_rng(0)
    for i, file in enumerate(files):
        expected = reference(file)
        assert np.array_equal(ds.images[i], expected)
        for _ in range(6):
            key = tuple(slice(*sorted(rng.integers(0, size + 20, 2))) for size in expected.shape[:2])
            assert np.array_equal(ds.images[i, *key], expected[key])
    assert list(tmp_path.glob("store/tiles-*/*-jpeg-*")) and not list(tmp_path.glob("store/tiles-*/*-zstd-*"))


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_every_sample_jpeg_equals_pillow_and_photos_stay_about_their_size(shared, tmp_path):
    rng, sizes = np.random.default_rng(0), {}
    for number, path in enumerate(sorted(shared.glob("[pc]*/*/*"))):
        if path.read_bytes()[:2] != b"\xff\xd8" or path.name == "monkey12.jpg":  # Pillow does not read 12 bits
            continue
        expected = reference(path)
        ds = store([path], tmp_path / str(number), overviews=False)
        assert np.array_equal(ds.images[0], expected), path
        for _ in range(10):
            y, x = rng.integers(expected.shape[:2])
            assert np.array_equal(ds.images[0, y : y + 224, x : x + 224], expected[y : y + 224, x : x + 224]), path
        sizes[path] = size(tmp_path / str(number))
    aerial = shared / "photos/aerial"
    assert len(sizes) > 45 and 0 < sum(sizes[path] for path in sizes if path.parent == aerial) <= 1.15 * size(aerial)


def test_overviews_add_little_to_a_store_of_photos(shared, tmp_path):
    store(shared / "photos/aerial", tmp_path / "store")
    assert size(tmp_path / "store") <= 1.25 * size(shared / "photos/aerial")


def test_a_file_without_huffman_tables_means_the_standard_ones():
    file = jpeg(photo(40, 70))
    while (at := file.find(b"\xff\xc4")) > 0:
        file = file[:at] + file[at + 2 + struct.unpack_from(">H", file, at + 2)[0] :]
    assert np.array_equal(whole(file), reference(jpeg(photo(40, 70))))


def test_rgb_components_are_not_taken_for_ycbcr():
    file = jpeg(photo(40, 70), keep_rgb=True)
    assert np.array_equal(whole(file), reference(file))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_data_that_ends_early_is_an_error(tmp_path, progressive, ending):
    file = jpeg(photo(100, 100), progressive=progressive)
    (tmp_path / "short.jpg").write_bytes(file[:-200] + ending)
    with pytest.raises(ts.errors.SourceError, match=r"short\.jpg"):
        store([tmp_path / "short.jpg"], tmp_path / "store")


def test_incomplete_progressive_scans_are_stored_as_pillow_smooths_them(tmp_path):
    file = jpeg(photo(100, 100), progressive=True)
    file = file[: file.rindex(b"\xff\xda")] + b"\xff\xd9"
    with pytest.raises(parse.Unsupported):
        cut.cut(file, 256)
    assert np.array_equal(store([file], tmp_path / "store").images[0], reference(file))


def test_a_small_file_that_claims_a_huge_size_is_refused_before_allocating():
    file = bytearray(jpeg(photo(16, 16)))
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, 65_000, 65_000)
    with pytest.raises(parse.Truncated):
        cut.cut(bytes(file), 256)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(2, min(len(data), 700) if rng.random() < 0.5 else len(data)))
        match rng.integers(4):
            case 0:
                data[at] ^= 1 << rng.integers(8)
            case 1:
                data[at] = rng.choice([0, 1, 0x11, 0x7F, 0xD0, 0xFF])
            case 2:
                del data[at : at + rng.integers(1, 5)]
            case _:
                data[at:at] = rng.bytes(rng.integers(1, 4))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the mutated EXIF
def test_mutated_files_give_clean_refusals_or_pillows_pixels(fuzz_rounds):
    rng = np.random.default_rng(0)
    originals = [
        jpeg(photo(50, 90), subsampling=subsampling, progressive=progressive, restart_marker_blocks=restarts)
        for subsampling in (0, 2)
        for progressive in (False, True)
        for restarts in (0, 3)
    ]
    compared = 0
    for n in range(fuzz_rounds):
        file = mutate(originals[n % len(originals)], rng)
        try:
            pixels = whole(file)
        except (parse.Unsupported, parse.Truncated):
            continue
        try:
            expected = np.atleast_3d(np.asarray(Image.open(io.BytesIO(file))))
        except OSError:
            continue  # ingest opens every file with Pillow first
        assert np.array_equal(pixels, expected), f"round {n}"
        compared += 1
    assert compared > fuzz_rounds // 20
