import io

import numpy as np
import pytest
import tifffile

from tests.decoding.support import assert_same, noise, opened, read, tiff
from tilestream.errors import SourceError

BANDS = noise(5, 40, 50, dtype="uint16")
SLIDE = noise(128, 160, 3)
SMALL = 255 - SLIDE[:45, :70]
GREY = {"photometric": "minisblack"}
TILED = {"tile": (32, 32)}


@pytest.fixture(autouse=True, params=["whole", "by window"])
def reading(request, monkeypatch):
    if request.param == "by window":
        monkeypatch.setattr("tilestream._ingest.readers.tiff.raster.WHOLE_TILED", 0)
        monkeypatch.setattr("tilestream._ingest.readers.tiff.raster.WHOLE_STRIPED", 0)


def written(*pages, **options):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream, **options) as writer:
        for pixels, settings in pages:
            writer.write(pixels, **{"metadata": None} | settings)
    return stream.getvalue()


def assert_bands(data, bands, **options):
    expected = np.moveaxis(bands, 0, 2)
    assert_same(read(data, **options), expected)
    picture = opened(data, **options)
    assert picture.bands
    assert_same(picture.pixels()[7:33, 20:45], expected[7:33, 20:45])


@pytest.mark.parametrize("kind", [{"ome": True}, {"imagej": True}, {}], ids=["ome", "imagej", "shaped"])
@pytest.mark.parametrize("layout", [{}, {"compression": "zlib", "rowsperstrip": 7}, TILED])
@pytest.mark.parametrize("axes", ["CYX", "ZCYX", "TZCYX"])
def test_every_plane_is_a_band_or_the_stack_is_refused(kind, layout, axes):
    stack = noise(*(2, 3, 5, 40, 50)[-len(axes) :], dtype="uint16")
    data, planes = tiff(stack, metadata={"axes": axes}, **GREY, **kind, **layout), stack.reshape(-1, 40, 50)
    assert_bands(data, planes, channels=None if axes == "CYX" else len(planes))
    for channels in [3] if axes == "CYX" else [None, 1, 5]:
        with pytest.raises(SourceError, match=rf"5 bands, but channels=3|item 7 is a stack.*channels={len(planes)}"):
            opened(data, channels=channels)


@pytest.mark.parametrize("ome", [True, False])
def test_channels_outside_depth(ome):
    stack = noise(3, 2, 40, 50)
    data = tiff(stack, ome=ome, metadata={"axes": "CZYX"}, **GREY)
    assert_bands(data, stack.swapaxes(0, 1).reshape(6, 40, 50), channels=6)


@pytest.mark.parametrize(
    "options",
    [
        {"ome": True, "metadata": {"axes": "ZYXS"}},
        {"imagej": True, "metadata": {"axes": "TYXS"}},
        {},
        {"metadata": None},
    ],
    ids=str,
)
def test_a_stack_of_colour_planes(options):
    stack = noise(4, 40, 50, 3)
    data = tiff(stack, photometric="rgb", **options)
    assert_same(read(data, channels=12), np.dstack(list(stack)))
    for wanted in ({}, {"channels": 3}, {"mask": True}):
        with pytest.raises(SourceError, match=r"item 7.*a sample is one image"):
            opened(data, **wanted)


def test_a_stack_of_masks_is_refused_even_if_its_planes_are_equal():
    with pytest.raises(SourceError, match=r"item 7 is a stack.*argmax"):
        opened(tiff(np.ones((3, 40, 50), np.uint8), ome=True, metadata={"axes": "ZYX"}), mask=True)


@pytest.mark.parametrize("name", ["well 2", "label"])
def test_a_second_ome_image_is_not_dropped(name):
    data = written((BANDS[0], {"metadata": {}}), (BANDS[1], {"metadata": {"Name": name}}), ome=True)
    with pytest.raises(SourceError, match="item 7 holds several images"):
        opened(data)


