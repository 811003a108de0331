"""Bytes as text."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import charset_normalizer

from tilestream.errors import SourceError


class Text(NamedTuple):
    text: str
    encoding: str


def decoded(data: bytes, name: str, encodings: Sequence[str] = ("utf_8", "utf_16", "cp1252")) -> Text:
    """In the first of the encodings that is valid. Ranking them by how natural the text looks misreads rare names."""
    valid = charset_normalizer.from_bytes(data, cp_isolation=[*encodings], threshold=inf, preemptive_behaviour=False)
    if (found := min(valid, key=lambda own: encodings.index(own.encoding), default=None)) is None:
        raise SourceError(f"{name} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")
    return Text(str(found), found.encoding)
