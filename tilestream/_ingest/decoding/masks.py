"""Turn a picture into one channel of class ids."""

import numpy as np

from tilestream._ingest.decoding.rasters import converted
from tilestream._ingest.records import Picture
from tilestream.errors import SourceError

Colours = dict[tuple[int, ...], int]

_ONE_CHANNEL = (
    "If each channel is a class, pass mask.argmax(-1); to keep them all, give the field a name that ends in '_images'"
)


def as_mask(picture: Picture, colours: Colours | None, dtype: str | None = None) -> Picture:
    def ids(pixels: np.ndarray) -> np.ndarray:
        if colours and pixels.shape[2] in (3, 4):
            found = _by_colour(pixels, colours, picture.name)
        else:
            found = _integers(_one_channel(pixels, picture.name, picture.bands), picture.name)
        return found if dtype is None else _cast(found, np.dtype(dtype), picture.name)

    notes = picture.notes + ["mask read from a JPEG, whose ids may be off"] * bool(picture.jpeg or picture.tiles)
    info = picture.info._replace(channel_names=None, nodata=None if colours else picture.info.nodata)
    return Picture(
        picture.name,
        lambda: converted(picture.pixels(), ids),
        picture.orientation,
        notes=notes,
        info=info,
        companions=picture.companions,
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
                f"say which colour is which class with classes={{(r, g, b): id, ...}}. {_ONE_CHANNEL}"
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
            f"mask {name} holds {pixels[wrong][0]}, which is no class id; use whole numbers, or give the field a name "
            "that does not end in 'masks'"
        )
    return ids


def _cast(ids: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    limits = np.iinfo(dtype)
    for extreme in () if np.can_cast(ids.dtype, dtype) else (int(ids.min()), int(ids.max())):
        if not limits.min <= extreme <= limits.max:
            raise SourceError(
                f"mask {name} holds the id {extreme}, but the field's dtype is {dtype}; "
                "replace the whole field to widen it"
            )
    return ids.astype(dtype, copy=False)


def _by_colour(pixels: np.ndarray, colours: Colours, name: str) -> np.ndarray:
    width = max(map(len, colours))
    if pixels.dtype != np.uint8:
        raise SourceError(f"mask {name} is {pixels.dtype}; the colours in `classes` need 8-bit masks")
    codes = np.zeros(pixels.shape[:2], np.uint32)
    for channel in range(width):
        codes <<= 8
        codes |= pixels[:, :, channel] if channel < pixels.shape[2] else np.uint8(255)
    table = sorted((int.from_bytes(bytes([*colour, 255][:width])), id_) for colour, id_ in colours.items())
    known = np.array([code for code, _ in table], np.uint32)
    places = np.searchsorted(known[:-1], codes)
    unlisted = known[places] != codes
    if unlisted.any():
        raise SourceError(
            f"mask {name} has the colour {_first(pixels[:, :, :width], unlisted)}, which `classes` does not list; "
            "add it to classes={(r, g, b): id, ...}"
        )
    ids = np.array([id_ for _, id_ in table])
    dtype = np.int32 if ids.min() < 0 else np.min_scalar_type(ids.max())
    return ids.astype(dtype)[places][:, :, None]


def _first(pixels: np.ndarray, where: np.ndarray) -> tuple[int, ...]:
    return tuple(pixels[np.unravel_index(where.argmax(), where.shape)].tolist())
