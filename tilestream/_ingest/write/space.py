"""Finding and deleting what no sample uses.

Every top-level folder that tilestream writes carries the generation that it was written for. Once that generation is
committed, no writer for it can commit any more, so the folders that the manifest does not name are garbage. What falls
out of use inside a folder is listed by the commit that drops it, and deleted by the next.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from tilestream._common import warn
from tilestream._dataset.columns import ColumnReader, TableReader
from tilestream._dataset.verify import same_json
from tilestream._format import zarr_metadata
from tilestream._format.column import Column
from tilestream._format.manifest import Snapshot, StoredField, folder_of
from tilestream._format.piece import Piece
from tilestream._index.shards import shard_key
from tilestream._schema.layout import from_column
from tilestream._storage import Store
from tilestream.errors import CorruptError, MissingError

OWN_FOLDER = re.compile(r"(?:tiles|table|pending)-(\d+)-[0-9a-f]{16}")
_OWN_KEY = re.compile(OWN_FOLDER.pattern + r"/[\w-]+(/c(?:\.\d+)+)?", re.ASCII)


def new_folder(kind: str, generation: int) -> str:
    return f"{kind}-{generation}-{secrets.token_hex(8)}"


def unused(table: TableReader, before: Snapshot, after: Snapshot, drafts: Sequence[Piece]) -> list[str]:
    """The arrays, chunks and shards that `before` or the drafts have and `after` lacks, in the folders that stay."""
    paths = after.paths
    keys = {*before.paths, *(array.path for piece in drafts for array in piece.arrays)} - paths
    old, new = [column for _, column in before.columns], [column for _, column in after.columns]
    changed = [column for column in (*old, *map(Column.of, drafts)) if not any(n.starts_with(column) for n in new)]
    shared = {array.path for column in changed for array in column.arrays} & paths
    keys |= _chunk_keys(table, changed, shared) - _chunk_keys(table, new, shared)
    for name, stored in before.fields.items():
        kept = after.fields.get(name)
        if stored.images and kept and not paths.isdisjoint(stored.paths) and stored.columns["layout"] in changed:
            lost = set(_shard_keys(table, stored)).difference(_shard_keys(table, kept))
            keys |= {key for key in lost if key.rpartition("/")[0] in paths}
    folders = after.folders
    return sorted(key for key in keys if folder_of(key) in folders)


def _chunk_keys(table: TableReader, columns: list[Column], paths: set[str]) -> set[str]:
    return {
        array.chunk_key(number)
        for column in columns
        for piece, starts, stops in column.runs_by_piece()
        if piece.values.path in paths
        for array, number in table.under(piece, starts, stops)
    }


def _shard_keys(table: TableReader, stored: StoredField) -> Iterator[str]:
    for rows in ColumnReader([(table, stored.columns["layout"])]).blocks() if stored.images else ():
        layout = from_column(rows)
        for number in np.unique(layout["part"]).tolist():
            part, own = stored.images and stored.images.parts[number], layout[layout["part"] == number]
            for level in part.levels if part else ():
                grids = -(-level.tile_grid(own["size"]) // level.shard_tiles)
                shards = np.column_stack([own["row"] // level.shard_rows, grids])
                distinct = shards[np.append(True, (shards[1:] != shards[:-1]).any(axis=1))]
                for row, down, across in distinct.tolist():
                    yield from (shard_key(level, row, y, x) for y in range(down) for x in range(across))


def still_listed(store: Store, lists: Sequence[Piece]) -> tuple[Piece, ...]:
    """The lists of expired keys whose deletion has not finished, which would have deleted them too."""
    names = set(store.children()) if lists else set()
    return tuple(piece for piece in lists if folder_of(piece.values.path) in names)


def sweep(store: Store, manifest: Snapshot, generation: int | None = None) -> None:
    """Delete what has expired, the folders of writers that can no longer commit, and half-written files.

    `generation` is the one that the caller wrote for, if that is not the manifest's.
    """
    used = manifest.folders
    kept = {*used, *manifest.retired.folders}
    try:
        for piece in still_listed(store, manifest.expired):
            _delete_listed(store, piece)
        names = store.children()
        with suppress(MissingError):  # a later commit has deleted it
            _mend_documents(store, manifest, f"tiles-{generation or manifest.generation}-")
            if any(name.startswith(f"pending-{manifest.generation}-") for name in names):
                _delete_unfinished_jobs(store, manifest)
        for name in names:
            match = OWN_FOLDER.fullmatch(name)
            if match and int(match[1]) <= manifest.generation and name not in kept:
                store.delete_tree(name)
        generations = {name: int(match[1]) for name in used if (match := OWN_FOLDER.fullmatch(name))}
        newest = max(generations.values(), default=0)
        store.delete_unfinished([name for name, generation in generations.items() if generation == newest])
    except OSError as error:
        warn(f"{store.url} is whole, but files that it no longer needs remain until the next change: {error}")


def _mend_documents(store: Store, manifest: Snapshot, prefix: str) -> None:
    """Writers that took the same receipts each describe those arrays, and the loser may have been the last to."""
    parts = ((name, part) for name, images in manifest.images.items() for part in images.used_parts)
    documents = dict(item for name, part in parts if part.path.startswith(prefix) for item in part.documents(name))
    documents |= dict(zarr_metadata.folder(folder_of(key)) for key in documents)
    for (key, document), found in zip(documents.items(), store.read_objects(list(documents)), strict=True):
        if not same_json(found, document):
            store.write(key, document)


def _delete_unfinished_jobs(store: Store, manifest: Snapshot) -> None:
    """A resumed ingest takes only the finished jobs from the folder of an earlier run."""
    folders = [name for name in manifest.folders if name.startswith(f"tiles-{manifest.generation}-")]
    if len(folders) < 2:
        return
    table, paths = TableReader(store), manifest.paths
    shards = {key for stored in manifest.fields.values() for key in _shard_keys(table, stored)}
    for array in (f"{folder}/{name}" for folder in folders for name in store.children(folder)):
        keys = {f"{array}/{name}" for name in store.children(array)} - shards if array in paths else {array}
        delete(store, sorted(keys))


def _delete_listed(store: Store, piece: Piece) -> None:
    try:
        keys = ColumnReader([(TableReader(store), Column.of(piece))]).read(np.arange(len(piece)))
    except (MissingError, CorruptError):
        return  # a list is deleted only after all that it names, and a damaged one costs only space
    delete(store, keys)


def delete(store: Store, keys: Sequence[str]) -> None:
    """Chunks, shards and whole arrays. Nothing else, whatever a list in a store says."""
    matches = [match for key in keys if (match := _OWN_KEY.fullmatch(str(key)))]
    if objects := [match[0] for match in matches if match[2]]:
        store.delete(objects)
    for match in matches:
        if not match[2]:
            store.delete_tree(match[0])
