"""Dividing a source into jobs: runs of records that fill shards of their own, so that writers never meet."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilestream._common import MB
from tilestream._ingest.annotations import Annotations
from tilestream._ingest.options import Colours, Options
from tilestream._ingest.records import Record, digest
from tilestream._storage import Store

_MOST_ROWS = 4096


@dataclass
class Job:
    first_row: int
    """The row of its first record in whichever part that goes to. A multiple of `rows`."""
    rows: int
    """The rows set aside for it: a power of two, so that every shard lies within one job."""
    records: list[Record]

    @cached_property
    def content(self) -> str:
        """Identifies what it writes and reports, wherever the source lies. Other values have no part in that."""
        images = hashlib.blake2b(b"/".join(b"!" if record.problem else record.digest for record in self.records))
        fields = next((list(record.images) for record in self.records if not record.problem), [])
        paths = [record.values.get("paths") for record in self.records]
        # Objects can get a record skipped, and repeats write nothing.
        others = [own for record in self.records for own in record.values.values() if isinstance(own, Annotations)]
        repeats = [place for place, record in enumerate(self.records) if record.repeats]
        return digest(self.rows, fields, images.digest(), paths, *others, *repeats)


class Target(NamedTuple):
    """An image field, and what its images are brought to."""

    name: str
    channels: int | None
    mask: bool = False
    mask_dtype: str | None = None
    colours: Colours | None = None


@dataclass
class Task:
    """All that a worker needs for a job."""

    job: Job
    store: Store
    folder: str
    """Where the parts go."""
    targets: list[Target]
    options: Options
    skip: bool = False
    receipt_key: str | None = None


def divide(records: Iterable[Record], total_weight: int | None) -> Iterator[Job]:
    """Jobs of some tens of MB, smaller for a small source so that it still spreads over several cores.

    The division depends on the source alone, so a rerun or another executor makes the same one. While images are of
    like size, every job has the same number of them, and an image's row is its place in the source.
    """
    target = 24 * MB if total_weight is None else min(max(total_weight // 4, MB), 24 * MB)
    held: list[Record] = []
    next_row, rows, weight = 0, 1, 0
    for record in records:
        held.append(record)
        weight += record.weight
        # After the first job, only a large change of size alters `rows`, since each value of it makes new parts.
        if len(held) == rows and rows < _MOST_ROWS and weight < (target // 4 if next_row else target):
            rows *= 2
        if len(held) == rows or weight >= 4 * target:
            rows = 1 << (len(held) - 1).bit_length()
            first_row = -(-next_row // rows) * rows
            yield Job(first_row, rows, held)
            held, next_row, weight = [], first_row + rows, 0
    if held:
        yield Job(-(-next_row // rows) * rows, rows, held)
