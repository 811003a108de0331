"""A TIFF page's JPEG tiles as they lie in the file, to be re-cut."""

from functools import cached_property
from typing import Any

from tifffile import COMPRESSION, PHOTOMETRIC, TiffPage

from tilestream._codecs.jpeg import independent, parse
from tilestream._codecs.jpeg.tile import EOI, SOI
from tilestream._common import ceil_div
from tilestream._format.part import MAX_TILE, MIN_TILE
from tilestream._ingest.readers.faults import decoding
from tilestream._ingest.readers.tiff.raster import OpenTiff
from tilestream._ingest.records import JpegTiles, NotRecut
from tilestream.errors import SourceError

_CHANNELS: dict[int, int] = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3}


def can_recut(page: TiffPage) -> bool:
    """A store's tiles are square, and each has to be one of the file's."""
    side = page.tilewidth
    return (
        page.compression == COMPRESSION.JPEG
        and page.jpegheader is None  # an NDPI's tiles are the restart intervals of one JPEG
        and page.tilelength == side
        and 0 < side <= MAX_TILE
        and side % MIN_TILE == 0
        and page.bitspersample == 8
        and page.dtype == "uint8"
        and page.shaped[-1] == page.samplesperpixel == _CHANNELS.get(page.photometric)
    )


class TiffTiles(JpegTiles):
    def __init__(self, tiff: OpenTiff, page: TiffPage) -> None:
        self._tiff, self._page = tiff, page
        self.shape, self.side = (page.imagelength, page.imagewidth, page.samplesperpixel), page.tilewidth
        # As in tifffile: the tag says that components are RGB, unless the tiles are JFIF files.
        self._rgb = True if page.photometric == PHOTOMETRIC.RGB and not page.is_jfif else None

    def recut(self, window: tuple[slice, slice]) -> list[bytes]:
        rows, columns = (range(side.start // self.side, ceil_div(side.stop, self.side)) for side in window)
        numbers = [y * ceil_div(self.shape[1], self.side) + x for y in rows for x in columns]
        held = [n for n in numbers if self._page.dataoffsets[n] and self._page.databytecounts[n]]
        tiles = dict(zip(held, self._recut(held), strict=True))
        return [tiles.get(number) or self._blank for number in numbers]

    def _recut(self, numbers: list[int]) -> list[bytes]:
        page, handle, name = self._page, self._tiff.file.filehandle, self._tiff.name
        with decoding(name):
            spans = [page.dataoffsets[n] for n in numbers], [page.databytecounts[n] for n in numbers]
            segments: Any = handle.read_segments(*spans, lock=handle.lock) if numbers else ()
            found = {place: data for data, place in segments}
        tables = page.jpegtables.rpartition(EOI)[0] if page.jpegtables else SOI
        files = [tables + found[place].removeprefix(SOI) for place in range(len(numbers))]
        try:
            return independent.recut(files, (self.side, self.side, self.shape[2]), self._rgb)
        except parse.Truncated:
            raise SourceError(f"{name} is damaged: the JPEG data of a tile ends early; replace or remove it") from None
        except parse.Unsupported as error:
            raise NotRecut from error

    @cached_property
    def _blank(self) -> bytes:
        """For a tile that the file leaves out."""
        first = next(number for number, count in enumerate(self._page.databytecounts) if count)
        return independent.flat(self._recut([first])[0], int(self._page.nodata))
