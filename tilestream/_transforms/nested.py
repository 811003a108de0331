"""Values in plain lists, tuples and dicts, at any depth. Unlike in torch's pytrees, all else is a leaf."""

from collections.abc import Callable
from typing import Any


def leaves_of(value: Any) -> list[Any]:
    inner = value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
    return [value] if inner is None else [leaf for own in inner for leaf in leaves_of(own)]


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([map_nested(function, inner) for inner in value])
    if type(value) is dict:
        return {key: map_nested(function, inner) for key, inner in value.items()}
    return function(value)