def test_channels_that_each_have_colours():
    stack = noise(2, 40, 50, 3)
    assert_same(read(tiff(stack, ome=True, photometric="rgb", metadata={"axes": "CYXS"})), np.dstack(list(stack)))


@pytest.mark.parametrize("imagej", [True, False])
def test_one_directory_for_all_channels(imagej):
    assert_bands(tiff(BANDS, imagej=imagej, truncate=True, metadata={"axes": "CYX"}), BANDS)


def test_a_page_that_keeps_the_description_of_its_stack():
    for description in ("ImageJ=1.11a\nimages=5\nchannels=5\n", '{"shape": [5, 40, 50]}'):
        for compression in (None, "zlib"):
            assert_same(read(tiff(BANDS[0], description=description, metadata=None, compression=compression)), BANDS[0])


def test_a_pyramid_in_sub_directories():
    base = {"subifds": 1, "metadata": {"axes": "CYX"}, **TILED}
    assert_bands(written((BANDS, base), (BANDS[:, ::2, ::2], {"subfiletype": 1, **TILED}), ome=True), BANDS)


def test_a_qptiff():
    vendor = {"software": "PerkinElmer-QPI", **TILED}
    levels = [(band[::2, ::2], vendor | {"subfiletype": 1}) for band in BANDS]
    assert_bands(written(*((band, vendor) for band in BANDS), (SMALL, {"subfiletype": 1}), *levels), BANDS)


def test_an_array_saved_whole():
    assert_bands(tiff(BANDS, **GREY), BANDS)
    last = np.moveaxis(BANDS, 0, 2)
    assert_bands(tiff(last, **GREY), BANDS)
    assert_bands(tiff(last, metadata={"axes": "YXC"}, **GREY), BANDS)
    assert_same(read(tiff(last, **GREY), channels=40), np.moveaxis(last, 0, 2))
    assert_same(read(tiff(last[:, :, :1], **GREY)), BANDS[0])
    with pytest.raises(SourceError, match=r"item 7.*\(2, 5, 40, 50\).*axes"):
        opened(tiff(np.stack([BANDS, BANDS]), **GREY))


def test_an_array_saved_whole_in_a_doubtful_order():
    array = noise(96, 128, 200)
    data = tiff(array)
    with pytest.raises(SourceError, match=r"item 7.*\(96, 128, 200\).*channels=96.*channels=200"):
        opened(data)
    assert_same(read(data, channels=96), np.moveaxis(array, 0, 2))
    assert_same(read(data, channels=200), array)
    assert_same(read(tiff(array, metadata={"axes": "YXC"})), array)


@pytest.mark.parametrize("metadata", [None, {}])
def test_grey_pages_that_declare_nothing(metadata):
    codecs = [None, "zlib", "zlib", "lzw", "lzw"] if metadata == {} else [None] * 5
    data = written(*((band, {"metadata": metadata, "compression": c}) for band, c in zip(BANDS, codecs, strict=True)))
    assert_bands(data, BANDS, channels=5)
    for channels in (None, 1, 3):
        with pytest.raises(SourceError, match=r"item 7 has 5 pages.*channels=5"):
            opened(data, channels=channels)


def test_the_pages_of_a_fax_are_not_dropped():
    with pytest.raises(SourceError, match="item 7 has 2 pages"):
        opened(tiff(noise(2, 40, 50, dtype="bool"), metadata=None), channels=3)


def test_pages_that_repeat_or_reduce_the_first_add_nothing():
    for other in (SLIDE, SLIDE[::2, ::2]):
        assert_same(read(written((SLIDE, {}), (other, {}))), SLIDE)


@pytest.mark.parametrize(
    ("first", "main"),
    [
        ((SMALL, {"subfiletype": 1}), {}),
        ((SMALL, {"description": "Label"}), {}),
        ((noise(200, 200, 3), {"description": "Aperio Image Library\nmacro 200x200"}), TILED),
        ((SMALL, {}), TILED),
        ((SMALL[:20, :20], {}), {}),
    ],
)
def test_a_label_or_thumbnail_is_passed_over(first, main):
    assert_same(read(written(first, (SLIDE, main))), SLIDE)


