"""The shuffle: which sample stands at any position of an epoch, computed on demand in constant memory.

Small samples are cheap to fetch only together with their neighbours, but neighbours share a class. So a rank keeps
some hundreds of *cursors* at random places in the dataset. In each *round* every cursor yields one sample, in a fresh
random order, and steps on. A batch thus holds no two neighbours, from the very first, while m rounds can be fetched
with one request a cursor, for any m that the buffer allows. After a *window* of rounds the cursors jump elsewhere.

Ranks take turns: position p is the (p // ranks)-th sample of rank p % ranks. What all ranks have consumed is therefore
a prefix of the positions, and a checkpoint is one count.
"""

from dataclasses import dataclass

import numpy as np

from tilestream._sampling import hashing

VERSION = 1

_CURSORS = 512
_LONGEST_RUN = 64
_RUN_BYTES = 512 << 10  # beyond this a request's bytes cost more than the request
_SHORTEST_RUN = 8  # less would save too few requests to be worth giving up a full permutation


@dataclass(frozen=True)
class Layout:
    """What shapes the order besides the seed. It is saved, so that an epoch can end on other ranks or batches."""

    ranks: int
    cursors: int
    run: int
    """The most rounds in a window. 1 is a full permutation."""
    version: int = 1
    """From 2 on, a sampler's indices come round once for each crop of an image. Before, each was repeated in place."""

    @classmethod
    def choose(cls, total: int, ranks: int, batch_size: int, sample_bytes: float) -> "Layout":
        cursors = max(_CURSORS, 2 * batch_size)
        run = min(_LONGEST_RUN, int(_RUN_BYTES / max(sample_bytes, 1)))
        return cls(ranks, cursors, run if min(run, total // ranks // cursors) >= _SHORTEST_RUN else 1, 2)


def shuffled(positions: np.ndarray, total: int, layout: Layout, seed: int, epoch: int) -> np.ndarray:
    """The samples at some positions. Over `range(total)` this is a permutation."""
    key = hashing.key("order", seed, epoch)
    if layout.run == 1:
        return hashing.permute(key, positions, total)

    # Each rank gets a stretch of slots, each of its windows a stretch of that, and each cursor a stretch of that.
    step, rank = np.divmod(positions, layout.ranks)
    rank_start, rank_size = _share(total, layout.ranks, rank)
    windows = -(-(total // layout.ranks) // (layout.cursors * layout.run))
    window = _owner(rank_size, windows, step)
    window_start, window_size = _share(rank_size, windows, window)
    round_number, turn = np.divmod(step - window_start, layout.cursors)
    round_start = rank_start + window_start + round_number * layout.cursors
    active = np.minimum(window_size - round_number * layout.cursors, layout.cursors)  # the last round may be partial
    cursor = hashing.permute(hashing.mix(key, round_start), turn, active)
    slots = rank_start + window_start + _share(window_size, layout.cursors, cursor)[0] + round_number

    # Slots map to samples block by block. Blocks have a prime length above a cursor's, so that cursors start at all
    # offsets into them: else labels that repeat with the blocks' period would come in phase.
    block_size = hashing.next_prime(total // (layout.ranks * windows * layout.cursors) + 1)
    block, offset = np.divmod(slots, block_size)
    whole = block < total // block_size
    block[whole] = hashing.permute(hashing.key("blocks", seed, epoch), block[whole], total // block_size)
    rotation = int(hashing.key("rotation", seed, epoch)[0]) % total
    return (block * block_size + offset + rotation) % total


def _share(total: np.ndarray | int, shares: int, number: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and size of one of several near-equal shares, the larger ones first."""
    size, larger = np.divmod(total, shares)
    return number * size + np.minimum(number, larger), size + (number < larger)


def _owner(total: np.ndarray, shares: int, item: np.ndarray) -> np.ndarray:
    """The share that an item falls into."""
    size, larger = np.divmod(total, shares)
    return np.where(item < larger * (size + 1), item // (size + 1), (item - larger) // size)


def balanced(strata: np.ndarray, key: np.ndarray) -> np.ndarray:
    """As many samples as there are, equally many from each stratum. One repeats only once its stratum is used up."""
    total = len(strata)
    members = np.lexsort((hashing.mix(key, np.arange(total)), strata))
    _, starts, sizes = np.unique(strata[members], return_index=True, return_counts=True)
    turn, slot = np.divmod(hashing.permute(hashing.mix(key, total), np.arange(total), total), len(sizes))
    stratum = hashing.permute(hashing.mix(key, total + 1), slot, len(sizes))
    return members[starts[stratum] + turn % sizes[stratum]]
