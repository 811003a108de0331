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
    assert opened(encoded(IDS, "JPEG"), mask=True).jpeg is None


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
    assert_same(read(IDS, mask=True, colours=COLOURS), IDS)
    assert read(COLOURED, mask=True, colours=COLOURS | {(1, 2, 3): 300})[1, 1] == 300
    assert read(COLOURED, mask=True, colours=COLOURS | {(1, 2, 3): -1})[1, 1] == -1


@pytest.mark.parametrize(
    ("mask", "colours", "message"),
    [
        (COLOURED, None, r"\(128, 0, 0\).*classes=\{\(r, g, b\): id"),
        (COLOURED, {(0, 0, 0): 0, (128, 0, 0): 1}, r"the colour \(1, 2, 3\)"),
        (IDS / 2, None, "holds 2.5"),
        (noise(2, 2, 6), None, "6 channels"),
        (np.dstack([0 * IDS] * 3 + [IDS]), None, "transparency"),
    ],
)
def test_what_is_not_ids_is_refused(mask, colours, message):
    with pytest.raises(SourceError, match=f"item 7.*{message}"):
        read(mask, mask=True, colours=colours)
