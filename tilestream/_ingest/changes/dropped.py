"""The paths of dropped samples, which a store keeps as hashes so that `append_new` leaves their files out."""

import hashlib
import posixpath

import numpy as np

from tilestream._dataset.catalog import Catalog
from tilestream._dataset.columns import ColumnReader
from tilestream._dataset.view import View
from tilestream._format.column import Column
from tilestream._format.piece import Encoded
from tilestream._ingest.names import composed
from tilestream._ingest.write.table import TableWriter


def spelling(path: str) -> str:
    """The same on every system that a file is copied to."""
    return posixpath.normpath(composed(path).replace("\\", "/"))


def hashed(path: str) -> int:
    return int.from_bytes(hashlib.blake2b(spelling(path).encode(errors="surrogatepass"), digest_size=8).digest())


def has_paths(catalog: Catalog) -> bool:
    return "paths" in catalog.fields and catalog.kind("paths") == "text"


def hashes(catalog: Catalog) -> list[int]:
    reader = ColumnReader([(member.table, member.manifest.dropped) for member in catalog.members])
    return [own for block in reader.blocks() for own in block.tolist()]


def left_out(view: View) -> list[int]:
    """Of the samples of its store that a view lacks."""
    if not has_paths(catalog := view.catalog):
        return []
    count = catalog.members[0].manifest.count  # `concat` may hold the store more than once
    lacking = np.setdiff1d(range(count), view.samples(np.arange(len(view))) % count)
    return list(map(hashed, catalog.values("paths", lacking)))


def written(found: list[int], table: TableWriter) -> Column:
    return table.write("", "dropped", Encoded("numbers", np.array(found, np.uint64))) if found else Column()
