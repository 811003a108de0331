import shutil

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image, ImageOps

from tests.decoding.test_corpus import facts, reference
from tests.ingest.support import arrays, assert_images, exif, ingest, noise, save
from tilestream.errors import SourceError

TURNS = {2: np.fliplr, 3: lambda a: a[::-1, ::-1], 4: np.flipud, 5: lambda a: a.swapaxes(0, 1)}
TURNS |= {6: lambda a: np.rot90(a, -1), 7: lambda a: a[::-1, ::-1].swapaxes(0, 1), 8: np.rot90}


def upright_reference(path, row):
    pixels = np.atleast_3d(reference(path, row))
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) != 0
    turn = 1 if row["real_format"] == "HEIF" else int(row["exif_orientation"].replace("none", "1"))
    return TURNS[turn](pixels) if turn in TURNS else pixels


def parts(dataset, field="images"):
    return dataset._view.catalog.parts(field)


def test_each_corpus_file_equals_its_reference_decoder_also_after_an_export(shared, tmp_path):
    for number, (path, row) in enumerate(facts(shared)):
        expected = upright_reference(path, row)
        dataset = ingest(path, tmp_path / str(number), overviews=False)
        assert np.array_equal(dataset.images[0], expected, equal_nan=True), path
        assert dataset.images.dtype == expected.dtype, path
        if expected.size < 500_000:
            dataset.export(tmp_path / f"out{number}", progress=False)
            again = ingest(tmp_path / f"out{number}" / "manifest.csv", tmp_path / f"again{number}", overviews=False)
            np.testing.assert_array_equal(again.images[0], expected, strict=True, err_msg=str(path))


def test_all_8_bit_pictures_of_the_corpus_make_one_rgb_set(shared, tmp_path, store, capsys):
    chosen = sorted((path, row) for path, row in facts(shared) if row["dtype"] in ("uint8", "bool"))
    (tmp_path / "all").mkdir()
    for number, (path, _) in enumerate(chosen):
        shutil.copy(path, tmp_path / "all" / f"{number:03}-{path.name}")
    dataset = ingest(tmp_path / "all", store, progress=True)
    report = capsys.readouterr().out
    for phrase in ("grey read as RGB", "RGBA read as RGB", "CMYK converted to RGB", "first or primary image"):
        assert phrase in report
    for found, (path, row) in zip(dataset.images, chosen, strict=True):
        expected = upright_reference(path, row)
        expected = expected * np.uint8(255) if expected.dtype == bool else expected
        assert np.array_equal(found, expected[..., [0, 1, 2] if expected.shape[2] > 2 else [0, 0, 0]]), path
    dataset.verify(progress=False)


def test_grey_rgba_and_cmyk_join_an_rgb_folder_and_decoders_go_by_content(tmp_path, store):
    picture = Image.fromarray(noise(0, 40, 50, 4))
    for name, mode in {"a.jpg": "RGB", "b.jpg": "L", "c.png": "RGBA", "d.jpg": "CMYK", "e.png": "P"}.items():
        save(tmp_path / "in" / name, (picture if mode == "RGBA" else picture.convert("RGB")).convert(mode))
    save(tmp_path / "in" / "f.jpg", picture, format="PNG")
    expected = []
    for path in sorted((tmp_path / "in").iterdir()):
        with Image.open(path) as image:
            expected.append(np.asarray(image.convert("RGB")))
    assert_images(ingest(tmp_path / "in", store).images, expected)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (2, "LA"), (3, "RGB"), (4, "RGBA")])
def test_channels_forces_the_count_and_holds_for_appends(channels, mode, store):
    pictures = [Image.fromarray(noise(n, 9, 9, 4)).convert(own) for n, own in enumerate(["L", "RGB", "RGBA", "LA"])]
    ingest(pictures[:1], store, channels=channels)
    dataset = ingest(pictures[1:], store, mode="append")
    assert_images(dataset.images, [np.atleast_3d(picture.convert(mode)) for picture in pictures])
    with pytest.raises(ValueError, match="append cannot change"):
        ingest(pictures[:2], store, mode="append", channels=channels % 4 + 1)


def test_alpha_stays_if_every_image_has_it(store):
    assert ingest([Image.new("RGBA", (5, 5)), Image.new("LA", (5, 5))], store).images[1].shape == (5, 5, 4)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (noise(1, 9, 9, 3, dtype="uint16"), {}, "mixes dtypes: item 0 is uint8, but item 1 is uint16"),
        (noise(1, 9, 9, 4), {}, "mixes channel counts: item 0 has 3, but item 1 has 4"),
        (noise(1, 9, 9, 5), {"channels": 3}, "item 1 has 5 bands"),
        (noise(1, 9, 9, 3, dtype="float32"), {"codec": "jpeg"}, "codec='jpeg' takes 8-bit"),
    ],
)
def test_images_that_make_no_set_are_refused(other, options, message, store):
    with pytest.raises(SourceError, match=message):
        ingest([noise(0, 9, 9, 3), other], store, **options)


