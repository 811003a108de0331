"""Read windows of a TIFF's pages in bounded memory. A segment is a tile or a strip."""

import io
import math
import posixpath
import weakref
from typing import IO

import imagecodecs
import numpy as np
import tifffile

from tilestream._ingest.decoding import limits
from tilestream._ingest.decoding.faults import decoding
from tilestream._ingest.decoding.rasters import bounds
from tilestream._ingest.decoding.tiff_series import Plane, Selection
from tilestream._ingest.records import Raster
from tilestream.errors import SourceError

CACHE_BYTES = 512 << 20
"""Holds the strips under a row of 4096-pixel windows across 40,000 RGB pixels, so that each is decoded once."""
PIECE_BYTES = 4 << 20
"""Uncompressed strips, which may hold a whole image, are read in pieces of about this size."""

_PIXELS_PER_BYTE = 100_000  # Flat tiles reach about 30,000 under zstd.


class OpenTiff:
    """Owns its stream, and closes it when dropped."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        weakref.finalize(self, stream.close)
        self.stream = stream
        self.name = name
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        # By its name tifffile finds a file in its own OME-XML, and knows the 64-bit offsets of NDPI.
        self.file = tifffile.TiffFile(stream, name=posixpath.basename(name))

    def raster(self, selection: Selection) -> Raster:
        room = CACHE_BYTES // len(selection.planes)
        rasters = [TiffRaster(self, plane, room) for plane in selection.planes]
        if len(rasters) == 1:
            return rasters[0]
        raster = _PagesAsRows(rasters) if selection.rows else _PagesAsBands(rasters)
        height, width, channels = raster.shape
        limits.check_shape(self.name, height, width, channels)
        limits.check_plausible(self.name, height, width, self.size, max(1, _PIXELS_PER_BYTE // channels))
        return raster


class _PagesAsBands:
    def __init__(self, pages: list["TiffRaster"]) -> None:
        self._pages = pages
        self.shape = (*pages[0].shape[:2], sum(page.shape[2] for page in pages))
        self.dtype = np.result_type(*{page.dtype for page in pages})

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        return np.concatenate([page[window] for page in self._pages], axis=2, dtype=self.dtype)


class _PagesAsRows:
    def __init__(self, pages: list["TiffRaster"]) -> None:
        self._pages = pages
        self.shape = (len(pages), *pages[0].shape[:2])
        self.dtype = pages[0].dtype

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        top, bottom, left, right = bounds(window, self.shape)
        out = np.empty((bottom - top, right - left, self.shape[2]), self.dtype)
        for row, page in zip(out, self._pages[top:bottom], strict=True):
            row[:] = page[left:right, :][:, :, 0]
        return out


class TiffRaster:
    """One page, which keeps its file open. For one thread at a time."""

    def __init__(self, tiff: OpenTiff, plane: Plane, cache_bytes: int) -> None:
        self._tiff = tiff
        self._name = name = tiff.name
        self._cache: dict[tuple[int, int, int], np.ndarray] = {}
        self._cache_bytes = cache_bytes
        # Of the later pages of a series, tifffile reads only where the data lies. The rest is as in its key frame.
        self._frame, self._shift = plane
        page = self._frame.keyframe
        assert page is not None
        self.page = page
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
        self._check(tiff.size)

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
        self._cache, room = {}, self._cache_bytes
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
        offset, count = self._frame.dataoffsets[index], self._frame.databytecounts[index]
        if not offset or not count:  # GDAL leaves out segments that hold only the no-data value.
            return np.broadcast_to(np.array(page.nodata).astype(self.dtype), shape)
        if self._in_pieces:
            if (skipped + rows) * self._row_bytes() > count:
                raise ValueError(f"strip {index} is too short")
            data = self._bytes(offset + skipped * self._row_bytes(), rows * self._row_bytes())
            return self._unpack(data).reshape(shape)
        tables = self._frame.jpegtables or page.jpegtables
        segment = page.decode(self._bytes(offset, count), index, jpegtables=tables, jpegheader=page.jpegheader)
        assert segment[0] is not None
        return segment[0][0, :rows, : shape[1]].reshape(shape)  # The reshape refuses a segment that came out short.

    def _bytes(self, offset: int, count: int) -> bytes:
        self._tiff.stream.seek(offset + self._shift)
        data = self._tiff.stream.read(count)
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
        offsets, counts = self._frame.dataoffsets, self._frame.databytecounts
        if min(len(offsets), len(counts)) < needed:
            raise ValueError(f"its size needs {needed:,} tiles or strips, and it has {len(offsets):,}")
        ends = [offset + count for offset, count in zip(offsets, counts, strict=False) if count]
        if not ends or max(ends) + self._shift > file_size:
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
