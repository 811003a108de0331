"""Which pages of a TIFF make up its image: the main series, and every channel of its first plane."""

import math
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tifffile import PHOTOMETRIC, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from tilestream._ingest.decoding import axes
from tilestream._ingest.decoding.rasters import FIRST_FRAME
from tilestream.errors import SourceError

_CHANNEL_AXES = "CSE"  # tifffile's letters for channel, sample and wavelength.
_FRAME_AXES = "ZTRMAPHLV"  # Depth, time, position, mosaic, angle, phase, lifetime, exposure and event.
_SIDE_IMAGE = re.compile(r"^(label|macro|thumbnail|overview|preview)(\b|_)", re.IGNORECASE | re.MULTILINE)
_BIO_FORMATS_SIDE_IMAGES = ("label image", "macro image")
_THUMBNAIL_RATIO = 16
"""A first image with this many times fewer pixels than another is its thumbnail, even if nothing says so."""
_PAGE_NUMBER = 297


class Plane(NamedTuple):
    page: TiffPage | TiffFrame
    shift: int = 0
    """Bytes from the page's data to this plane's. ImageJ writes only one directory for a large file."""


@dataclass
class Selection:
    planes: list[Plane]
    notes: list[str] = field(default_factory=list)
    rows: bool = False
    """Whether each plane is a row, (width, channels), which is how tifffile saves an array of many bands."""
    doubt: str | None = None
    """A warning, if `rows` is a guess."""


def select(file: TiffFile, name: str, mask: bool, channels: int | None) -> Selection:
    if not file.pages:
        raise ValueError("the TIFF has no directory, so it is probably truncated")
    first = file.pages.first
    _check_layout(file, name)
    if _ends_early(file):
        if len(file.pages) > 1 or file.is_imagej or file.is_shaped or first.software == "tifffile.py":
            raise ValueError("the file is truncated: some of its pages are missing")
        return Selection([Plane(first)], ["TIFF points to a further page that it does not have"])
    if len(file.pages) == 1 and not _has_planes_without_pages(file):
        return Selection([Plane(first)], ["one file of an OME-TIFF set, read alone"] if _is_one_of_set(file) else [])

    images = _images(file)
    series = _main(images)
    if series.transform is not None:
        raise SourceError(f"{name} is a TIFF of the kind {series.kind!r}, whose values need scaling; pass its array")
    selection = _channels(file, series, images, name, mask, channels)
    if max(len(file.pages), _plane_count(series)) > len(selection.planes):
        selection.notes.append(FIRST_FRAME)
    if any(other.keyframe.is_mask for other in file.series):
        selection.notes.append("TIFF's internal no-data mask kept only for on='foreground'")
    return selection


def _check_layout(file: TiffFile, name: str) -> None:
    first = file.pages.first
    if first.is_reduced and first.subifds:
        raise SourceError(f"{name} starts with a preview, as camera raw files do; develop it to a TIFF or JPEG")


def _ends_early(file: TiffFile) -> bool:
    """Whether the chain of directories leads out of the file. tifffile only logs that, and gives the pages before."""
    layout, stream = file.tiff, file.filehandle
    last = file.pages[len(file.pages) - 1]
    if last.is_virtual:
        return False
    stream.seek(last.offset + layout.tagnosize + _tag_count(last) * layout.tagsize)
    return any(stream.read(layout.offsetsize))


def _tag_count(page: TiffPage | TiffFrame) -> int:
    layout, stream = page.parent.tiff, page.parent.filehandle
    stream.seek(page.offset)
    return struct.unpack(layout.tagnoformat, stream.read(layout.tagnosize))[0]


def _has_planes_without_pages(file: TiffFile) -> bool:
    # A lone page often carries the description of the stack that it was cut from, so that alone proves nothing.
    may_have = file.is_imagej or file.is_stk or '"truncated": true' in file.pages.first.description
    return may_have and file.series[0].is_truncated


def _is_one_of_set(file: TiffFile) -> bool:
    return len(set(re.findall(r'FileName="([^"]*)"', file.ome_metadata or ""))) > 1


def _images(file: TiffFile) -> list[TiffPageSeries]:
    """The series, without transparency masks and the labels, macro photos and thumbnails of slides."""

    def accompanies(series: TiffPageSeries) -> bool:
        page = series.keyframe
        text = series.name if series.kind == "ome" else f"{series.name}\n{page.description}"
        return page.is_mask or page.is_reduced or bool(_SIDE_IMAGE.search(text))

    first = file.series[0]
    others = [series for series in file.series[1:] if not accompanies(series)]
    if not accompanies(first):
        return [first, *others]
    if not others:
        return file.series
    if first.keyframe.is_mask or (first.kind == "ome" and first.name in _BIO_FORMATS_SIDE_IMAGES):
        return others
    # Anyone may call a picture "Overview of the harbour" or a mask "label", so its rival has to look the part.
    area = math.prod(_size(first))
    return others if any(math.prod(_size(s)) > area or _outranks(s, first) for s in others) else [first, *others]


def _outranks(series: TiffPageSeries, first: TiffPageSeries) -> bool:
    tiled = series.keyframe.is_tiled and not first.keyframe.is_tiled
    return tiled or (series.is_pyramidal and not first.is_pyramidal)


