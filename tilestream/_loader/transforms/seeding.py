"""The global random generators that users' code draws from: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tilestream._sampling import hashing

_SEED_STREAM = 1 << 32  # apart from the numbers that the crops of a sample's views take


def seeds(keys: np.ndarray) -> np.ndarray:
    """32-bit seeds, which is what NumPy's global generator takes."""
    return (hashing.mix(keys, _SEED_STREAM) >> np.uint64(32)).astype(np.int64)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserved() -> Iterator[None]:
    """Put the generators back afterwards, so that the caller's own randomness does not depend on ours."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
