"""A plan's finished pixels: decoded, or taken from the pixel cache, and resized."""

from dataclasses import replace

import numpy as np

from tilestream._arrays import runs
from tilestream._read.decode import Out, copy_pixels, decode_into
from tilestream._read.fetch import TileBytes, fetch
from tilestream._read.field import TiledField
from tilestream._read.pixel_cache import PixelCache
from tilestream._read.plan import ReadPlan, Windows, locate
from tilestream._read.plan import plan as plan_windows
from tilestream._read.reduce import between
from tilestream._read.resize import Resampler, resample, resample_valid
from tilestream._schema import orientation
from tilestream._schema.validity import OF_MASKS, Validity
from tilestream._storage.scope import timed

_PIXELS_AT_ONCE = 1 << 20  # that wait to be resized


def read_now(field: TiledField, wanted: Windows) -> list[np.ndarray]:
    """Plan, fetch and decode some windows, all at once. The arrays are the caller's own."""
    plan = plan_windows(field, wanted)
    sizes = wanted.boxes[:, 2:] - wanted.boxes[:, :2] if wanted.sizes is None else wanted.sizes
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
    field: TiledField, plan: ReadPlan, tiles: TileBytes, out: Out, method: str, resampler: Resampler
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
    wanted = held if cache is not None else np.ones(len(windows), bool)
    wanted &= windows["box"][:, 2] > windows["box"][:, 0]
    blended = ((windows["step"] > 0) | (windows["out_size"][:, 0] > 0)) & (not field.mask)
    masks = _stored_masks(field, windows, wanted & blended)
    for i, (sample, level, cached) in enumerate(windows[["sample", "level", "cached"]].tolist()):
        if wanted[i]:
            y0, x0, y1, x1 = windows["box"][i].tolist()
            pixels = cache.image(sample)[y0:y1, x0:x1] if cache and cached else sources[i]
            validity = field.validity(level, masks.get(i))
            copy_pixels(_as_shown(field, windows[i : i + 1], pixels, validity, method, resampler), out[i])


def read_masks(field: TiledField, plan: ReadPlan, method: str = "bilinear") -> list[np.ndarray | None]:
    """For each window whose pixels do not show it: (height, width, 1) that is 0 where they are not valid."""
    windows, found = plan.windows, list[np.ndarray | None]([None] * len(plan))
    for i, mask in _stored_masks(field, windows, windows["box"][:, 2] > windows["box"][:, 0]).items():
        found[i] = _as_shown(field, windows[i : i + 1], mask, OF_MASKS, method, resample)
    return found


def _stored_masks(field: TiledField, windows: np.ndarray, wanted: np.ndarray) -> dict[int, np.ndarray]:
    """Under the `box` of each wanted window that has one. They are fetched now, since plain crops need none."""
    levels = field.mask_levels[windows["level"]]
    if not len(rows := np.flatnonzero(wanted & (levels >= 0))):
        return {}
    own = windows[rows]
    own["level"], own["decoded"], own["orientation"] = levels[rows], own["box"], 1
    plan, parts = locate(field, own), [field.levels[level][1] for level in own["level"]]
    out = [np.empty((*size, part.channels), part.dtype) for size, part in zip(_decoded_sizes(own), parts, strict=True)]
    decode_into(field, plan, fetch(field, plan), out)
    return {row: (last[..., -1:] != 0).view(np.uint8) for row, last in zip(rows.tolist(), out, strict=True)}


def _as_shown(
    field: TiledField, window: np.ndarray, pixels: np.ndarray, validity: Validity, method: str, resampler: Resampler
) -> np.ndarray:
    """The pixels of one window's `box`: downsampled, resized and upright."""
    missing, _, mask = validity
    if step := window["step"][0]:
        (top, left, bottom, right), (y, x) = window["means"][0].tolist(), window["origin"][0].tolist()
        ys, xs = y + np.arange(top, bottom + 1) * step, x + np.arange(left, right + 1) * step
        ys, xs = ys - window["box"][0, 0], xs - window["box"][0, 1]
        pixels = between(pixels, ys, xs, field.mask, validity, bool(window["sharp"][0]))
        if mask is not None and window["out_size"][0, 0]:
            mask = between(mask.view(np.uint8), ys, xs, False, OF_MASKS) != 0
    box, size, turn = window["inner"], window["out_size"][0].tolist(), int(window["orientation"][0])
    if size[0] and method == "nearest-floor":  # its steps count from the upright image's corner
        box = orientation.to_upright(box, np.array([pixels.shape[:2]]), window["orientation"])
        pixels, size, turn = orientation.upright(pixels, turn), size[::-1] if turn > 4 else size, 1
    if size[0]:
        alpha = field.resizes_by_alpha(window["level"][0]) and validity.alpha
        pixels = resample_valid(resampler, missing, pixels, box[0].tolist(), size, method, alpha, mask)
    return orientation.upright(pixels, turn)


def _decode_as_stored(field: TiledField, plan: ReadPlan, tiles: TileBytes) -> list[np.ndarray]:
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