def _main(images: list[TiffPageSeries]) -> TiffPageSeries:
    """The first image, unless it is a mere thumbnail of the largest."""
    first, largest = images[0], max(images, key=lambda series: math.prod(_size(series)))
    small = math.prod(_size(first)) * _THUMBNAIL_RATIO <= math.prod(_size(largest))
    return largest if _outranks(largest, first) or small else first


def _channels(
    file: TiffFile, series: TiffPageSeries, images: list[TiffPageSeries], name: str, mask: bool, channels: int | None
) -> Selection:
    page = series.keyframe
    letters, sizes = _page_axes(series, name)
    unnamed = [letter for letter in letters if letter not in _CHANNEL_AXES + _FRAME_AXES]
    grey = page.samplesperpixel == 1
    if series.kind == "shaped" and grey and unnamed:  # One array, which tifffile has spread over pages.
        if len(letters) > 1 or letters == "X":
            raise SourceError(
                f"{name} holds an array of the shape {series.shape} and the axes {series.axes!r}, which do not say "
                "where its channels are; save it with metadata={'axes': 'TCYX'} or the like, or pass its array"
            )
        rows = letters == "Y" or (letters == "Q" and axes.rows_first(sizes[0], *_size(series), channels))
        notes = [f"TIFF's array of pages read as {'(height, width, bands)' if rows else '(bands, height, width)'}"]
        doubt = axes.doubt_of_pages((sizes[0], *_size(series)), channels) if letters == "Q" else None
        return Selection([_plane(series, index, name) for index in range(sizes[0])], notes, rows, doubt)
    if (letters and not unnamed) or any(letter in _CHANNEL_AXES for letter in letters):
        return Selection(_first_frame(series, letters, sizes, name))
    if not _may_be_band(page) or series.kind == "ome":
        return Selection([_plane(series, 0, name)])

    # Nothing in the file says whether these are bands, frames or the pages of a document.
    alike = [other for other in images if _size(other) == _size(series) and _may_be_band(other.keyframe)]
    count = sum(map(_plane_count, alike))
    if count > 1 and (mask or channels == count or file.is_indica):
        planes = [_plane(other, index, name) for other in alike for index in range(_plane_count(other))]
        return Selection(planes, ["TIFF's pages read as bands"])
    if count == 1 or channels == 1 or page.bitspersample == 1 or page.is_multipage or _PAGE_NUMBER in page.tags:
        return Selection([_plane(series, 0, name)])
    if not page.description and _tag_count(page) > len(page.tags):  # OME-XML comes last, so it is lost first.
        raise ValueError("the file is truncated: the tag that describes its pages is missing")
    if channels is not None or file.is_ome or (file.is_imagej and "channels=" in page.description):
        raise SourceError(
            f"{name} has {count} grey pages of one size, which may be bands, and channels={channels}. "
            f"Pass channels={count} to read them as bands, or channels=1 to keep the first page"
        )
    return Selection(
        [_plane(series, 0, name)], [f"TIFF of {count} grey pages; if they are bands, pass channels={count}"]
    )


def _page_axes(series: TiffPageSeries, name: str) -> tuple[str, list[int]]:
    """The letters and lengths of the axes that run across pages."""
    found = [(letter, size) for letter, size in zip(series.axes.upper(), series.shape, strict=True) if size > 1]
    inside = [size for size in series.keyframe.shape if size > 1]
    outside = found[: len(found) - len(inside)]
    if [size for _, size in found[len(outside) :]] != inside:
        raise SourceError(
            f"{name} holds an array of the shape {series.shape} on pages of {series.keyframe.shape}; pass its array"
        )
    return "".join(letter for letter, _ in outside), [size for _, size in outside]


def _first_frame(series: TiffPageSeries, letters: str, sizes: list[int], name: str) -> list[Plane]:
    across = [axis for axis, letter in enumerate(letters) if letter in _CHANNEL_AXES]
    numbers = np.moveaxis(np.arange(math.prod(sizes)).reshape(sizes), across, range(-len(across), 0))
    frames = numbers.reshape(-1, math.prod(sizes[axis] for axis in across)).tolist()
    # A file of an OME-TIFF set describes the whole set, and may itself hold only a later frame.
    held = next((frame for frame in frames if series.kind != "ome" or series[frame[0]] is not None), frames[0])
    return [_plane(series, index, name) for index in held]


def _plane(series: TiffPageSeries, index: int, name: str) -> Plane:
    if series.is_truncated:
        return Plane(series.keyframe, index * series.keyframe.nbytes)
    page = series[index] if index < len(series) else None
    if page is None or page.parent is not series.keyframe.parent:
        raise SourceError(
            f"{name} describes an image of the shape {series.shape} ({series.axes}), but some of its channels are "
            "missing or lie in other files; join them into one file, as with bfconvert, or pass its array"
        )
    return Plane(page)


def _may_be_band(page: TiffPage) -> bool:
    return page.samplesperpixel == 1 and page.photometric != PHOTOMETRIC.PALETTE


def _plane_count(series: TiffPageSeries) -> int:
    return series.size // max(1, series.keyframe.size)


def _size(series: TiffPageSeries) -> tuple[int, int]:
    return series.keyframe.imagelength, series.keyframe.imagewidth
