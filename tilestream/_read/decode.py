"""From tiles to pixels, written where the caller wants them. Tiles are JPEG or zstd."""

import math
import struct
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilestream._arrays import expand, groups, runs
from tilestream._codecs.jpeg.kernel import call, loading
from tilestream._codecs.jpeg.splice import Splicer
from tilestream._format import chunks
from tilestream._read.fetch import TileBytes, checked
from tilestream._read.field import TiledField
from tilestream._read.plan import ReadPlan
from tilestream._schema import orientation
from tilestream.errors import CorruptError

Out = np.ndarray | list[np.ndarray]
"""An upright (height, width, channels) array for each window, with any strides; or one array that holds them all."""

_DECODE_ERRORS = (ValueError, RuntimeError, IndexError, ZeroDivisionError, struct.error)
_BYTES_AT_ONCE = 2 << 20


def decode_into(field: TiledField, plan: ReadPlan, tiles: TileBytes, out: Out) -> None:
    """Write each window's `decoded` box to its place in `out`."""
    tiles, windows = checked(field, plan, tiles), plan.windows
    rows = np.flatnonzero(windows["tile_count"])
    is_jpeg = field.facts["jpeg"][windows["level"][rows]]
    jpeg, zstd = rows[is_jpeg], rows[~is_jpeg]
    if len(jpeg):
        left = _kernel(field, plan, tiles, jpeg, out)
        independent = field.facts["independent"][windows["level"][left]]
        _in_groups(_libjpeg, field, plan, tiles, left[~independent], out)
        _in_groups(_libjpeg_by_tile, field, plan, tiles, left[independent], out)
    for at in groups(field.tile_forms[windows["level"][zstd]])[1]:
        _in_groups(_zstd, field, plan, tiles, zstd[at], out)


def _kernel(field: TiledField, plan: ReadPlan, tiles: TileBytes, rows: np.ndarray, out: Out) -> np.ndarray:
    """Returns the rows that are left for libjpeg: all until the kernel is ready, then those that it does not take."""
    kernel, scaled = loading.kernel(), plan.windows["shrink"][rows] > 1
    if kernel is None or scaled.all():
        return rows
    taken = rows[~scaled]
    windows, records = plan.windows[taken], np.empty(len(taken), call.WINDOW)
    if isinstance(out, np.ndarray):
        places = np.tile([out.ctypes.data, *out.shape[1:], *out.strides[1:]], (len(taken), 1))
        places[:, 0] += taken * out.strides[0]
    else:
        places = np.array([(out[i].ctypes.data, *out[i].shape, *out[i].strides) for i in taken.tolist()])
    sizes = windows["decoded"][:, 2:] - windows["decoded"][:, :2]
    if out[taken[0]].dtype != np.uint8 or (orientation.turned(sizes, windows["orientation"]) != places[:, 1:3]).any():
        raise RuntimeError("an output does not fit its window, which is a bug in tilestream")
    shift, records["strides"][:, :2] = orientation.stored_steps(sizes, places[:, 4:6], windows["orientation"])
    records["out"], records["channels"], records["strides"][:, 2] = places[:, 0] + shift, places[:, 3], places[:, 6]
    records["box"], records["image_size"] = windows["decoded"], windows["image_size"]
    records["tile"], records["first_tile"] = field.facts["tile"][windows["level"]], plan.first_tile[taken]
    if (independent := field.facts["independent"][windows["level"]]).any():
        records, taken = _tile_by_tile(records, independent, taken, windows["tile_count"])
    return np.union1d(rows[scaled], taken[~kernel.decode(records, tiles.buffers, tiles.starts, tiles.ends)])


