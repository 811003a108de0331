"""A plan's finished pixels: decoded, or taken from the pixel cache, and resized."""

from dataclasses import replace

import numpy as np

from tilestream._arrays import runs
from tilestream._format import orientation
from tilestream._read.decode import Out, copy_pixels, decode_into
from tilestream._read.fetch import TileBytes, fetch
from tilestream._read.field import Field
from tilestream._read.pixel_cache import PixelCache
from tilestream._read.plan import ReadPlan, Windows, locate
from tilestream._read.plan import plan as plan_windows
from tilestream._read.reduce import between
from tilestream._read.resize import Resampler, resample, resample_valid
from tilestream._storage.scope import timed

_PIXELS_AT_ONCE = 1 << 20  # that wait to be resized


def read_now(field: Field, wanted: Windows) -> list[np.ndarray]:
    """Plan, fetch and decode some windows, all at once. The arrays are the caller's own."""
    plan = plan_windows(field, wanted)
    sizes = wanted.boxes[:, 2:] - wanted.boxes[:, :2] if wanted.sizes is None else wanted.sizes
    out = [np.empty((*size, field.channels), field.dtype) for size in sizes.tolist()]
    read_into(field, plan, fetch(field, plan), out, "nearest" if field.mask else "bilinear")
    return out


def read_into(
    field: Field, plan: ReadPlan, tiles: TileBytes, out: Out, method: str = "bilinear", resampler: Resampler = resample
) -> None:
    """Write each window to its place in `out`. A `resampler` must take RGB with a fourth, meaningless channel."""
    windows = plan.windows
    with timed("decode"):
        if not windows["cached"].any() and _as_decoded(windows):
            decode_into(field, plan, tiles, out)
            return
        waiting = _decoded_sizes(windows).prod(axis=1) * (windows["cached"] == 0)
        for rows in runs(waiting, _PIXELS_AT_ONCE):
            _read_indirectly(field, plan[rows], tiles[plan.tiles_of(rows)], out[rows], method, resampler)


def _as_decoded(windows: np.ndarray) -> bool:
    return not windows["out_size"].any() and not windows["step"].any()


def _decoded_sizes(windows: np.ndarray) -> np.ndarray:
    return -(-(windows["decoded"][:, 2:] - windows["decoded"][:, :2]) // windows["shrink"][:, None])


def _read_indirectly(
    field: Field, plan: ReadPlan, tiles: TileBytes, out: Out, method: str, resampler: Resampler
) -> None:
    windows, cache = plan.windows, field.cache
    sources = _decode_as_stored(field, plan, tiles)
    if cache is not None:
        if not (held := cache.held[windows["sample"]] | (windows["cached"] == 0)).all():
            own = windows[~held]  # another worker is still bringing their images, so they read their own tiles
            own["cached"], own["decoded"] = 0, own["box"]
            late = locate(field, own)
            read_into(field, late, fetch(field, late), [out[i] for i in np.flatnonzero(~held)], method, resampler)
        elif _copy_alike(cache, windows, out):
            return
    facts = windows[["sample", "level", "orientation", "cached", "step"]].tolist()
    for i, (sample, level, turn, cached, step) in enumerate(facts):
        y0, x0, y1, x1 = windows["box"][i].tolist()
        if y1 == y0 or (cached and not held[i]):
            continue
        pixels = cache.image(sample)[y0:y1, x0:x1] if cache and cached else sources[i]
        if step:
            (top, left, bottom, right), (y, x) = windows["means"][i].tolist(), windows["origin"][i].tolist()
            ys, xs = y + np.arange(top, bottom + 1) * step, x + np.arange(left, right + 1) * step
            pixels = between(pixels, ys - y0, xs - x0, field.mask, field.nodata[level])
        box, size = windows["inner"][i : i + 1], windows["out_size"][i].tolist()
        if size[0] and method == "nearest-floor":  # its steps count from the upright image's corner
            box = orientation.to_upright(box, np.array([pixels.shape[:2]]), windows["orientation"][i : i + 1])
            pixels, size, turn = orientation.upright(pixels, turn), out[i].shape[:2], 1
        if size[0]:
            pixels = resample_valid(resampler, field.nodata[level], pixels, box[0].tolist(), size, method)
        copy_pixels(orientation.upright(pixels, turn), out[i])


def _decode_as_stored(field: Field, plan: ReadPlan, tiles: TileBytes) -> list[np.ndarray]:
    """Each window's `decoded` box, not turned upright: in the pixel cache if it is for that."""
    windows, cache = plan.windows.copy(), field.cache
    windows["orientation"] = 1
    # A fourth channel makes whole pixels quicker to resize and to take apart, and a JPEG decoder adds it for nothing.
    padded = field.facts["jpeg"][windows["level"]] & (field.channels == 3) & (windows["inner"] % 1 == 0).all(axis=1)
    padded &= windows["step"] == 0
    shapes = np.column_stack([_decoded_sizes(windows), field.channels + padded])
    sources = [np.empty(0)] * len(windows)
    for i in (rows := np.flatnonzero(windows["tile_count"])).tolist():
        cached = cache is not None and windows["cached"][i]
        if cache and cached:
            sources[i] = cache.image(windows["sample"][i])
        elif windows["step"][i]:  # means are taken plane by plane
            sources[i] = np.empty(shapes[i, [2, 0, 1]], field.dtype).transpose(1, 2, 0)
        else:
            sources[i] = np.empty(shapes[i], field.dtype)
    decode_into(field, replace(plan, windows=windows), tiles, sources)
    if cache is not None:
        cache.held[windows["sample"][rows[windows["cached"][rows] == 1]]] = True
    return sources


def _copy_alike(cache: PixelCache, windows: np.ndarray, out: Out) -> bool:
    """Copy in one step, if all windows are the same box of cached images of one size, as small images' are."""
    plain = windows["cached"].all() and (windows["orientation"] == 1).all() and _as_decoded(windows)
    if alike := isinstance(out, np.ndarray) and cache.uniform and plain and (windows["box"] == windows["box"][0]).all():
        y0, x0, y1, x1 = windows["box"][0].tolist()
        copy_pixels(cache.stack()[windows["sample"], y0:y1, x0:x1], np.asarray(out))
    return bool(alike)
