"""Read windows of a TIFF's first page in bounded memory. A segment is a tile or a strip."""

import io
import math
import weakref
from typing import IO

import imagecodecs
import numpy as np
import tifffile

from tilestream._ingest.decoding import limits
from tilestream._ingest.decoding.faults import decoding
from tilestream._ingest.decoding.rasters import bounds
from tilestream.errors import SourceError

CACHE_BYTES = 512 << 20
"""Holds the strips under a row of 4096-pixel windows across 40,000 RGB pixels, so that each is decoded once."""
PIECE_BYTES = 4 << 20
"""Uncompressed strips, which may hold a whole image, are read in pieces of about this size."""

_PIXELS_PER_BYTE = 100_000  # Flat tiles reach about 30,000 under zstd.


class TiffRaster:
    """Owns its stream, and closes it when dropped. For one thread at a time."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        weakref.finalize(self, stream.close)
        self._stream = stream
        self._name = name
        self._cache: dict[tuple[int, int, int], np.ndarray] = {}
        file_size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        pages = tifffile.TiffFile(stream, name="source.tif").pages
        if not pages:
            raise ValueError("the TIFF has no directory, so it is probably truncated")
        self.page = page = pages.first
        if page.dtype is None:
            raise ValueError(f"samples of {page.bitspersample} bits in format {page.sampleformat} are not supported")
        self.shape = (page.imagelength, page.imagewidth, page.samplesperpixel)
        self.dtype = page.dtype
        limits.check_shape(name, *self.shape)
        self._planes, _, _, _, self._samples = page.shaped
        self._height = page.tilelength if page.is_tiled else min(page.rowsperstrip, page.imagelength)
        self._width = page.tilewidth if page.is_tiled else page.imagewidth
        self._down = math.ceil(page.imagelength / self._height)
        self._across = math.ceil(page.imagewidth / self._width)
        self._in_pieces = _is_plain(page) and self._segment_bytes() > PIECE_BYTES
        self._check(file_size)

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        top, bottom, left, right = bounds(window, self.shape)
        out = np.empty((bottom - top, right - left, self.shape[2]), self.dtype)
        keys = [
            (plane, y, x)
            for plane in range(self._planes)
            for y in self._tops(top, bottom)
            for x in range(left - left % self._width, right, self._width)
        ]
        # Windows come in row-major order, so only what reaches beyond this one can be needed again.
        known = {key: self._cache[key] for key in keys if key in self._cache}
        self._cache, room = {}, CACHE_BYTES
        with decoding(self._name):
            for key in keys:
                plane, y, x = key
                segment = known.pop(key) if key in known else self._read(plane, y, x)
                y0, y1 = max(y, top), min(y + segment.shape[0], bottom)
                x0, x1 = max(x, left), min(x + segment.shape[1], right)
                part = segment[y0 - y : y1 - y, x0 - x : x1 - x]
                out[y0 - top : y1 - top, x0 - left : x1 - left, plane : plane + self._samples] = part
                if room > 0 and (y + segment.shape[0] > bottom or x + segment.shape[1] > right):
                    self._cache[key] = segment
                    room -= segment.nbytes
        return out

    def _segment_bytes(self) -> int:
        return self._height * self._width * self._samples * self.dtype.itemsize

    def _row_bytes(self) -> int:
        return math.ceil(self._width * self._samples * self.page.bitspersample / 8)

    def _piece_rows(self) -> int:
        return max(1, PIECE_BYTES // self._row_bytes()) if self._in_pieces else self._height

    def _tops(self, top: int, bottom: int) -> list[int]:
        """The first row of each segment, or piece of a strip, between two rows."""
        step = self._piece_rows()
        return [
            y
            for start in range(top - top % self._height, bottom, self._height)
            for y in range(start, min(start + self._height, bottom), step)
            if y + step > top
        ]

    def _read(self, plane: int, y: int, x: int) -> np.ndarray:
        page = self.page
        index = (plane * self._down + y // self._height) * self._across + x // self._width
        skipped = y % self._height
        rows = min(self._piece_rows(), self._height - skipped, self.shape[0] - y)
        shape = (rows, min(self._width, self.shape[1] - x), self._samples)
        offset, count = page.dataoffsets[index], page.databytecounts[index]
        if not offset or not count:  # GDAL leaves out segments that hold only the no-data value.
            return np.broadcast_to(np.array(page.nodata).astype(self.dtype), shape)
        if self._in_pieces:
            if (skipped + rows) * self._row_bytes() > count:
                raise ValueError(f"strip {index} is too short")
            data = self._bytes(offset + skipped * self._row_bytes(), rows * self._row_bytes())
            return self._unpack(data).reshape(shape)
        segment = page.decode(self._bytes(offset, count), index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        assert segment[0] is not None
        return segment[0][0, :rows, : shape[1]].reshape(shape)  # The reshape refuses a segment that came out short.

    def _bytes(self, offset: int, count: int) -> bytes:
        self._stream.seek(offset)
        data = self._stream.read(count)
        if len(data) < count:
            raise ValueError("the file is truncated")
        return data

    def _unpack(self, data: bytes) -> np.ndarray:
        page = self.page
        if page.fillorder == 2:
            data = bytes(imagecodecs.bitorder_decode(data))
        stored = self.dtype.newbyteorder(page.parent.byteorder)
        if page.bitspersample == 8 * self.dtype.itemsize:
            return np.frombuffer(data, stored)
        return imagecodecs.packints_decode(data, stored, page.bitspersample, runlen=self._width * self._samples)

    def _check(self, file_size: int) -> None:
        page, name = self.page, self._name
        if page.imagedepth > 1:
            raise SourceError(f"{name} is a volume of {page.imagedepth} slices; pass the slices as arrays")
        if page.is_reduced and page.subifds:
            raise SourceError(f"{name} starts with a preview, as camera raw files do; develop it to a TIFF or JPEG")
        # A tile may overhang a small image, but not by any amount.
        limit = min(limits.MAX_SEGMENT_BYTES, max(1 << 28, 4 * page.nbytes))
        if not self._in_pieces and self._segment_bytes() > limit:
            raise SourceError(
                f"{name} claims {'tiles' if page.is_tiled else 'compressed strips'} of {self._width:,} x "
                f"{self._height:,} pixels; the limit for one is {limit:,} bytes. If that is real, rewrite it with "
                "smaller tiles: gdal_translate -co TILED=YES"
            )
        limits.check_plausible(name, *self.shape[:2], file_size, max(1, _PIXELS_PER_BYTE // self.shape[2]))
        needed = self._planes * self._down * self._across
        if min(len(page.dataoffsets), len(page.databytecounts)) < needed:
            raise ValueError(f"its size needs {needed:,} tiles or strips, and it has {len(page.dataoffsets):,}")
        ends = [offset + count for offset, count in zip(page.dataoffsets, page.databytecounts, strict=False) if count]
        if not ends or max(ends) > file_size:
            raise ValueError("the file is truncated")


def _is_plain(page: tifffile.TiffPage) -> bool:
    """Whether any row can be found and read without the rows before it."""
    return (
        not page.is_tiled
        and page.compression == 1
        and page.predictor == 1
        and not page.is_subsampled
        and isinstance(page.bitspersample, int)
        and page.dtype is not None
        and (page.dtype.kind in "bu" or page.bitspersample == 8 * page.dtype.itemsize)
    )
