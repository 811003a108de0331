"""Georeferences, and the rasters that only GDAL reads, through the optional rasterio."""

import io
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from tilestream._format.info import Info
from tilestream._ingest.decoding import formats, limits
from tilestream._ingest.decoding.faults import decoding
from tilestream._ingest.decoding.rasters import Wanted
from tilestream._ingest.decoding.tiff_info import SCALED, nodata_text
from tilestream._ingest.records import Picture, bounds
from tilestream._ingest.spool import LocalFile
from tilestream._storage.per_process import PerProcess
from tilestream.errors import SourceError

INSTALL = "pip install 'tilestream[geo]'"
NO_RASTERIO = f"georeference left out, since that needs rasterio: {INSTALL}, and ingest into a new store"
_CONTROL_POINTS = "georeference by control points or RPCs left out; to keep it, warp the file first, as with gdalwarp"

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)  # GeoTIFF's six, and RPCs
_GEO_JP2 = bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
_WORLD_FILES = {
    "TIFF": (".tfw", ".tifw"), "JPEG": (".jgw", ".jpgw"), "PNG": (".pgw", ".pngw"), "JPEG2000": (".j2w", ".jp2w"),
}  # fmt: skip
_DRIVERS = {"TIFF": "GTiff", "JPEG": "JPEG", "PNG": "PNG", "JPEG2000": "JP2OpenJPEG"}
_TELLING = re.compile(rb"<(SRS|GeoTransform|GCPList|NoDataValue|Description)\b")  # many hold only statistics
_CACHE_MB = 256
_opening = PerProcess(threading.Lock)


def installed() -> bool:
    return find_spec("rasterio") is not None


def open_dataset(path: str, drivers: Sequence[str], mode: str = "r") -> Any:
    """Only these drivers see the file, since GDAL has some that would fetch what a file names."""
    import rasterio
    from rasterio.errors import NotGeoreferencedWarning
    from rasterio.io import DatasetReader

    with _opening.get(), warnings.catch_warnings(), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
        warnings.simplefilter("ignore", NotGeoreferencedWarning)
        if mode == "r":
            return DatasetReader(path, driver=list(drivers), sharing=False)
        return rasterio.open(path, mode, driver=drivers[0])


def has_sidecar(path: str | None, kind: str) -> bool:
    """Whether a world file, or GDAL's own notes, lie beside a file."""
    if path is None or kind not in _WORLD_FILES:
        return False
    stem, extension = os.path.splitext(path)
    suffixes = [suffix.upper() if extension.isupper() else suffix for suffix in (*_WORLD_FILES[kind], ".wld")]
    if any(os.path.exists(stem + suffix) for suffix in suffixes):
        return True
    return os.path.isfile(notes := f"{path}.aux.xml") and _TELLING.search(Path(notes).read_bytes()) is not None


def geo_tags(page: tifffile.TiffPage) -> bytes | None:
    """A TIFF of one pixel with a page's georeference. GDAL then need not reach the file, wherever that lies."""
    if not (tags := [page.tags[code].astuple() for code in _GEO_TAGS if code in page.tags]):
        return None
    stream = io.BytesIO()
    tifffile.imwrite(stream, np.zeros((1, 1), np.uint8), byteorder=page.parent.byteorder, extratags=tags)
    return stream.getvalue()


def is_geo_jp2(data: bytes) -> bool:
    return _GEO_JP2 in data or b"gml.root-instance" in data


def georeferenced(picture: Picture, kind: str, source: str | bytes) -> Picture:
    """With what GDAL finds in a file of this kind, given by its path or its content."""
    if not installed():
        return replace(picture, scene=True, notes=[*picture.notes, NO_RASTERIO])
    with _opened(source, _DRIVERS[kind]) as dataset:
        found, notes = _info(dataset)
    if found.transform and picture.orientation != 1:  # GDAL does not turn an image
        picture = replace(picture, orientation=1, notes=[*picture.notes, "EXIF orientation not applied, as in GDAL"])
    own = picture.info
    info = found._replace(
        mpp=own.mpp, nodata=own.nodata or found.nodata, channel_names=own.channel_names or found.channel_names
    )
    scene = picture.scene or bool(found.transform or found.crs or notes)
    return replace(picture, info=info, scene=scene, notes=picture.notes + notes)


@contextmanager
def _opened(source: str | bytes, driver: str) -> Iterator[Any]:
    from rasterio.io import MemoryFile

    if isinstance(source, str):
        with open_dataset(os.path.abspath(source), [driver]) as dataset:
            yield dataset
    else:
        with MemoryFile(source) as file, open_dataset(file.name, [driver]) as dataset:
            yield dataset


