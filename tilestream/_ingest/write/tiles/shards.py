"""Gathering a job's tiles into shards, each of which is written exactly once."""

from collections import Counter
from dataclasses import dataclass, field

from tilestream._format.part import Part
from tilestream._index.shards import assemble, shard_key
from tilestream._storage import Store
from tilestream._storage.scope import current_scope


@dataclass
class _OpenShard:
    level: Part
    key: str
    first_row: int
    tiles: dict[tuple[int, int, int], bytes] = field(default_factory=dict)


class ShardWriter:
    """Writes one image field of a job, and counts what has reached the store.

    It keeps one shard open for each level. That is enough, since a shard holds either whole images or a piece of one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[str, _OpenShard] = {}
        self.sizes: dict[str, int] = {}
        """The bytes of each shard that is written, by key."""
        self._last_rows: dict[str, int] = {}
        self.tile_counts: Counter[int] = Counter()
        """For each row, its tiles in those shards."""

    def add(self, level: Part, row: int, y_shard: int, x_shard: int, tiles: dict[tuple[int, int], bytes]) -> None:
        row_shard, inside = divmod(row, level.shard_rows)
        key = shard_key(level, row_shard, y_shard, x_shard)
        if key in self.sizes:
            raise RuntimeError(f"{self._store.describe(key)} would be written twice, which is a bug in tilestream")
        if level.path in self._open and self._open[level.path].key != key:
            self._write(self._open.pop(level.path))
        held = self._open.setdefault(level.path, _OpenShard(level, key, row - inside)).tiles
        for (y, x), data in tiles.items():
            held[inside, y, x] = data

    def forget(self, row: int) -> None:
        """Take back the latest image. A shard that is written and has some of it has no other."""
        for path, held in list(self._open.items()):
            held.tiles = {at: data for at, data in held.tiles.items() if held.first_row + at[0] != row}
            if not held.tiles:
                del self._open[path]
        if keys := [key for key, last in self._last_rows.items() if last == row]:
            self._store.delete(keys)
        for key in keys:
            del self.sizes[key], self._last_rows[key]
        del self.tile_counts[row]

    def flush(self) -> None:
        while self._open:
            self._write(self._open.pop(next(iter(self._open))))

    def _write(self, full: _OpenShard) -> None:
        current_scope().check()
        data = assemble(full.level, full.tiles)
        self._store.write(full.key, data)
        self.sizes[full.key], self._last_rows[full.key] = len(data), full.first_row + max(full.tiles)[0]
        self.tile_counts.update(full.first_row + inside for inside, _, _ in full.tiles)
