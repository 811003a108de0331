"""A plan's finished pixels: decoded or taken from the pixel cache, then reduced, then resized."""

import struct
from dataclasses import replace

import numpy as np

from tilestream._arrays import runs
from tilestream._codecs.base import Out, copy_pixels, select
from tilestream._index.base import ByteRanges, TileBytes
from tilestream._read.fetch import fetch
from tilestream._read.field import TiledField
from tilestream._read.pixel_cache import PixelCache
from tilestream._read.plan import ReadPlan, Windows, locate
from tilestream._read.plan import plan as plan_windows
from tilestream._read.reduce import reduce_windows
from tilestream._read.resize import Resampler, resample, resize_windows
from tilestream._schema import box
from tilestream._schema.validity import OF_MASKS
from tilestream._storage.scope import timed
from tilestream.errors import CorruptError

_PIXELS_AT_ONCE = 1 << 20  # that wait to be resized
_DECODE_ERRORS = (ValueError, RuntimeError, IndexError, ZeroDivisionError, struct.error)


def read_now(field: TiledField, wanted: Windows) -> list[np.ndarray]:
    """Plan, fetch and decode some windows, all at once. The arrays are the caller's own."""
    plan = plan_windows(field, wanted)
    sizes = box.sizes(wanted.boxes) if wanted.sizes is None else wanted.sizes
    out = [np.empty((*size, field.channels), field.dtype) for size in sizes.tolist()]
    read_into(field, plan, fetch(field, plan), out, "nearest" if field.mask else "bilinear")
    return out


def read_into(
    field: TiledField,
    plan: ReadPlan,
    tiles: TileBytes,
    out: Out,
    method: str = "bilinear",
    resampler: Resampler = resample,
) -> None:
    """Write each window to its place in `out`. A `resampler` must take RGB with a fourth, meaningless channel."""
    windows = plan.windows
    with timed("decode"):
        if not (windows["cached"].any() or windows["step"].any() or windows["out_size"].any()):
            _decode_into(field, plan, tiles, out)
            return
        waiting = _decoded_sizes(windows).prod(axis=1) * (windows["cached"] == 0)
        for rows in runs(waiting, _PIXELS_AT_ONCE):
            _read_in_steps(field, plan[rows], tiles[plan.tiles_of(rows)], out[rows], method, resampler)


def _read_in_steps(
    field: TiledField, plan: ReadPlan, tiles: TileBytes, out: Out, method: str, resampler: Resampler
) -> None:
    windows, pixels = plan.windows, _decode_as_stored(field, plan, tiles)
    if field.cache is not None:
        if field.cache.copy_alike(windows, out):
            return
        pixels |= _from_cache(field, field.cache, windows)
    blended = ((windows["step"] > 0) | (windows["out_size"][:, 0] > 0)) & (not field.mask)
    masks = _stored_masks(field, windows, blended)
    validities = {i: field.validity(windows["level"][i], masks.get(i)) for i in pixels}
    pixels, validities = reduce_windows(windows, pixels, validities, field.mask)
    for i, resized in resize_windows(field, windows, pixels, validities, method, resampler):
        copy_pixels(resized, out[i])


def read_masks(field: TiledField, plan: ReadPlan, method: str = "bilinear") -> list[np.ndarray | None]:
    """For each window whose pixels do not show it: (height, width, 1) that is 0 where they are not valid."""
    masks = _stored_masks(field, plan.windows, True)
    masks, validities = reduce_windows(plan.windows, masks, dict.fromkeys(masks, OF_MASKS), field.mask)
    resized = dict(resize_windows(field, plan.windows, masks, validities, method, resample))
    return [resized.get(i) for i in range(len(plan))]


def _decode_into(field: TiledField, plan: ReadPlan, tiles: TileBytes, out: Out) -> None:
    """Write each window's `decoded` box to its place in `out`, with one call for those that are stored alike."""
    counts = plan.windows["tile_count"]
    kinds = np.where(counts, field.level_table["same_codec"][plan.windows["level"]], -1)
    for kind in sorted(set(kinds.tolist()) - {-1}):
        if (chosen := kinds == kind).all():
            _decode_alike(field, plan, tiles, out)
        else:
            windows, own, targets = select(plan.windows, tiles, out, chosen)
            ranges, first_tile = plan.tiles[chosen.repeat(counts)], np.append(0, counts[chosen].cumsum())
            _decode_alike(field, ReadPlan(windows, ranges, first_tile, plan.files), own, targets)