def _info(dataset: Any) -> tuple[Info, list[str]]:
    """With notes for the report."""
    placed = not dataset.transform.is_identity
    info = Info(
        crs=_crs_name(dataset.crs.to_wkt(version="WKT2_2019")) if dataset.crs else None,
        transform=tuple(dataset.transform)[:6] if placed else None,
        nodata=None if dataset.nodata is None else nodata_text(repr(dataset.nodata)),
        channel_names=tuple(dataset.descriptions) if any(dataset.descriptions) else None,
    )
    return info, [_CONTROL_POINTS] if not placed and (dataset.gcps[0] or dataset.rpcs) else []


@lru_cache(256)
def _crs_name(wkt: str) -> str:
    """Its code, if that stands for just this system."""
    from rasterio.crs import CRS

    crs = CRS.from_wkt(wkt)
    code = ":".join(crs.to_authority() or ())
    return code if code and CRS.from_user_input(code) == crs else wkt


def from_file(open_stream: Callable[[], IO[bytes]], path: str | None, name: str, wanted: Wanted, tiff: bool) -> Picture:
    """A `tiff`, or a file of one of `formats.GDAL_DRIVERS`. `path` is where it lies on this machine, if it does."""
    if not installed():
        raise SourceError(f"{name} is a raster that only GDAL reads, which needs another package: {INSTALL}")
    if path is None and not tiff:
        raise SourceError(
            f"{name} may need the files beside it, so GDAL reads it only from a local folder; copy it there"
        )
    from rasterio.enums import ColorInterp, MaskFlags

    file = LocalFile(open_stream, path, ".tif")
    raster = _Windows(file, ["GTiff"] if tiff else formats.GDAL_DRIVERS[formats.extension(file.path)], name)
    dataset = raster.dataset
    info, notes = _info(dataset)
    if len(set(map(repr, dataset.nodatavals))) > 1:
        raise SourceError(f"{name} has a no-data value for each band; give it one, as with gdalwarp -dstnodata")
    kinds = [kind for kind in dataset.colorinterp if kind != ColorInterp.alpha]
    alpha = len(kinds) == dataset.count - 1 and dataset.colorinterp[-1] == ColorInterp.alpha
    bands = not (
        dataset.count == 1
        or (alpha and len(kinds) in (1, 3))
        or (dataset.count == 3 and kinds[:1] == [ColorInterp.red])
    )
    notes += [SCALED] if {*dataset.scales} != {1} or {*dataset.offsets} != {0} else []
    notes += ["palette kept as its indices"] if kinds == [ColorInterp.palette] and not wanted.mask else []
    masked = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset] and not wanted.mask
    companions = sum(os.path.getsize(own) for own in dataset.files[1:] if os.path.isfile(own))
    valid = (lambda: _Windows(file, raster.drivers, name, masks=True)) if masked else None
    return Picture(
        name, lambda: raster, bands=bands, notes=notes, info=info, scene=True, valid=valid, companions=companions
    )


class _Windows:
    """A dataset serves one thread at a time, so each read takes one that is idle, or opens another."""

    def __init__(self, file: LocalFile, drivers: Sequence[str], name: str, masks: bool = False) -> None:
        self._file, self.drivers, self._name, self._masks = file, drivers, name, masks
        self.dataset = dataset = open_dataset(file.path, drivers)
        if not dataset.count or len(set(dataset.dtypes)) > 1:
            raise SourceError(
                f"{name} holds {'bands of several dtypes' if dataset.count else 'several rasters, or none'}; "
                "make a GeoTIFF of what you want, as with gdal_translate"
            )
        self.shape = (dataset.height, dataset.width, 1 if masks else dataset.count)
        limits.check_shape(name, *self.shape)
        self._idle = [dataset]
        self.dtype = self[0:1, 0:1].dtype

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        import rasterio

        top, bottom, left, right = bounds(window, self.shape)
        with decoding(self._name), rasterio.Env(GDAL_CACHEMAX=_CACHE_MB << 20):
            try:
                dataset = self._idle.pop()
            except IndexError:
                dataset = open_dataset(self._file.path, self.drivers)
            area = ((top, bottom), (left, right))
            planes = dataset.read_masks([1], window=area) if self._masks else dataset.read(window=area)
        self._idle.append(dataset)
        return np.ascontiguousarray(np.moveaxis(planes, 0, 2))
