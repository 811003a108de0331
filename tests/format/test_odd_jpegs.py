"""JPEGs that depart from the standard and lose nothing by it are stored like their clean twins."""

import re
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageFile

from tests.decoding.support import encoded, opened, read
from tests.support.pictures import jpeg, photo, reference, store
from tilestream._codecs.jpeg import cut, parse
from tilestream.errors import SourceError

SOF0, DHT, EOI, SOS, DQT = (bytes([0xFF, code]) for code in (0xC0, 0xC4, 0xD9, 0xDA, 0xDB))
RST = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
TEM = b"\xff\x01"
JUNK = b"junk\x00\xff\x00\x12" * 4
VIDEO = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(300_000) + EOI + SOS

PIXELS = photo(100, 330)
TURNED = 6  # so that an orientation that is lost shows
CLEAN = {
    "baseline": jpeg(PIXELS, TURNED),
    "restarts": jpeg(PIXELS, TURNED, restart_marker_blocks=5),
    "progressive": jpeg(PIXELS, TURNED, progressive=True, restart_marker_blocks=5),
    "grey": jpeg(PIXELS[..., 0], TURNED),
}
SEQUENTIAL, COLOUR, RESTARTS = ("baseline", "restarts", "grey"), ("baseline", "restarts"), ("restarts", "progressive")


def marker(code, body):
    return struct.pack(">BBH", 0xFF, code, len(body) + 2) + body


def span(file, code):
    start = file.index(code)
    return start, start + 2 + int.from_bytes(file[start + 2 : start + 4])


def before(code, extra, count=1):
    return lambda file: file.replace(code, extra + code, count)


def patched(file, at, new):
    return file[:at] + new + file[at + len(new) :]


def without(file, code):
    start, end = span(file, code)
    return file[:start] + file[end:]


def spectral(parameters):
    return lambda file: patched(file, span(file, SOS)[1] - 3, bytes(parameters))


def adobe(transform):
    return lambda file: before(DQT, marker(0xEE, b"Adobe\0d\0\0\0\0" + bytes([transform])))(without(file, b"\xff\xe0"))


def ids(numbers):
    def change(file):
        data, frame, scan = bytearray(file), file.index(SOF0), file.index(SOS)
        data[frame + 10 : frame + 19 : 3] = data[scan + 5 : scan + 11 : 2] = bytes(numbers)
        return bytes(data)

    return change


def wide_steps(file):
    start, end = span(file, DQT)
    steps = np.frombuffer(file[start + 5 : end], np.uint8).astype(">u2")
    return file[:start] + marker(0xDB, b"\x10" + steps.tobytes()) + file[end:]


def unused_selectors(file):
    """Every scan of AC coefficients names a DC table that cannot exist."""
    data = bytearray(file)
    for match in re.finditer(rb"\xff\xda\x00\x08", file):
        data[match.start() + 6] |= 0xF0
    return bytes(data)


