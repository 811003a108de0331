"""From a JPEG file to its quantised coefficients (Annex B), accepting only what libjpeg decodes without doubt."""

import struct
from dataclasses import dataclass
from functools import cache

import numpy as np
import simplejpeg

from tilestream._format.jpeg import entropy_decode, huffman
from tilestream._format.jpeg.tile import SOI

SOF0, SOF1, SOF2, DHT, EOI, SOS, DQT, DRI, APP0, APP14, COM = (
    0xC0, 0xC1, 0xC2, 0xC4, 0xD9, 0xDA, 0xDB, 0xDD, 0xE0, 0xEE, 0xFE,
)  # fmt: skip

_MAX_SCANS = 256  # each one walks every block, so thousands of empty ones would take minutes


class Unsupported(Exception):
    """The file is not of a kind that can be cut exactly. A general decoder may still read it."""


class Truncated(Exception):
    """The entropy-coded data ends before the image does."""


@dataclass
class Coefficients:
    """An image as blocks of quantised coefficients, MCU by MCU in the order of an interleaved scan."""

    height: int
    width: int
    sampling: list[tuple[int, int]]
    """Horizontal and vertical factor of each component."""
    quantisation: list[bytes]
    """Each component's table: 64 bytes, or 128 for 16-bit steps."""
    rgb: bool
    """Whether the components are R, G and B, and not Y, Cb and Cr."""
    blocks: np.ndarray
    nonzero: np.ndarray

    @property
    def mcu_width(self) -> int:
        return 8 * max(h for h, _ in self.sampling)

    @property
    def mcu_height(self) -> int:
        return 8 * max(v for _, v in self.sampling)

    @property
    def mcu_rows(self) -> int:
        return -(-self.height // self.mcu_height)

    @property
    def mcu_columns(self) -> int:
        return -(-self.width // self.mcu_width)

    @property
    def components(self) -> np.ndarray:
        """The component of each block of an MCU."""
        return np.array([c for c, (h, v) in enumerate(self.sampling) for _ in range(h * v)])


def parse(data: bytes) -> Coefficients:
    try:
        return _Parser(data).run()
    except (IndexError, KeyError, struct.error) as error:
        raise Unsupported("a marker is malformed") from error


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def _next_marker(data: bytes, position: int) -> tuple[int, bytes, int]:
    """The marker at a position, its parameters, and the position after them."""
    _require(data[position] == 0xFF, "bytes between markers")
    while data[position] == 0xFF:
        position += 1
    if data[position] == EOI:
        return EOI, b"", position + 1
    (length,) = struct.unpack_from(">H", data, position + 1)
    end = position + 1 + length
    _require(length >= 2 and end <= len(data), "a marker runs past the end")
    return data[position], data[position + 3 : end], end


@cache
def _standard_tables() -> bytes:
    """The tables of K.3, which a file with none of its own means. libjpeg writes them unless told to optimise."""
    data = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    marker, position, tables = 0, len(SOI), b""
    while marker != SOS:
        marker, body, position = _next_marker(data, position)
        tables += body if marker == DHT else b""
    return tables


class _Parser:
    image: Coefficients

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.quantisation: dict[int, bytes] = {}
        self.decoders = np.zeros((8, huffman.DECODER_SIZE), np.int32)  # four DC tables, then four AC tables
        self.interval = 0
        self.jfif = False
        self.adobe: int | None = None
        self.ids = b""
        self.scans = 0

    def run(self) -> Coefficients:
        _require(self.data.startswith(SOI), "not a JPEG")
        position = len(SOI)
        while True:
            marker, body, position = _next_marker(self.data, position)
            if marker == EOI:
                _require(self.scans and not self.missing_bits.any(), "incomplete scans")
                return self.image
            if marker == SOS:
                position = self._scan(body, position)
            elif marker in (SOF0, SOF1, SOF2):
                self._frame(body, progressive=marker == SOF2)
            elif marker == DHT:
                self._huffman_tables(body)
            elif marker == DQT:
                self._quantisation_tables(body)
            elif marker == DRI:
                (self.interval,) = struct.unpack(">H", body)
            elif marker == APP0:
                self.jfif |= body.startswith(b"JFIF\0") and len(body) >= 14
            elif marker == APP14 and body.startswith(b"Adobe") and len(body) >= 12:
                self.adobe = body[11]
            else:
                _require(APP0 <= marker <= APP0 + 15 or marker == COM, f"marker {marker:#x}")

    def _huffman_tables(self, body: bytes) -> None:
        while body:
            kind, slot = divmod(body[0], 16)
            size = sum(body[1:17])
            _require(kind < 2 and slot < 4 and size <= 256 and len(body) >= 17 + size, "a Huffman table's size")
            table = np.frombuffer(body, np.uint8, 16 + size, 1)
            _require(kind == 1 or max(body[17 : 17 + size], default=0) < 16, "a DC category over 15")
            _require(huffman.fill_decoder(table[:16], table[16:], self.decoders[4 * kind + slot]), "no prefix code")
            body = body[17 + size :]

    def _quantisation_tables(self, body: bytes) -> None:
        while body:
            wide, slot = divmod(body[0], 16)
            size = 64 << wide
            _require(wide < 2 and slot < 4 and len(body) > size, "a quantisation table's size")
            self.quantisation[slot] = body[1 : 1 + size]
            body = body[1 + size :]

    def _frame(self, body: bytes, progressive: bool) -> None:
        precision, height, width, count = struct.unpack_from(">BHHB", body)
        _require(not self.ids and len(body) == 6 + 3 * count, "a second or malformed frame")
        _require(precision == 8 and count in (1, 3) and height and width, "not 8-bit grey or three-channel")
        self.progressive, self.ids, self.table_slots = progressive, body[6::3], body[8::3]
        sampling = [divmod(factors, 16) for factors in body[7::3]]
        _require(all(h in (1, 2, 4) and v in (1, 2, 4) for h, v in sampling), "an unusual sampling")
        _require(len(set(self.ids)) == count, "components that share an id")
        if count == 1:
            sampling = [(1, 1)]  # A.2.2: a lone component is never interleaved, so its factors mean nothing
        self.image = image = Coefficients(height, width, sampling, [b""] * count, False, np.empty(0), np.empty(0))
        _require(len(image.components) <= 10, "more than ten blocks in an MCU")
        blocks = image.mcu_rows * image.mcu_columns * len(image.components)
        if height * width // 64 > 8 * len(self.data):  # a block takes at least one bit
            raise Truncated
        image.blocks, image.nonzero = np.zeros((blocks, 64), np.int16), np.zeros(blocks, np.int64)
        self.missing_bits = np.full((count, 64), -1)  # of each coefficient; -1 until a scan brings the first ones

    def _start_image(self) -> None:
        """Settle what libjpeg settles when it meets the first scan."""
        if not self.decoders.any():
            self._huffman_tables(_standard_tables())
        if len(self.ids) == 3 and not self.jfif:
            self.image.rgb = self.ids == b"RGB" if self.adobe is None else self.adobe == 0

    def _progression(self, body: bytes, components: list[int]) -> tuple[int, int, int, int]:
        """Check that a scan brings the next bits of its coefficients (G.1.1.1)."""
        first, last, (high, low) = body[-3], body[-2], divmod(body[-1], 16)
        if self.progressive:
            _require(last == 0 if first == 0 else first <= last < 64 and len(components) == 1, "a spectral band")
            _require(low < 14 and high in (0, low + 1), "a successive approximation")
            _require(first == 0 or self.missing_bits[components[0], 0] >= 0, "AC before DC")
        else:
            _require((first, last, high, low) == (0, 63, 0, 0), "a partial sequential scan")
        _require((self.missing_bits[components, first : last + 1] == (high or -1)).all(), "scans out of order")
        self.missing_bits[components, first : last + 1] = low
        return first, last, high, low

    def _units(self, components: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the rows and columns of a scan's units start among the blocks, and the blocks of a unit (A.2)."""
        image = self.image
        members = np.flatnonzero([c in components for c in image.components])
        size = len(image.components)
        if len(components) > 1:
            return np.arange(image.mcu_rows) * image.mcu_columns * size, np.arange(image.mcu_columns) * size, members
        h, v = image.sampling[components[0]]
        y = np.arange(-(-image.height * v // image.mcu_height))
        x = np.arange(-(-image.width * h // image.mcu_width))
        return y // v * image.mcu_columns * size + y % v * h, x // h * size + x % h, members[:1]

    def _scan(self, body: bytes, position: int) -> int:
        components = [self.ids.find(c) for c in body[1:-3:2]]
        _require(components and len(body) == 4 + 2 * body[0], "a scan's size")
        _require(components[0] >= 0 and components == sorted(set(components)), "a scan's components")
        _require(self.scans < _MAX_SCANS, "too many scans")
        if not self.scans:
            self._start_image()
        self.scans += 1
        progression = self._progression(body, components)
        image = self.image
        tables = {c: divmod(selectors, 16) for c, selectors in zip(components, body[2:-3:2], strict=True)}
        for c, (dc, ac) in tables.items():
            _require(dc < 4 and ac < 4, "a Huffman table's number")
            image.quantisation[c] = image.quantisation[c] or self.quantisation[self.table_slots[c]]
        rows, columns, offsets = self._units(components)
        owners = image.components[offsets].tolist()
        members = np.array([(b, c, tables[c][0], 4 + tables[c][1]) for b, c in zip(offsets, owners, strict=True)])

        interval = self.interval or len(rows) * len(columns)
        ends = np.empty(-(-len(rows) * len(columns) // interval), np.int64)
        plain = np.zeros((len(self.data) - position + entropy_decode.SLACK) // 4 * 4, np.uint8)
        status, position = entropy_decode.unstuff(np.frombuffer(self.data, np.uint8), position, plain, ends)
        if status == entropy_decode.OK:
            words = plain.view(">u4")[: (ends[-1] + entropy_decode.SLACK) // 4].astype(np.uint32)
            status = entropy_decode.decode_scan(
                words, ends, interval, rows, columns, members, self.decoders, progression, image.blocks, image.nonzero
            )
        if status == entropy_decode.ENDS_EARLY:
            raise Truncated
        _require(status == entropy_decode.OK, "irregular entropy-coded data")
        return position
