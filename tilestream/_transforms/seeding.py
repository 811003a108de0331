"""The random generators that users' code draws from: the global ones, and those that it or its libraries keep."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from tilestream._sampling import hashing

_SEED_STREAM = 1 << 32  # apart from the numbers that the crops of a sample's views take


def seeds(keys: np.ndarray) -> np.ndarray:
    """32-bit seeds, which is what NumPy's global generator takes."""
    return (hashing.mix(keys, _SEED_STREAM) >> np.uint64(32)).astype(np.int64)


class _Kind(NamedTuple):
    seed: Callable[[Any, int], Any]
    state: Callable[[Any], Any]
    restore: Callable[[Any, Any], Any]


def _seed_bits(bits: np.random.BitGenerator, seed: int) -> None:
    bits.state = type(bits)(seed).state  # type: ignore[call-arg]


def _seed_legacy(generator: np.random.RandomState, seed: int) -> None:
    bits = generator._bit_generator  # type: ignore[attr-defined]
    if isinstance(bits, np.random.MT19937):
        generator.seed(seed)
    else:
        generator.set_state(np.random.RandomState(type(bits)(seed)).get_state(legacy=False))


def _seed_children(sequence: Any, seed: int) -> None:
    """Only what it spawns changes, since its entropy may be the user's fixed seed."""
    sequence.__init__(**sequence.state | {"n_children_spawned": seed >> 1})


_KINDS: dict[type, _Kind] = {
    random.Random: _Kind(random.Random.seed, random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _Kind(_seed_legacy, lambda it: it.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: _Kind(_seed_bits, lambda it: it.state, lambda it, state: setattr(it, "state", state)),
    np.random.SeedSequence: _Kind(_seed_children, lambda it: it.state, lambda it, state: it.__init__(**state)),
    torch.Generator: _Kind(
        torch.Generator.manual_seed,
        lambda it: it.get_state().numpy(),
        lambda it, state: it.set_state(torch.from_numpy(state)),
    ),
}
_GLOBAL = [
    (random._inst, _KINDS[random.Random]),
    (np.random.mtrand._rand, _KINDS[np.random.RandomState]),
    (torch.default_generator, _KINDS[torch.Generator]),
]
_OPENCV = _Kind(  # its state cannot be read, so a draw stands for it
    lambda cv2, seed: cv2.setRNGSeed(seed >> 1),
    lambda cv2: int(cv2.randu(np.zeros(1, np.int32), 1, 1 << 30).item()),
    lambda cv2, state: cv2.setRNGSeed(state),
)


def _globals() -> list[tuple[Any, _Kind]]:
    cv2 = sys.modules.get("cv2")
    return [*_GLOBAL, (cv2, _OPENCV)] if hasattr(cv2, "setRNGSeed") else _GLOBAL


def seed_globals(seed: int) -> None:
    for generator, kind in _globals():
        kind.seed(generator, seed)


def _seedable(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):  # a forked worker must not touch CUDA
        return generator.device.type == "cpu" or not torch.cuda._is_in_bad_fork()
    return not isinstance(generator, random.SystemRandom)


class Generators:
    """Those among some objects. Each gets a seed of its own, except that those found in one state stay in step."""

    def __init__(self) -> None:
        self._found: list[tuple[Any, _Kind, int]] = []
        self._streams: dict[bytes, int] = {}
        self._known = {id(generator) for generator, _ in _GLOBAL} | {id(np.random.get_bit_generator())}  # type: ignore[attr-defined]

    def add(self, things: Iterable[Any]) -> None:
        classes = tuple(_KINDS)
        for thing in things:
            if issubclass(type(thing), classes) and id(thing) not in self._known and _seedable(thing):
                kind = next(kind for cls, kind in _KINDS.items() if isinstance(thing, cls))
                stream = self._streams.setdefault(pickle.dumps(kind.state(thing)), len(self._streams))
                self._found.append((thing, kind, stream))
                self._known |= {id(thing), id(getattr(thing, "_bit_generator", thing))}

    def seed(self, seed: int) -> None:
        if self._found:
            own = seeds(hashing.mix(hashing.key("generators", seed), np.arange(len(self._streams)))).tolist()
            for generator, kind, stream in self._found:
                kind.seed(generator, own[stream])

    @contextmanager
    def preserved(self, with_globals: bool = True) -> Iterator[None]:
        """Put the generators back afterwards, so that the caller's own randomness does not depend on ours."""
        every = [(generator, kind) for generator, kind, _ in self._found] + (_globals() if with_globals else [])
        states = [kind.state(generator) for generator, kind in every]
        try:
            yield
        finally:
            for (generator, kind), state in zip(every, states, strict=True):
                kind.restore(generator, state)
