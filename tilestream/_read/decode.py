"""From tiles to pixels, written where the caller wants them, by each level's own index and codec."""

import struct

import numpy as np

from tilestream._codecs.base import Out, select
from tilestream._index.base import ByteRanges, TileBytes
from tilestream._read.field import TiledField
from tilestream._read.plan import ReadPlan
from tilestream.errors import CorruptError

_DECODE_ERRORS = (ValueError, RuntimeError, IndexError, ZeroDivisionError, struct.error)


def decode_into(field: TiledField, plan: ReadPlan, tiles: TileBytes, out: Out) -> None:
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
