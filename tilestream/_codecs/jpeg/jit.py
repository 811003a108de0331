"""How the entropy coders are compiled."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return njit(cache=True, nogil=True, boundscheck=True)(function)
    except RuntimeError:  # numba found no folder that it may write to, as in a read-only container
        return njit(nogil=True, boundscheck=True)(function)
