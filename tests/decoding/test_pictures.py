import io
import sys
import warnings

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.decoding.support import assert_same, encoded, noise, opened, read, tiff
from tilestream.errors import SourceError


def test_the_decoder_is_chosen_by_content(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(noise(6, 6, 4), "PNG"))
    assert opened(tmp_path / "a.jpg").jpeg is None
    assert_same(read(tmp_path / "a.jpg"), noise(6, 6, 4))


def test_a_jpeg_is_handed_over_undecoded(monkeypatch):
    data = encoded(noise(20, 30, 3), "JPEG")
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    assert opened(data).jpeg == opened(data, channels=3).jpeg == opened(data, channels=4).jpeg == data


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_keeps_16_bits(channels):
    pixels = noise(9, 7, channels, dtype="uint16")
    assert_same(read(imagecodecs.png_encode(pixels)), pixels)


def test_other_deep_formats_keep_their_bits():
    pixels = noise(16, 24, 3, dtype="uint16")
    assert_same(read(imagecodecs.jpeg2k_encode(pixels, reversible=True)), pixels)
    assert_same(read(b"P6 24 16 65535\n" + pixels.astype(">u2").tobytes()), pixels)
    assert_same(read(b"P5 24 16 65535\n" + pixels[:, :, 0].astype(">u2").tobytes()), pixels[:, :, 0])
    avif = imagecodecs.avif_encode(pixels % 1024, bitspersample=10, speed=10)
    assert_same(read(avif), imagecodecs.avif_decode(avif))
    jpeg = imagecodecs.jpeg8_encode(pixels % 4096, bitspersample=12)
    assert_same(read(jpeg), imagecodecs.jpeg_decode(jpeg))


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
@pytest.mark.parametrize(
    ("dtype", "bits"), [("u1", 1), ("u1", 4), ("u1", 8), ("i1", 8), ("u2", 12), ("u2", 15), ("i2", 12), ("u4", 20)]
)
def test_jpeg_2000_keeps_its_values_unless_it_is_a_shallow_picture(container, count, dtype, bits):
    low = -(2 ** (bits - 1)) if dtype[0] == "i" else 0
    pixels = np.random.default_rng(0).integers(low, low + 2**bits, (20, 30, count)).astype(dtype)
    data = imagecodecs.jpeg2k_encode(pixels, codecformat=container, bitspersample=bits, reversible=True, planar=False)
    scaled = bits < 8 and count <= 4
    assert_same(read(data), np.asarray(Image.open(io.BytesIO(data))) if scaled else pixels)
    assert opened(data).bands == (count > 4)
    if count == 1:
        assert_same(read(data, mask=True), pixels)


def test_a_sentinel_band_keeps_its_values(shared):
    path = shared / "samples/geo/sentinel2-15bit.jp2"
    assert_same(read(path), imagecodecs.imread(path))


@pytest.mark.parametrize("maximum", [1, 2, 20, 255, 256, 4095, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_pnm_pictures_equal_pillow_and_masks_keep_their_ids(maximum, kind):
    stored = np.dtype(">u2" if maximum > 255 else "u1")
    pixels = np.random.default_rng(0).integers(0, maximum + 1, (5, 7, 3 if kind in (3, 6) else 1)).astype(stored)
    body = pixels.tobytes() if kind > 3 else b"# 1 2\n" + " ".join(map(str, pixels.ravel())).encode()
    data = f"P{kind} 7 5 {maximum}\n".encode() + body
    raw = pixels.astype(stored.newbyteorder("="))
    pillows = np.asarray(Image.open(io.BytesIO(data)))
    pillows = pillows.astype(np.uint16) if pillows.dtype == np.int32 else pillows
    assert_same(read(data), raw if kind in (3, 6) and maximum > 255 else pillows)
    if kind in (2, 5):
        assert_same(read(data, mask=True), raw)
    for mask in (False, True):
        with pytest.raises(SourceError, match="item 7"):
            read(data[:-9], mask=mask)


def test_a_shallow_ppm_mask_has_raw_ids_but_scaled_colours():
    assert read(b"P6 2 1 3\n\0\0\0\2\2\2", mask=True).ravel().tolist() == [0, 2]
    colours = {(0, 0, 0): 0, (255, 0, 0): 4}
    assert read(b"P6 2 1 3\n\0\0\0\3\0\0", mask=True, colours=colours).ravel().tolist() == [0, 4]


def test_one_bit_pixels_are_true_booleans():
    assert read(encoded(noise(5, 9, dtype="bool"), "PNG")).view(np.uint8).max() == 1


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "TIFF")])
def test_cmyk_and_palette_equal_pillows_conversion(mode, kind):
    image = Image.frombytes("CMYK", (12, 9), noise(9, 12, 4).tobytes())
    data = encoded(image if mode == "CMYK" else image.convert("RGB").quantize(20), kind)
    picture = opened(data)
    assert picture.jpeg is None and not picture.bands and "converted to RGB" in picture.notes[0]
    assert_same(read(data), np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))