def test_an_append_of_another_dtype_leaves_the_store_as_it_was(store):
    ingest(arrays(2), store)
    with pytest.raises(SourceError, match="in the store is uint8"):
        ingest([noise(0, 9, 9, 3, dtype="int16")], store, mode="append")
    assert_images(ingest(arrays(2), store).images, arrays(2))


@pytest.mark.parametrize("dtype", ["bool", "int8", ">u2", "int64", "float16", "float64", "complex64"])
@pytest.mark.parametrize("channels", [1, 7])
def test_any_dtype_and_band_count(dtype, channels, store):
    images = [noise(0, 1, 1, channels, dtype=dtype), noise(1, 1030, 33, channels, dtype=dtype)]
    assert_images(ingest(images, store).images, [i.astype(i.dtype.newbyteorder("=")) for i in images])


def test_sizes_that_swing_widely(store, monkeypatch):
    monkeypatch.setattr("tilestream._ingest.write.jobs.MB", 1000)
    sides = [3] * 70 + [300, 5, 400, 400, 400, 7] + [30] * 50 + [200]
    images = [noise(i, side, side + 1, 3) for i, side in enumerate(sides)]
    assert_images(ingest(iter(images), store).images, images)


@pytest.mark.parametrize(
    ("options", "codec", "tile", "levels"),
    [
        ({}, "jpeg", 256, 2),
        ({"tile": 48, "overviews": False}, "jpeg", 48, 1),
        ({"tile": 1024}, "jpeg", 1024, 2),
        ({"codec": "zstd"}, "zstd", 128, 2),
        ({"codec": "zstd", "tile": 16}, "zstd", 16, 2),
    ],
)
def test_exact_codecs_tiles_and_overviews(options, codec, tile, levels, tmp_path, store):
    path = save(tmp_path / "a.jpg", noise(0, 530, 1002, 3), exif=exif(6))
    dataset = ingest(path, store, **options)
    with Image.open(path) as image:
        assert_images(dataset.images, [np.asarray(ImageOps.exif_transpose(image))])
    assert [(part.codec, part.tile, len(part.levels)) for part in parts(dataset)] == [(codec, tile, levels)]
    dataset.verify(progress=False)


@pytest.mark.parametrize("width", [1, 3, 17, 600])
@pytest.mark.parametrize("codec", ["jpeg", "jpeg:70"])
def test_the_lossy_codec_spares_masks(codec, width, store):
    image, mask = np.full((50, width, 3), (200, 90, 30), np.uint8), noise(0, 50, width)
    dataset = ingest([{"images": image, "masks": mask}], store, codec=codec)
    assert parts(dataset)[0].codec == "jpeg" and np.abs(dataset.images[0] - image.astype(int)).max() < 4
    assert_images(dataset.masks, [mask])


@pytest.mark.parametrize(
    "options",
    [
        *({"codec": codec} for codec in ("png", "jpeg:0", "jpeg:101")),
        *({"tile": tile} for tile in (0, 100, 2048, "64")),
        *({"classes": classes} for classes in ("ab", ["a", "a"], {"a": 1}, {(1, 2): 0}, {(0, 0, 256): 0})),
        *({"channels": 0}, {"mode": "w"}, {"on_error": "ignore"}, {"executor": 4}),
    ],
    ids=str,
)
def test_a_wrong_option_is_named_before_anything_is_written(options, store):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ingest(arrays(1), store, **options)
    assert not store.exists()


@pytest.mark.parametrize("kind", ["tiff", "memmap", "zarr"])
def test_an_image_that_is_read_by_window_spans_shards(kind, tmp_path, store):
    pixels = np.add.outer(np.arange(8300), np.arange(2100)).astype(np.uint16)
    if kind == "tiff":
        tifffile.imwrite(source := tmp_path / "a.tif", pixels, tile=(256, 256))
    elif kind == "memmap":
        np.save(tmp_path / "a.npy", pixels)
        source = np.load(tmp_path / "a.npy", mmap_mode="r")
    else:
        source = zarr.create_array({}, data=pixels, chunks=(1024, 1024))
    dataset = ingest([source], store)
    assert len(list((store / parts(dataset)[0].path).glob("c.*"))) > 1
    assert np.array_equal(dataset.images[0, :, :, 0], pixels)


def test_a_jpeg_beyond_pillows_size_limit(tmp_path, store):
    limit = Image.MAX_IMAGE_PIXELS
    dataset = ingest(save(tmp_path / "a.jpg", Image.new("L", (13_400, 13_400), 77)), store)
    assert dataset.images.shapes.tolist() == [[13_400, 13_400, 1]]
    assert (dataset.images[0, 8000:8400, -300:] == 77).all()
    assert limit == Image.MAX_IMAGE_PIXELS
