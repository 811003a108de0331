"""The objects that users' code can get at: what it holds, closes over or names, at any depth."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

MOST_ITEMS = 4096
"""Of one container. A longer one is data."""

_WITHOUT_GENERATORS = {*sys.stdlib_module_names, "tilestream", "torch", "torchvision", "numpy", "scipy", "PIL", "cv2"}
_WITHOUT_GENERATORS |= {"pandas", "pydantic", "typing_extensions", "yaml", "huggingface_hub"}
_WITHOUT_GENERATORS |= {"IPython", "ipykernel", "_pytest"}
"""Packages whose code is not followed, since it would lead to the whole program. Their instances are."""
_VALUES = frozenset((str, bytes, int, float, bool, type(None), np.ndarray, torch.Tensor, CodeType, FrameType))


def reachable(*roots: Any) -> Iterator[Any]:
    """The nearest first, in an order that is the same in every process. It runs no code of theirs."""
    seen: dict[int, Any] = {}
    waiting = deque(roots)
    while waiting:
        if type(thing := waiting.popleft()) not in _VALUES and id(thing) not in seen:
            seen[id(thing)] = thing
            yield thing
            waiting.extend(_inside(thing))


def _inside(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if issubclass(kind, dict):
        return [*islice(dict.values(thing), MOST_ITEMS), *([] if kind is dict else [kind])]
    if kind in (list, tuple, deque):
        return list(islice(thing, MOST_ITEMS))
    if kind is FunctionType:
        held = [thing.__defaults__, thing.__kwdefaults__, thing.__closure__, thing.__dict__]
        return chain(held, _named(thing) if _followed(thing.__globals__.get("__name__")) else ())
    if issubclass(kind, type):
        return [*vars(thing).values(), *thing.__bases__] if _followed(vars(thing).get("__module__")) else ()
    if issubclass(kind, ModuleType):
        return list(vars(thing).values()) if _followed(vars(thing).get("__name__")) else ()
    if issubclass(kind, set | frozenset | np.ndarray | BuiltinFunctionType):
        return gc.get_referents(thing) if len(gc.get_referents(thing)) <= MOST_ITEMS else ()
    return () if str(kind.__module__).startswith(("tilestream.", "logging", "threading")) else gc.get_referents(thing)


def _followed(module: Any) -> bool:
    return module == "__main__" or str(module).partition(".")[0] not in _WITHOUT_GENERATORS


def _named(function: FunctionType) -> Iterator[Any]:
    """The globals that it names; and of a module among them or that it imports, just the attributes that it names."""
    names = dict.fromkeys(_names(function.__code__))
    spaces = [function.__globals__]
    for space in spaces:
        found = [space[name] for name in names if name in space]
        imported = [sys.modules[name] for name in names if name in sys.modules] if space is spaces[0] else []
        for value in (*found, *imported):
            if not issubclass(type(value), ModuleType):
                yield value
            elif _followed(vars(value).get("__name__")) and not any(vars(value) is known for known in spaces):
                spaces.append(vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