def test_a_transparent_palette_gives_alpha():
    assert read(encoded(Image.new("P", (3, 2)), "PNG", transparency=0)).shape == (2, 3, 4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_orientation_is_reported_and_not_applied(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(noise(8, 16, 3), kind, exif=exif)
    assert (opened(data).orientation, read(data).shape) == (orientation, (8, 16, 3))
    image = Image.open(io.BytesIO(data))
    turned = opened(image).orientation > 4
    assert read(image).shape[:2] == (
        ImageOps.exif_transpose(image).size if turned else ImageOps.exif_transpose(image).size[::-1]
    )


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_png_exif_after_the_pixels(dtype):
    exif = Image.Exif()
    exif[0x0112] = 8
    tagged = encoded(noise(2, 2), "PNG", exif=exif)
    chunk = tagged[tagged.index(b"eXIf") - 4 : tagged.index(b"IDAT") - 4]
    data = imagecodecs.png_encode(noise(4, 6, 3, dtype=dtype))
    assert opened(data[:-12] + chunk + data[-12:]).orientation == 8


@pytest.mark.parametrize(
    ("directory", "orientation"),
    [
        (b"\x00\x09" + b"\x01\x12\x00\x03\0\0\0\x01\0\x06\0\0" + b"\x01", 6),  # Ends early.
        (b"\x00\x01" + b"\x01\x12\x00\x03\0\0\0\x01\0\x00\0\0" + bytes(4), 1),  # Orientation 0.
        (b"\x00\x01" + b"\x01\x0e\x00\x02\0\0\xff\xff\0\0\xff\xff" + bytes(4), 1),  # Points outside.
        (b"\0\2" + b"\1\x0f\0\2\0\0\0\x14\0\0\x13\x88" + b"\1\x12\0\3\0\0\0\1\0\6\0\0", 6),  # A value is cut off.
    ],
)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_odd_exif_raises_no_warning(kind, directory, orientation):
    data = encoded(noise(8, 8, 3), kind, exif=b"Exif\0\0MM\0*\0\0\0\x08" + directory)
    filters = list(warnings.filters)
    assert (opened(data).orientation, read(data).shape) == (orientation, (8, 8, 3)) and warnings.filters == filters


@pytest.mark.parametrize("kind", ["GIF", "PNG", "MPO"])
def test_the_first_frame_is_kept_and_noted(kind):
    first, second = Image.new("RGB", (8, 8), "white"), Image.new("RGB", (8, 8), "black")
    data = encoded(first, kind, save_all=True, append_images=[second])
    assert read(data).min() == 255
    assert any("several" in note for note in opened(data).notes)


@pytest.mark.parametrize(("count", "channels", "mode"), [(3, 1, "L"), (4, 1, "L"), (4, 2, "LA"), (3, 2, "L")])
def test_colour_to_grey_equals_pillow(count, channels, mode):
    image = Image.fromarray(noise(40, 50, count))
    assert_same(read(image, channels=channels), np.asarray(image.convert(mode)))


def test_grey_keeps_depth_and_only_grey_jpegs_stay_jpegs():
    assert read(np.full((2, 2, 3), 65535, np.uint16), channels=1).tolist() == [[[65535]] * 2] * 2
    assert read(np.full((2, 2, 3), 0.5, np.float32), channels=1).max() == 0.5
    assert opened(encoded(noise(8, 8, 3), "JPEG"), channels=1).jpeg is None
    assert opened(encoded(noise(8, 8), "JPEG"), channels=1).jpeg is not None


def test_bands_are_never_dropped():
    assert [opened(noise(4, 4, count)).bands for count in (1, 2, 3, 4, 5)] == [False, True, False, True, True]
    assert not opened(tiff(noise(4, 4, 4), photometric="rgb", extrasamples=["unassalpha"])).bands
    infrared = tiff(noise(4, 4, 4), photometric="rgb", extrasamples=["unspecified"])
    assert_same(read(infrared, channels=4), noise(4, 4, 4))
    with pytest.raises(SourceError, match="item 7 has 4 bands, but channels=3"):
        opened(infrared, channels=3)


def test_arrays_become_native():
    assert_same(read(noise(3, 4, dtype=">u2")), noise(3, 4, dtype="uint16"))


def test_a_missing_heic_decoder_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(SourceError, match="pip install pillow-heif"):
        opened(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