NO_PREFIX_CODE = bytes([3] + [0] * 15) + b"abc"
ODDITIES = {
    "junk between markers": (CLEAN, before(DHT, JUNK, -1)),
    "junk before the frame": (CLEAN, before(DQT, JUNK * 2000)),
    "fill bytes between markers": (CLEAN, before(SOS, b"\xff" * 5, -1)),
    "a sequential scan that ends at coefficient 0": (SEQUENTIAL, spectral([0, 0, 0])),
    "a sequential scan with progressive parameters": (SEQUENTIAL, spectral([5, 70, 0x21])),
    "junk before EOI": (CLEAN, before(EOI, JUNK * 2000)),
    "fill bytes and a zero before EOI": (CLEAN, before(EOI, b"\xff\xff\x00")),
    "junk before restart markers": (RESTARTS, before(RST[1], JUNK * 500, -1)),
    "fill bytes before restart markers": (RESTARTS, before(RST[1], b"\xff\xff", -1)),
    "TEM before restart markers": (RESTARTS, before(RST[1], TEM + JUNK, -1)),
    "a reserved marker before a restart marker": (RESTARTS, before(RST[1], b"\xff\x42" + JUNK)),
    "the previous restart marker again": (RESTARTS, before(RST[1], RST[0])),
    "a restart marker with a far number": (RESTARTS, lambda file: file.replace(RST[1], RST[5], 1)),
    "no EOI": (CLEAN, lambda file: file[:-2]),
    "half an EOI": (CLEAN, lambda file: file[:-1]),
    "padding in place of EOI": (CLEAN, lambda file: file[:-2] + bytes(50_000)),
    "restart markers in the header": (CLEAN, before(DQT, RST[3] + RST[0])),
    "restart markers after the data": (CLEAN, before(EOI, RST[6] + JUNK + RST[2])),
    "TEM in the header": (CLEAN, before(DQT, TEM)),
    "TEM after the data": (CLEAN, before(EOI, TEM)),
    "DNL in the header": (CLEAN, before(SOS, marker(0xDC, b"\0\7"))),
    "DNL after the data": (CLEAN, before(EOI, marker(0xDC, b"\0\x64"))),
    "a comment after the data": (CLEAN, before(EOI, marker(0xFE, EOI + SOS))),
    "an empty APPn": (CLEAN, before(DQT, marker(0xE5, b""))),
    "an APPn of length 0": (CLEAN, before(DQT, b"\xff\xe5\0\0")),
    "a comment of length 1": (CLEAN, before(DQT, b"\xff\xfe\0\1")),
    "a short JFIF marker": (CLEAN, before(DQT, marker(0xE0, b"JFIF\0"))),
    "a short Adobe marker": (CLEAN, before(DQT, marker(0xEE, b"Adobe"))),
    "a short ICC profile": (CLEAN, before(DQT, marker(0xE2, b"ICC_PROFILE\0"))),
    "a short Photoshop resource": (CLEAN, before(DQT, marker(0xED, b"Photoshop 3.0\x008BIM\4\4"))),
    "a large preview": (CLEAN, before(DQT, marker(0xE4, jpeg(photo(300, 400))))),
    "an unknown JFIF version": (CLEAN, lambda file: file.replace(b"JFIF\0\1", b"JFIF\0\7", 1)),
    "an unknown Adobe transform": (CLEAN, adobe(9)),
    "one id for all components": (COLOUR, ids([1, 1, 1])),
    "one id for both chroma components": (COLOUR, ids([0, 2, 2])),
    "sampling factors of 3 for grey": (["grey"], lambda file: patched(file, file.index(SOF0) + 11, b"\x33")),
    "empty table markers": (CLEAN, before(DQT, marker(0xC4, b"") + marker(0xDB, b""))),
    "an unused Huffman table that is no code": (CLEAN, before(DQT, marker(0xC4, b"\x03" + NO_PREFIX_CODE))),
    "a broken Huffman table that is redefined": (CLEAN, before(DQT, marker(0xC4, b"\x10" + NO_PREFIX_CODE))),
    "one standard Huffman table left out": (SEQUENTIAL, lambda file: without(file, DHT)),
    "selectors of tables that are not used": (["progressive"], unused_selectors),
    "an unused arithmetic table": (CLEAN, before(DQT, marker(0xCC, b"\x00\x10"))),
    "quantisation tables unused and redefined": (CLEAN, before(DQT, marker(0xDB, b"\3" + bytes(64) + bytes(65)))),
    "a quantisation table redefined after its use": (
        ["progressive"],
        lambda file: patched(file, file.rindex(SOS), marker(0xDB, bytes(65)) + file[file.rindex(SOS) :]),
    ),
    "small steps in 16 bits": (CLEAN, wide_steps),
    "a video after EOI": (CLEAN, lambda file: file + VIDEO),
    "a second image after EOI": (CLEAN, lambda file: file + jpeg(photo(400, 400), quality=98)),
    "zeros after EOI": (CLEAN, lambda file: file + bytes(100_000)),
    "fill bytes after EOI": (CLEAN, lambda file: file + b"\xff" * 100_000),
}


def cases(but=()):
    chosen = [(name, kind) for name, (kinds, _) in ODDITIES.items() for kind in kinds if name not in but]
    values = [pytest.param(CLEAN[kind], ODDITIES[name][1], id=f"{name}, {kind}") for name, kind in chosen]
    return pytest.mark.parametrize(("clean", "change"), values)


