"""Turn a picture into one channel of class ids."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from tilestream._ingest.options import Colours
from tilestream._ingest.readers.rasters import converted
from tilestream._ingest.records import Picture, Raster
from tilestream._schema import nodata
from tilestream.errors import SourceError

Table = dict[int, int]
"""The id of each value of one mask."""

_IGNORE_IDS = (255, 65535, -1)
_ID_LIMIT = 2**31
_BLOCK = 2048
_BLACK_AND_WHITE = np.array([[0] * 3, [255] * 3], np.uint8)
_ONE_CHANNEL = (
    "If each channel is a class, pass mask.argmax(-1); to keep them all, make it a field of images, such as "
    "'target_images'"
)


def as_mask(picture: Picture, colours: Colours | None, dtype: str | None = None) -> Picture:
    raster = picture.pixels()
    if colours and picture.palette is None and _has_colours(raster, colours, picture.bands):
        ids, missing = partial(_by_colour, colours=colours, name=picture.name), None
    else:
        table = _table(picture, raster, colours) if colours else None
        stated = nodata.value(picture.info.nodata, raster.dtype)
        fill = _id_of_gaps(raster, stated, table, picture.name) if raster.dtype.kind == "f" else None
        ids = partial(_from_values, picture=picture, table=table, stated=stated, fill=fill)
        missing = _id_of_nodata(stated, table) if fill is None else fill
    info = picture.info._replace(channel_names=None, nodata=None if missing is None else str(missing))
    return Picture(
        picture.name,
        lambda: converted(raster, lambda pixels: _cast(ids(pixels), dtype, picture.name)),
        picture.orientation,
        notes=picture.notes,
        info=info._replace(scale=None, offset=None) if colours else info.of_channels(1),
        valid=picture.valid,
        companions=picture.companions,
        copy=picture.copy,
    )


def _from_values(
    pixels: np.ndarray, picture: Picture, table: Table | None, stated: nodata.NoData, fill: int | None
) -> np.ndarray:
    """`stated` is the file's no-data value, and `fill` the id of the gaps in floats."""
    name = picture.name
    if picture.lossy and table is None:
        _check_unblurred(pixels, name)
    if fill is None:
        values = _integers(_one_channel(pixels, name, picture.bands), name)
        return values if table is None else _by_value(values, table, name)
    gaps = _gaps(pixels[:, :, :1], stated)
    values = _integers(_one_channel(np.where(gaps, 0, pixels), name, picture.bands), name)[~gaps]
    ids = np.full(gaps.shape, fill, np.int32)
    ids[~gaps] = values if table is None else _by_value(values, table, name)
    return ids


def _id_of_nodata(stated: nodata.NoData, table: Table | None) -> int | None:
    """None if it has none to itself."""
    if stated is None or not _is_id(stated):
        return None
    if table is None:
        return int(stated)
    own = table.get(int(stated))
    return own if list(table.values()).count(own or 0) == 1 else None


def _distinct(raster: Raster) -> Iterator[np.ndarray]:
    """The values of the first channel, block by block."""
    for top, left in product(*(range(0, side, _BLOCK) for side in raster.shape[:2])):
        values = raster[top : top + _BLOCK, left : left + _BLOCK][:, :, 0].ravel()
        yield np.unique(values[np.append(True, values[1:] != values[:-1])])  # a mask has few runs


def _is_id(value: np.number) -> bool:
    return float(value).is_integer() and (value.dtype.kind != "f" or -_ID_LIMIT <= float(value) < _ID_LIMIT)


def _gaps(values: np.ndarray, stated: nodata.NoData) -> np.ndarray:
    """Where floats have no data, and say so in a way that no integer can."""
    return nodata.missing(values, None if stated is None or _is_id(stated) else stated)


def _id_of_gaps(raster: Raster, stated: nodata.NoData, table: Table | None, name: str) -> int | None:
    """The file's own no-data value, else an id that losses ignore and no class has. None if there are no gaps."""
    used, found = set((table or {}).values()), False
    for values in _distinct(raster):
        gaps = _gaps(values, stated)
        found |= bool(gaps.any())
        used.update(_integers(values[~gaps], name).tolist() if table is None else ())
    if found and table is None and stated is not None and _is_id(stated):
        return int(stated)
    return next((own for own in _IGNORE_IDS if own not in used), -_ID_LIMIT) if found else None


