import numpy as np
import pytest
from PIL import Image

from tests.decoding.support import assert_same, encoded, noise, opened, read, tiff
from tilestream.errors import SourceError

IDS = np.array([[0, 5], [15, 255]], np.uint8)
COLOURED = np.array([[[0, 0, 0], [128, 0, 0]], [[128, 0, 0], [1, 2, 3]]], np.uint8)
COLOURS = {(128, 0, 0): 1, (0, 0, 0): 0, (1, 2, 3): 7}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", None])
def test_palette_ids_are_kept(kind):
    image = Image.fromarray(IDS)
    image.putpalette(noise(768).tobytes())
    assert_same(read(encoded(image, kind) if kind else image, mask=True, channels=3), IDS)


def test_other_forms_of_ids():
    assert_same(read(encoded(IDS > 5, "PNG"), mask=True), (IDS > 5).astype(np.uint8))
    assert_same(read(np.dstack([IDS] * 3), mask=True), IDS)
    assert_same(read(Image.fromarray(IDS).convert("RGBA"), mask=True), IDS)
    assert_same(read(tiff(IDS.astype(np.uint16) * 100), mask=True), IDS.astype(np.uint16) * 100)
    assert_same(read(IDS.astype(np.float32), mask=True), IDS.astype(np.int32))


@pytest.mark.parametrize("count", [2, 3, 4, 10])
@pytest.mark.parametrize("on", [1, 255])
@pytest.mark.parametrize("form", ["array", "bands first", "pages", "planes"])
def test_a_channel_for_each_class_is_refused(count, on, form):
    nested = np.stack([np.arange(40) < 3 * (k + 1) for k in range(count)])[:, None].repeat(40, 1).astype(np.uint8) * on
    mask = {
        "array": np.moveaxis(nested, 0, 2),
        "bands first": nested,
        "pages": tiff(nested, photometric="minisblack", metadata=None),
        "planes": tiff(nested, photometric="minisblack", planarconfig="separate"),
    }[form]
    with pytest.raises(SourceError, match=r"item 7.*argmax"):
        read(mask, mask=True)


@pytest.mark.parametrize("on", [1, 255])
def test_a_second_class_saved_as_alpha_is_refused(on):
    nested = np.array([[[1, 1], [0, 1], [0, 0]]], np.uint8) * on
    with pytest.raises(SourceError, match=r"item 7.*transparency"):
        read(encoded(nested, "PNG"), mask=True)


def test_alpha_that_draws_nothing_is_dropped():
    for alpha in (np.full_like(IDS, 255), (IDS > 0).astype(np.uint8) * 255):
        assert_same(read(encoded(np.dstack([IDS, alpha]), "PNG"), mask=True), IDS)
        assert_same(read(np.dstack([IDS, IDS, IDS, alpha]), mask=True), IDS)
    assert_same(read(np.asarray(Image.fromarray(IDS).convert("LA")), mask=True), IDS)


@pytest.mark.parametrize("classes", [(0, 1, 1), (0, 1, 2), (0, 255, 255)])
def test_a_transparent_border_beside_an_opaque_class_0(classes):
    ids, alpha = np.pad(np.array([classes], np.uint8), 1), np.pad(np.full((1, 3), 255, np.uint8), 1)
    rgba = np.dstack([ids, ids, ids, alpha])
    for mask in (rgba, Image.fromarray(rgba), encoded(rgba, "PNG"), encoded(rgba, "TIFF")):
        assert_same(read(mask, mask=True), ids)
    if 255 not in classes:
        assert_same(read(encoded(np.dstack([ids, alpha]), "PNG"), mask=True), ids)


@pytest.mark.parametrize("alpha", [0, 1, 128])
@pytest.mark.parametrize("ids", [IDS, IDS.clip(0, 1), 0 * IDS])
def test_an_even_alpha_of_any_value_is_dropped(ids, alpha):
    assert_same(read(np.dstack([ids, ids, ids, np.full_like(ids, alpha)]), mask=True), ids)


@pytest.mark.parametrize("on", [1, 255])
@pytest.mark.parametrize("classes", [[0, 1, 2, 3], [0, 3], [3, 4]])
def test_four_one_hot_channels_are_refused(classes, on):
    with pytest.raises(SourceError, match=r"item 7.*argmax"):
        read(np.eye(5, 4, dtype=np.uint8)[[classes]].reshape(1, -1, 4) * on, mask=True)


def test_colours_map_to_ids():
    expected = np.array([[0, 1], [1, 7]], np.uint8)
    assert_same(read(COLOURED, mask=True, colours=COLOURS), expected)
    assert_same(read(Image.fromarray(COLOURED).quantize(3), mask=True, colours=COLOURS), expected)
    assert read(COLOURED, mask=True, colours=COLOURS | {(1, 2, 3): 300})[1, 1] == 300
    assert read(COLOURED, mask=True, colours=COLOURS | {(1, 2, 3): -1})[1, 1] == -1