def _decode_alike(field: TiledField, plan: ReadPlan, tiles: TileBytes, out: Out) -> None:
    level = field.levels[plan.windows["level"][0]]
    coded = level.index.unwrap(ByteRanges(plan.files, plan.tiles), tiles)
    try:
        level.codec.decode_into(plan.windows, coded, out)
    except _DECODE_ERRORS as error:
        for i in range(len(plan)) if len(plan) > 1 else ():  # so that the damaged one raises
            row = slice(i, i + 1)
            _decode_alike(field, plan[row], tiles[plan.tiles_of(row)], out[row])
        store, key = plan.files[plan.tiles["file"][0]]
        raise CorruptError(f"{field.stores[store].describe(key)} is corrupt: {error}; {level.index.repair}") from error


def _decoded_sizes(windows: np.ndarray) -> np.ndarray:
    return -(-box.sizes(windows["decoded"]) // windows["shrink"][:, None])


def _decode_as_stored(field: TiledField, plan: ReadPlan, tiles: TileBytes) -> dict[int, np.ndarray]:
    """By row, the `box` of each window that has tiles, not turned upright. Whole images go to the pixel cache."""
    windows, cache, pixels = plan.windows.copy(), field.cache, {}
    windows["orientation"] = 1
    # A fourth channel makes whole pixels quicker to resize and to take apart.
    padded = field.level_table["pads_rgb"][windows["level"]] & (field.channels == 3) & (windows["step"] == 0)
    padded &= (windows["inner"] % 1 == 0).all(axis=1)
    shapes = np.column_stack([_decoded_sizes(windows), field.channels + padded])
    out, arriving = [np.empty(0)] * len(windows), []
    for i in np.flatnonzero(windows["tile_count"]).tolist():
        if cache is not None and windows["cached"][i]:
            arriving.append(windows["sample"][i])
            out[i] = cache.image(arriving[-1])
        elif windows["step"][i]:  # means are taken plane by plane
            out[i] = pixels[i] = np.empty(shapes[i, [2, 0, 1]], field.dtype).transpose(1, 2, 0)
        else:
            out[i] = pixels[i] = np.empty(shapes[i], field.dtype)
    _decode_into(field, replace(plan, windows=windows), tiles, out)
    if cache is not None:
        cache.held[arriving] = True
    return pixels


def _from_cache(field: TiledField, cache: PixelCache, windows: np.ndarray) -> dict[int, np.ndarray]:
    """By row, the `box` of each cached window. One whose image another worker still brings reads its own tiles."""
    cached = (windows["cached"] == 1) & (windows["box"][:, 2] > windows["box"][:, 0])
    late, pixels = cached & ~cache.held[windows["sample"]], {}
    if late.any():
        own = windows.copy()
        own["cached"], own["decoded"] = 0, own["box"] * late[:, None]
        plan = locate(field, own)
        pixels = _decode_as_stored(field, plan, fetch(field, plan))
    for i in np.flatnonzero(cached & ~late).tolist():
        y0, x0, y1, x1 = windows["box"][i].tolist()
        pixels[i] = cache.image(windows["sample"][i])[y0:y1, x0:x1]
    return pixels


def _stored_masks(field: TiledField, windows: np.ndarray, wanted: np.ndarray | bool) -> dict[int, np.ndarray]:
    """By row, under the `box` of each wanted window that has one. They are fetched now, since plain crops need none."""
    levels = field.mask_levels[windows["level"]]
    if not len(rows := np.flatnonzero(wanted & (levels >= 0) & (windows["box"][:, 2] > windows["box"][:, 0]))):
        return {}
    own = windows[rows]
    own["level"], own["decoded"], own["orientation"] = levels[rows], own["box"], 1
    plan, parts = locate(field, own), [field.levels[level].part for level in own["level"]]
    out = [np.empty((*size, part.channels), part.dtype) for size, part in zip(_decoded_sizes(own), parts, strict=True)]
    _decode_into(field, plan, fetch(field, plan), out)
    return {row: (last[..., -1:] != 0).view(np.uint8) for row, last in zip(rows.tolist(), out, strict=True)}
