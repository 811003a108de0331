"""Bytes as text."""

import re
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import charset_normalizer

from tilestream.errors import SourceError

# No word of a language that cp1252 serves looks like a letter in UTF-8, or like a word of another script.
_NOT_CP1252 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")


class Text(NamedTuple):
    text: str
    encoding: str


def decoded(data: bytes, name: str, encodings: Sequence[str] = ("utf_8", "utf_16", "cp1252")) -> Text:
    """In the first of the encodings that is valid. Ranking them by how natural the text looks misreads rare names."""
    valid = charset_normalizer.from_bytes(data, cp_isolation=[*encodings], threshold=inf, preemptive_behaviour=False)
    found = min(valid, key=lambda own: encodings.index(own.encoding), default=None)
    if found is None or (found.encoding == "cp1252" and _NOT_CP1252.search(data)):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise SourceError(f"line {line} of {name} is not UTF-8, nor is the file UTF-16 or cp1252; save it as UTF-8")
    return Text(str(found), found.encoding)
