"""Randomness as a function of a key and a number, so that there is no generator state to save or to share."""

import hashlib
import math
from itertools import count

import numpy as np

_ROUNDS = 8


def key(*words: str | int) -> np.ndarray:
    """A key for one purpose. Words are hashed, never added, so that (seed 1, epoch 0) is not (seed 0, epoch 1)."""
    text = "/".join(map(str, words))
    return np.frombuffer(hashlib.blake2b(text.encode(), digest_size=8).digest(), "<u8").astype(np.uint64)


def mix(keys: np.ndarray, numbers: np.ndarray | int) -> np.ndarray:
    """A new key for each pair of key and number: the output of SplitMix64 at that number."""
    x = keys + (np.array(numbers, ndmin=1).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def uniform(keys: np.ndarray, draws: int) -> np.ndarray:
    """(keys, draws) numbers from 0 up to 1."""
    return (mix(keys[:, None], np.arange(draws)) >> np.uint64(11)) / 2.0**53


def permute(keys: np.ndarray, numbers: np.ndarray, size: np.ndarray | int) -> np.ndarray:
    """Where a permutation of `range(size)` takes each number. Each key and size is another permutation.

    A Feistel network permutes a square that holds the range; a number that lands outside goes through again.
    """
    keys, result, sizes = (array.copy() for array in np.broadcast_arrays(keys, numbers, size))
    sides = np.maximum(np.ceil(np.sqrt(sizes)), 2).astype(np.uint64)
    todo = np.arange(len(result))
    while len(todo):
        side, own = sides[todo], keys[todo]
        left, right = np.divmod(result[todo].astype(np.uint64), side)
        for step in range(_ROUNDS):
            mixed = mix(own, right * np.uint64(_ROUNDS) + np.uint64(step)) >> np.uint64(1)
            left, right = right, (left + mixed) % side
        result[todo] = left * side + right
        todo = todo[result[todo] >= sizes[todo]]
    return result


def next_prime(number: int) -> int:
    """The least prime above a number."""
    return next(n for n in count(number + 1) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