def stored_tiles(file, folder):
    """The pixels, and the size of each object that holds tiles."""
    pixels = np.asarray(store([file], folder).images[0])
    assert list(folder.glob("tiles-*/*-jpeg-*")) and not list(folder.glob("tiles-*/*-zstd-*"))
    return pixels, sorted(path.stat().st_size for path in folder.glob("tiles-*/*/c.*"))


@pytest.fixture(scope="module")
def clean_sizes(tmp_path_factory):
    return {file: stored_tiles(file, tmp_path_factory.mktemp(kind))[1] for kind, file in CLEAN.items()}


@cases()
def test_an_odd_file_is_stored_like_the_clean_one(tmp_path, clean_sizes, clean, change):
    odd = change(clean)
    assert odd != clean
    assert cut.cut(odd, 256) == cut.cut(clean, 256)
    pixels, sizes = stored_tiles(odd, tmp_path / "odd")
    assert np.array_equal(pixels, reference(clean))
    assert sizes and sizes == clean_sizes[clean]


@cases()
@pytest.mark.parametrize("lenient", [False, True])
def test_an_odd_file_decodes_for_other_codecs(monkeypatch, clean, change, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    assert np.array_equal(read(change(clean)), read(clean))
    assert opened(change(clean)).orientation == TURNED


@cases(but=["junk before EOI", "padding in place of EOI"])  # bytes where data should be are data to any decoder
def test_an_oddity_does_not_hide_missing_data(clean, change):
    odd = change(clean[:-12] + EOI)
    with pytest.raises((parse.Truncated, parse.Unsupported)):  # after the latter, ingest decodes the pixels
        cut.cut(odd, 256)
    with pytest.raises(SourceError, match="truncated"):
        read(odd)


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("lenient", [False, True])
def test_one_byte_less_than_all_the_data_is_an_error(monkeypatch, kind, lenient):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    with pytest.raises(parse.Truncated):
        cut.cut(CLEAN[kind][:-3], 256)
    with pytest.raises(SourceError, match="truncated"):
        read(CLEAN[kind][:-3])


@pytest.mark.parametrize("codec", ["exact", "zstd"])
def test_a_file_that_ends_between_two_scans_is_an_error(tmp_path, codec):
    file = CLEAN["progressive"]
    with pytest.raises(SourceError, match="truncated"):
        store([file[: file.rindex(DHT)]], tmp_path / "store", codec=codec)


def test_a_scan_after_the_last_is_left_to_libjpeg():
    file = CLEAN["progressive"]
    with pytest.raises(parse.Unsupported, match="surplus"):
        cut.cut(file[:-2] + file[file.rindex(SOS) :], 256)


def test_a_lost_restart_interval_is_not_closed_up():
    file = CLEAN["restarts"]
    with pytest.raises(parse.Unsupported):
        cut.cut(file[: file.index(RST[1])] + file[file.index(RST[2]) :], 256)


def test_the_second_image_of_an_mpo_does_not_change_the_first():
    first, second = Image.fromarray(PIXELS), Image.fromarray(photo(400, 400))
    file = encoded(first, "MPO", save_all=True, append_images=[second])
    assert cut.cut(opened(file).jpeg, 256) == cut.cut(encoded(first, "JPEG"), 256)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("name", ["junk before the frame", "TEM in the header", "no EOI", "an unknown JFIF version"])
def test_cmyk_may_be_odd_but_not_short(name, progressive):
    clean = encoded(Image.fromarray(PIXELS).convert("CMYK"), "JPEG", progressive=progressive)
    clean = clean[:2] + marker(0xE0, b"JFIF\0\1" + bytes(8)) + clean[2:]
    _, change = ODDITIES[name]
    assert np.array_equal(read(change(clean)), reference(clean))
    with pytest.raises(SourceError, match="truncated"):
        read(change(clean[:-12] + EOI))


@pytest.mark.parametrize("name", ["junk before the frame", "TEM in the header", "a video after EOI", "a large preview"])
def test_twelve_bits_may_be_odd_but_not_short(name):
    clean = bytes(imagecodecs.jpeg8_encode(PIXELS.astype(np.uint16) * 16, bitspersample=12))
    _, change = ODDITIES[name]
    assert np.array_equal(read(change(clean)), imagecodecs.jpeg_decode(clean))
    with pytest.raises(SourceError, match="truncated"):
        read(change(clean)[: -len(VIDEO) - 200 if "video" in name else -200])