def _check_unblurred(pixels: np.ndarray, name: str) -> None:
    """Lossy compression leaves values next to those that were meant."""
    values = np.unique(pixels[:, :, 0])
    if (np.diff(values) <= 2).any():
        raise SourceError(
            f"mask {name} was saved with lossy compression, and holds {len(values)} values from {values[0]} to "
            f"{values[-1]} that need not be its class ids; use a PNG, or pass arrays such as np.asarray(mask) > 127"
        )


def _one_channel(pixels: np.ndarray, name: str, bands: bool) -> np.ndarray:
    count = pixels.shape[2]
    if count > 4 or (bands and count in (2, 4) and not _ends_in_alpha(pixels)):
        raise SourceError(
            f"mask {name} has {count} channels, which are more than grey and plain transparency; a mask is one "
            f"channel of class ids, (height, width). {_ONE_CHANNEL}"
        )
    if count >= 3:
        coloured = (pixels[:, :, 0] != pixels[:, :, 1]) | (pixels[:, :, 0] != pixels[:, :, 2])
        if coloured.any():
            raise SourceError(
                f"mask {name} has colours, such as {_first(pixels[:, :, :3], coloured)}, and not class ids; "
                f"in 8 bits, say which is which class with classes={{(r, g, b): id, ...}}. {_ONE_CHANNEL}"
            )
    if count in (2, 4):
        # Alpha may be even, or hide only zeros. Otherwise it draws shapes, and dropping it would lose them.
        grey, alpha = pixels[:, :, 0], pixels[:, :, -1]
        top = alpha.max(initial=0)
        solid, marked = alpha == top, grey != 0
        # If grey is empty, or just another channel that is on or off, then so is alpha wherever they differ.
        two_classes = not marked.any() or (count == 2 and (grey[marked] == top).all())
        hidden = solid != marked if two_classes else marked & ~solid
        if hidden.any() and not solid.all():
            raise SourceError(
                f"mask {name} is drawn with transparency, as in {_first(pixels, hidden)}; save it as one channel of "
                f"class ids, or for RGBA pass classes={{(r, g, b, a): id, ...}}. {_ONE_CHANNEL}"
            )
    return pixels if count == 1 else pixels[:, :, :1].copy()


def _ends_in_alpha(pixels: np.ndarray) -> bool:
    """Whether a last channel that nothing declares as alpha is that all the same, as in `np.asarray(picture)`."""
    last = pixels[:, :, -1]
    if pixels.shape[2] == 2:
        return bool(((last == 255) | (last == np.uint16(65535))).all())  # NumPy 2.0 crashes on a plain 65535
    # Four channels of nothing but 0 and 1 are classes, unless the last is even.
    return bool((last == last[:1, :1]).all() or ((pixels != 0) & (pixels != 1)).any())


def _integers(pixels: np.ndarray, name: str) -> np.ndarray:
    if pixels.dtype.kind in "iu":
        return pixels
    if pixels.dtype.kind == "b":
        return pixels.astype(np.uint8)
    with np.errstate(invalid="ignore"):
        ids = pixels.real.astype(np.int32)
    wrong = ids != pixels
    if wrong.any():
        raise SourceError(
            f"mask {name} holds {pixels[wrong][0]}, which is no class id; use whole numbers, or make it a field of "
            "images, such as 'target_images'"
        )
    return ids


def _cast(ids: np.ndarray, dtype: str | None, name: str) -> np.ndarray:
    if dtype is None:
        return ids
    limits = np.iinfo(dtype)
    for extreme in () if np.can_cast(ids.dtype, dtype) else (int(ids.min()), int(ids.max())):
        if not limits.min <= extreme <= limits.max:
            raise SourceError(
                f"mask {name} holds the id {extreme}, but the field's dtype is {dtype}; "
                "replace the whole field to widen it"
            )
    return ids.astype(dtype, copy=False)


def _has_colours(raster: Raster, colours: Colours, bands: bool) -> bool:
    """Whether a mask is looked up by more than its grey value."""
    count = raster.shape[2] if raster.dtype == np.uint8 else 1
    return max(map(len, colours)) > 1 and (count in (3, 4) or (count == 2 and not bands))