@pytest.mark.parametrize(
    ("mask", "colours", "message"),
    [
        (COLOURED, None, r"\(128, 0, 0\).*classes=\{\(r, g, b\): id"),
        (COLOURED, {(0, 0, 0): 0, (128, 0, 0): 1}, r"the colour \(1, 2, 3\)"),
        (IDS, COLOURS, "the value 5"),
        (IDS, {(0,): 0, (5,): 1, (15,): 2}, "the value 255"),
        (COLOURED, {(0,): 0, (128,): 1}, r"such as \(128, 0, 0\)"),
        (np.dstack([0 * IDS] * 3 + [IDS]), COLOURS, "transparency"),
        (IDS / 2, None, "holds 2.5"),
        (noise(2, 2, 6), None, "6 channels"),
        (np.dstack([0 * IDS] * 3 + [IDS]), None, "transparency"),
    ],
)
def test_what_is_not_ids_is_refused(mask, colours, message):
    with pytest.raises(SourceError, match=f"item 7.*{message}"):
        read(mask, mask=True, colours=colours)


WHITE = np.random.default_rng(1).random((16, 24)) < 0.3
GREY = WHITE * np.uint8(255)


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    "colours", [{(0, 0, 0): 3, (255, 255, 255): 1}, {(0,): 3, (255,): 1}, {(0, 0, 0, 255): 3, (255,): 1}], ids=str
)
def test_equal_pictures_get_equal_ids(colours):
    images = [Image.fromarray(GREY).convert(mode) for mode in ("1", "L", "LA", "RGB", "RGBA", "P")]
    images += [with_palette(WHITE, [0] * 3 + [255] * 3), with_palette(~WHITE, [255] * 3 + [0] * 3)]
    images += [images[3].convert("P")]
    forms = [*images, *(encoded(image, kind) for image in images for kind in ("PNG", "TIFF"))]
    forms += [encoded(images[0], "PPM"), encoded(images[1], "GIF"), tiff(~WHITE, photometric="miniswhite")]
    for form in [*forms, WHITE, GREY, GREY.astype(np.int64), GREY.astype(np.float32), np.dstack([GREY] * 3)]:
        assert read(form, mask=True, colours=colours)[:, :, 0].tolist() == np.where(WHITE, 1, 3).tolist()


def test_single_values_are_a_palette_s_indices_unless_they_may_be_its_greys():
    values = {(0,): 0, (1,): 7, (255,): 2}
    assert_same(read(with_palette(WHITE, [0, 0, 0, 128, 0, 0]), mask=True, colours=values), WHITE * np.uint8(7))
    with pytest.raises(SourceError, match=r"item 7.*may be \[0, 7\] or \[0, 2\]"):
        read(with_palette(WHITE, [0] * 3 + [255] * 3), mask=True, colours=values)
    with pytest.raises(SourceError, match=r"item 7.*the value 2,"):
        read(with_palette(WHITE * 2, [0] * 6 + [128, 0, 0]), mask=True, colours=values)
    assert read(np.array([[-1, 4000]]), mask=True, colours={(-1,): 255, (4000,): 1}).ravel().tolist() == [255, 1]


@pytest.mark.parametrize(
    ("values", "stated", "colours", "ids"),
    [
        ([0, 2, np.nan], "nan", None, [0, 2, 255]),
        ([0, 2, np.nan], None, None, [0, 2, 255]),
        ([0, 255, np.nan], None, None, [0, 255, 65535]),
        ([0, 2, np.finfo("f4").min], "-3.4028235e+38", None, [0, 2, 255]),
        ([-1, 2, np.nan], "-1", None, [-1, 2, -1]),
        ([10, 255, np.nan], "nan", {(10,): 0, (255,): 1}, [0, 1, 255]),
        ([10, 20, -9999], "-9999", {(10,): 0, (20,): 1, (-9999,): 255}, [0, 1, 255]),
    ],
)
def test_the_gaps_in_floats_get_an_id_that_no_class_has(values, stated, colours, ids, monkeypatch):
    monkeypatch.setattr("tilestream._ingest.readers.tiff.raster.WHOLE_TILED", 0)
    tags = [(42113, "s", 0, stated, True)] if stated else []
    data = tiff(np.array([values], "f4").repeat(16, 1), tile=(16, 16), extratags=tags)
    picture = opened(data, mask=True, colours=colours)
    assert [picture.pixels()[:, x : x + 16][0, 0, 0] for x in (0, 16, 32)] == ids
    assert picture.info.nodata == str(ids[2])


@pytest.mark.parametrize(("kind", "options"), [("JPEG", {}), ("WEBP", {}), ("TIFF", {"compression": "jpeg"})])
def test_ids_that_compression_has_blurred_are_refused(kind, options):
    with pytest.raises(SourceError, match=r"item 7.*lossy"):
        read(encoded(GREY, kind, **options), mask=True)
    assert_same(read(encoded(0 * GREY, kind, **options), mask=True), 0 * GREY)
    assert_same(read(encoded(GREY // 255, "WEBP", lossless=True), mask=True), GREY // 255)
