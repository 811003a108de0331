"""Passes over everything that a view stores: checking it, and bringing it into the caches."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tilestream._arrays import groups
from tilestream._common import MB, counted, progress_bar
from tilestream._dataset.catalog import Catalog
from tilestream._dataset.view import View
from tilestream._format.manifest import PART, ROW
from tilestream._format.table import TableReader
from tilestream.errors import CorruptError, MissingError

_BYTES_AT_ONCE = 64 * MB
_FAULTS_SHOWN = 20


def _stretches(view: View, description: str, progress: bool) -> Iterator[tuple[str, np.ndarray]]:
    """For each image field, the view's distinct samples in stored order, some tens of MB at a time."""
    catalog, samples = view.catalog, np.unique(view.samples(np.arange(len(view))))
    with progress_bar(description, len(samples) * len(catalog.readers), progress) as bar:
        for field in catalog.readers:
            count = int(np.clip(_BYTES_AT_ONCE * len(catalog) // catalog.stored_bytes(field), 1, 1 << 14))
            for start in range(0, len(samples), count):
                yield field, samples[start : start + count]
                bar.update(len(samples[start : start + count]))


def warm_cache(view: View, progress: bool) -> None:
    catalog = view.catalog
    if not any(member.memory_bytes or member.store is not member.origin for member in catalog.members):
        raise ValueError("there is no cache to warm; open the dataset with memory_cache_mb= or disk_cache=")
    for number, segment in catalog.segments:
        for _, array in segment.arrays:
            deque(catalog.members[number].table.chunks(array, range(array.chunk_count)), maxlen=0)
    for field, samples in _stretches(view, "warm cache", progress):
        reader, layout = catalog.readers[field], catalog.layout(field, samples)
        if any(store.room() for store in catalog.stores):
            reader.fill_caches(layout, overviews=True)
        if reader.cache is not None:  # reading any pixel of an image puts all of it there
            plan = reader.plan(samples, layout, np.tile([0, 0, 1, 1], (len(samples), 1)), None)
            deque(reader.decode(plan, reader.fetch(plan.tiles)), maxlen=0)


def verify(view: View, progress: bool) -> None:
    """Reads past every cache, and goes on after a fault, so that one run names all the damaged objects."""
    catalog = Catalog([replace(m, store=m.origin, table=TableReader(m.origin)) for m in view.catalog.members])
    faults: dict[str, None] = {}
    for number, segment in catalog.segments:
        member = catalog.members[number]
        for key, expected in segment.documents():
            with _noting(faults):
                if not _same_json(member.store.read_objects([key])[0], expected):
                    raise CorruptError(f"{member.store.describe(key)} is corrupt: it disagrees with the manifest")
        for _, array in segment.arrays:
            for chunk in range(array.chunk_count):
                with _noting(faults):
                    next(member.table.chunks(array, [chunk]))
    for field, samples in _stretches(replace(view, catalog=catalog), "verify", progress):
        with _noting(faults):
            _verify_images(catalog, field, catalog.layout(field, samples), faults)
    if faults:
        listed = "\n".join(list(faults)[:_FAULTS_SHOWN])
        raise CorruptError(f"the dataset has {counted(len(faults), 'fault')}:\n{listed}")


def _verify_images(catalog: Catalog, field: str, layout: np.ndarray, faults: dict[str, None]) -> None:
    reader = catalog.readers[field]
    try:
        levels = reader.whole_images(layout, overviews=True)
    except (CorruptError, MissingError) as error:
        faults[str(error)] = None
        # Go on with the others, halving until only images that share their shards are left.
        shard_rows = np.array([part.shard_rows for part in catalog.parts(field)])
        shards = layout[:, PART] << 32 | layout[:, ROW] // shard_rows[layout[:, PART]]
        if len(distinct := np.unique(shards)) > 1:
            lower = shards < distinct[len(distinct) // 2]
            for half in (layout[lower], layout[~lower]):
                _verify_images(catalog, field, half, faults)
        return
    for located in levels:
        for _, at in zip(*groups(located.places[:, 0]), strict=True):  # shard by shard: an image may not fit in memory
            with _noting(faults):
                shard = replace(located, places=located.places[at])
                reader.checked(shard, reader.fetch(shard))


def _same_json(found: bytes, expected: bytes) -> bool:
    try:
        return bool(json.loads(found) == json.loads(expected))
    except ValueError:
        return False


@contextmanager
def _noting(faults: dict[str, None]) -> Iterator[None]:
    try:
        yield
    except (CorruptError, MissingError) as error:
        faults[str(error)] = None