class _Pieces(NamedTuple):
    """Windows of independent tiles, divided so that each tile is an image of its own."""

    owner: np.ndarray
    number: np.ndarray
    """Each piece's window, and its tile's place among that window's."""
    box: np.ndarray
    """In its tile."""
    corner: np.ndarray
    """In its window."""

    @classmethod
    def of(cls, boxes: np.ndarray, sides: np.ndarray, counts: np.ndarray) -> "_Pieces":
        owner, number, _ = expand(counts)
        near, far, side = boxes[owner, :2], boxes[owner, 2:], sides[owner, None]
        across = (far[:, 1] - 1) // side[:, 0] - near[:, 1] // side[:, 0] + 1
        origin = (near // side + np.column_stack(np.divmod(number, across))) * side
        low, high = np.maximum(near - origin, 0), np.minimum(far - origin, side)
        return cls(owner, number, np.hstack([low, high]), origin + low - near)


def _tile_by_tile(
    records: np.ndarray, independent: np.ndarray, rows: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel's records with a piece in the place of each independent window, and the row of each."""
    pieces = _Pieces.of(records["box"], records["tile"], counts * independent)
    own = records[pieces.owner]
    own["box"], own["image_size"] = pieces.box, own["tile"][:, None]
    own["first_tile"] += pieces.number
    own["out"] += (pieces.corner * own["strides"][:, :2]).sum(axis=1)
    return np.concatenate([records[~independent], own]), np.concatenate([rows[~independent], rows[pieces.owner]])


def _in_groups(
    decode: Callable[..., None], field: TiledField, plan: ReadPlan, tiles: TileBytes, rows: np.ndarray, out: Out
) -> None:
    """A call costs as much as several small windows, so it takes as many as fit in little memory."""
    if not len(rows):
        return
    counts = plan.windows["tile_count"][rows]
    pixels = counts * field.facts["tile"][plan.windows["level"][rows]] ** 2
    weight = field.channels * field.dtype.itemsize if decode is _zstd else 0.25
    for some in runs(pixels * weight, _BYTES_AT_ONCE):
        own = rows[some]
        if (np.diff(own) == 1).all():
            windows, numbers = plan.windows[own[0] : own[-1] + 1], slice(*plan.first_tile[[own[0], own[-1] + 1]])
        else:
            owner, number, _ = expand(counts[some])
            windows, numbers = plan.windows[own], plan.first_tile[own][owner] + number
        try:
            decode(field, windows, tiles[numbers], own, out)
        except _DECODE_ERRORS as error:
            for row in own if len(own) > 1 else ():  # so that the damaged one raises
                _in_groups(decode, field, plan, tiles, np.array([row]), out)
            shard = plan.shards[plan.tiles["shard"][plan.first_tile[own[0]]]]
            raise CorruptError(f"{field.describe(shard)} is corrupt: {error}; {chunks.REPAIR}") from error


def _libjpeg(field: TiledField, windows: np.ndarray, tiles: TileBytes, rows: np.ndarray, out: Out) -> None:
    sides = field.facts["tile"][windows["level"]]
    splicer = Splicer(list(tiles.each()), sides, windows["decoded"], windows["image_size"])
    for i, (shrink, turn) in enumerate(windows[["shrink", "orientation"]].tolist()):
        target = out[rows[i]]
        copy_pixels(orientation.upright(splicer.pixels(i, shrink, rgbx=target.shape[2] > 2), turn), target)


def _libjpeg_by_tile(field: TiledField, windows: np.ndarray, tiles: TileBytes, rows: np.ndarray, out: Out) -> None:
    sides = field.facts["tile"][windows["level"]]
    owner, _, boxes, corners = _Pieces.of(windows["decoded"], sides, windows["tile_count"])
    splicer = Splicer(list(tiles.each()), sides[owner], boxes, np.tile(sides[owner, None], 2))
    facts = np.column_stack([rows[owner], windows["shrink"][owner], windows["orientation"][owner], corners])
    for i, (row, shrink, turn, top, left) in enumerate(facts.tolist()):
        target = orientation.stored(out[row], turn)[top // shrink :, left // shrink :]
        pixels = splicer.pixels(i, shrink, rgbx=target.shape[2] > 2)
        copy_pixels(pixels, target[: pixels.shape[0], : pixels.shape[1]])


def _zstd(field: TiledField, windows: np.ndarray, tiles: TileBytes, rows: np.ndarray, out: Out) -> None:
    part, boxes = field.levels[windows["level"][0]][1], windows["decoded"]
    side, dtype = part.tile, np.dtype(part.dtype)
    shape = (side, side, part.channels)
    alike = len(tiles.buffers) == len(rows) and (boxes == boxes[0]).all() and windows["orientation"].max() == 1
    if alike and isinstance(out, np.ndarray) and (np.diff(rows) == 1).all():  # small images, in one step
        y0, x0, y1, x1 = boxes[0].tolist()
        stack, top, left = chunks.decompress(list(tiles.each(chunks.CHECKSUM_SIZE)), shape, dtype), y0 % side, x0 % side
        copy_pixels(stack[:, top : top + y1 - y0, left : left + x1 - x0], out[rows[0] : rows[-1] + 1])
        return
    step = max(_BYTES_AT_ONCE // (math.prod(shape) * dtype.itemsize), 1)
    stacks = (
        chunks.decompress(list(tiles[at : at + step].each(chunks.CHECKSUM_SIZE)), shape, dtype)
        for at in range(0, len(tiles.buffers), step)
    )
    pieces = chain.from_iterable(stacks)
    for row, (y0, x0, y1, x1), turn in zip(rows.tolist(), boxes.tolist(), windows["orientation"].tolist(), strict=True):
        target = orientation.stored(out[row], turn)
        for y in range(y0 - y0 % side, y1, side):
            for x in range(x0 - x0 % side, x1, side):
                piece = next(pieces)[max(y0 - y, 0) : y1 - y, max(x0 - x, 0) : x1 - x]
                copy_pixels(piece, target[max(y - y0, 0) : y + side - y0, max(x - x0, 0) : x + side - x0])


def copy_pixels(pixels: np.ndarray, out: np.ndarray) -> None:
    """Copy (..., own channels) to a field's channels and dtype: grey is repeated, and alpha dropped or opaque."""
    if pixels.dtype == bool and out.dtype != bool:
        pixels = pixels * np.uint8(255)
    own, channels = pixels.shape[-1], out.shape[-1]
    words = pixels.dtype == np.uint8 and pixels.strides[1:] == (4, 1) and own == 4 and pixels.strides[0] > 0
    if words and channels == 3 and out.strides[1] == 1 and out.size > 4096:
        # Narrowing 32-bit words to their low bytes is vector code, and twice as fast as a strided copy of bytes. Words
        # that start in the last pixel would reach past it, so the last row is copied as it is.
        out[:-1] = as_strided(pixels.view("<u4"), out[:-1].shape, pixels.strides)
        out[-1] = pixels[-1, :, :3]
    elif own == channels:
        out[...] = pixels
    else:
        colours = 3 if channels > 2 else 1
        for channel in range(colours):
            out[..., channel] = pixels[..., channel if own > 2 else 0]
        if channels > colours:
            opaque = np.iinfo(out.dtype).max if out.dtype.kind in "iu" else 1
            out[..., -1] = pixels[..., -1] if own % 2 == 0 else opaque