def _table(picture: Picture, raster: Raster, colours: Colours) -> Table:
    palette = _BLACK_AND_WHITE if picture.palette is None and raster.dtype == bool else picture.palette
    return _of_values(colours) if palette is None else _of_indices(raster, palette, colours, picture.name)


def _of_values(colours: Colours) -> Table:
    """The ids of single values, which are also the opaque greys."""
    keys = sorted(colours, key=len, reverse=True)
    return {key[0]: colours[key] for key in keys if len(set(key[:3])) == 1 and key[3:] in ((), (255,))}


def _of_indices(raster: Raster, palette: np.ndarray, colours: Colours, name: str) -> Table:
    """Single values may mean a palette's indices or its greys. Whichever are listed count, and both must agree."""
    used = np.unique(np.concatenate(list(_distinct(raster)))).astype(np.intp)
    listed = [colours[(index,)] for index in used.tolist() if (index,) in colours]
    shown = palette.take(used, axis=0, mode="clip")[None]
    try:
        ids = _by_colour(shown, colours, name).ravel().tolist()
    except SourceError:
        if len(listed) == len(used) or (max(map(len, colours)) == 1 and np.ptp(shown[:, :, :3], axis=2).any()):
            return _of_values(colours)
        raise
    if len(listed) == len(used) and listed != ids:
        raise SourceError(
            f"mask {name} holds {used.tolist()!r:.60}, and shows them in other greys. `classes` lists both, so its "
            f"ids may be {listed!r:.60} or {ids!r:.60}; list only its values, or only colours, as (r, g, b)"
        )
    return dict(zip(used.tolist(), ids, strict=True))


def _by_value(values: np.ndarray, table: Table, name: str) -> np.ndarray:
    ids, unlisted = _looked_up(values, table)
    if unlisted.any():
        value = values[unlisted][0]
        raise SourceError(
            f"mask {name} has the value {value}, which `classes` does not list; add it, as in classes={{{value}: id}}"
        )
    return ids


def _by_colour(pixels: np.ndarray, colours: Colours, name: str) -> np.ndarray:
    if pixels.shape[2] == 2:
        pixels = pixels[:, :, [0, 0, 0, 1]]
    width = max(3, *map(len, colours))
    codes = np.zeros(pixels.shape[:2], np.uint32)
    for channel in range(width):
        codes <<= 8
        codes |= pixels[:, :, channel] if channel < pixels.shape[2] else np.uint8(255)
    greys = {(value,) * 3: own for value, own in _of_values(colours).items() if 0 <= value <= 255}
    listed = [(key, own) for key, own in [*colours.items(), *greys.items()] if len(key) > 1]
    ids, unlisted = _looked_up(codes, {int.from_bytes(bytes([*key, 255][:width])): own for key, own in listed})
    if unlisted.any():
        raise SourceError(
            f"mask {name} has the colour {_first(pixels[:, :, :width], unlisted)}, which `classes` does not list; "
            "add it to classes={(r, g, b): id, ...}"
        )
    if pixels.shape[2] > width and (clear := pixels[:, :, 3] == 0).any():
        # Alpha is not looked at, so it must not tell two areas of one class apart, except in a border around several.
        hidden = clear & np.isin(ids, ids[~clear]) & ((ids != 0) | (not ids.any()))
        if hidden.any():
            raise SourceError(
                f"mask {name} is drawn with transparency, as in {_first(pixels, hidden)}; "
                "pass classes={(r, g, b, a): id, ...}"
            )
    return ids[:, :, None]


def _looked_up(keys: np.ndarray, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and where the table has none."""
    if not table:
        return np.zeros(keys.shape, np.uint8), np.ones(keys.shape, bool)
    known, ids = np.array(sorted(table.items())).T
    places = np.searchsorted(known[:-1], keys)
    return ids.astype(np.int32 if ids.min() < 0 else np.min_scalar_type(ids.max()))[places], known[places] != keys


def _first(pixels: np.ndarray, where: np.ndarray) -> tuple[int, ...]:
    return tuple(pixels[np.unravel_index(where.argmax(), where.shape)].tolist())