def test_an_ome_label_is_passed_over():
    data = written((SMALL, {"metadata": {"Name": "label image"}}), (BANDS, {"metadata": {"axes": "CYX"}}), ome=True)
    assert_bands(data, BANDS)


@pytest.mark.parametrize("second", [SMALL, 255 - SLIDE], ids=["smaller", "alike"])
@pytest.mark.parametrize(
    ("settings", "ome"),
    [
        ({"description": "Overview of the harbour"}, False),
        ({"description": "Label image, 5 classes"}, False),
        ({"metadata": {"name": "label"}}, False),
        ({"metadata": {"Name": "label_1"}}, True),
    ],
)
def test_a_first_image_is_not_passed_over_for_its_name_alone(settings, ome, second):
    other = {"metadata": {} if "metadata" in settings else None, "compression": "zlib"}
    with pytest.raises(SourceError, match=r"item 7 (holds several images|has 2 pages)"):
        opened(written((SLIDE, settings), (second, other), ome=ome))


def test_pages_of_unrelated_sizes_are_refused():
    with pytest.raises(SourceError, match="item 7 holds several images"):
        opened(written((SMALL, {}), (SLIDE, {})))


def test_overviews_and_a_no_data_mask_are_no_bands():
    mask = {"subfiletype": 4, "photometric": "mask"}
    data = written((BANDS[0], TILED), (BANDS[0] > 9, mask | TILED), (BANDS[0, ::2, ::2], {"subfiletype": 1} | TILED))
    assert_same(read(data, channels=3), BANDS[0])
    assert_same(read(data, mask=True), BANDS[0])
    assert_same(opened(data).valid()[:, :], BANDS[0] > 9)


@pytest.mark.parametrize(
    ("vendor", "settings"),
    [
        ("Leica SCN", {"description": "<scn></scn>"}),
        ("Ventana BIF", {"description": "Label Image", "extratags": [(700, 1, 8, b"<iScan/>", True)]}),
        ("Trestle", {"software": "MedScan v3", "description": "OverlapsXY= 64 64"}),
    ],
)
def test_a_slide_that_needs_stitching_is_never_read_as_a_plain_tiff(vendor, settings):
    with pytest.raises(SourceError, match=f"item 7 looks like a {vendor} slide, but OpenSlide cannot"):
        opened(written((SMALL, settings), (SLIDE, TILED)))


def test_tiles_that_a_slide_leaves_out_are_glass():
    base = {"shape": (32, 64, 3), "dtype": "uint8", "description": "Aperio x", "compression": "zlib", **TILED}
    pixels = read(written((iter([SLIDE[:32, :32], None]), base), (SMALL, {})))
    assert_same(pixels, np.hstack([SLIDE[:32, :32], np.full((32, 32, 3), 255, np.uint8)]))


def test_missing_channels_are_refused():
    data = tiff(BANDS, ome=True, metadata={"axes": "CYX"}).replace(b'SizeC="5"', b'SizeC="6"')
    with pytest.raises(SourceError, match=r"item 7.*planes are missing"):
        opened(data)


@pytest.mark.parametrize("kind", [{"ome": True}, {"imagej": True}, {}], ids=["ome", "imagej", "shaped"])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.9])
def test_a_truncated_stack_is_refused(kind, compression, kept):
    data = tiff(BANDS, metadata={"axes": "CYX"}, compression=compression, **kind)
    with pytest.raises(SourceError, match="item 7"):
        read(data[: int(kept * len(data))])


@pytest.mark.parametrize("name", ["slides/cmu-1-small-region.svs", "slides/tcga-j2k-33005.svs", "geo/cog_rgb_mask.tif"])
def test_real_files_equal_their_first_series(shared, name):
    assert_same(read(shared / "samples" / name), tifffile.imread(shared / "samples" / name))


def test_a_real_ome_tiff(shared):
    path = shared / "samples/microscopy/multi-channel.ome.tif"
    assert_bands(path, tifffile.imread(path))
