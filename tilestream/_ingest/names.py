"""Names of classes and files, as people and their tools write them."""

import unicodedata
from collections.abc import Sequence


def composed(name: str) -> str:
    """macOS writes the accents in file names as characters of their own."""
    return unicodedata.normalize("NFC", name)


def distinct(names: Sequence[str]) -> list[str]:
    """A name that comes again gets its id, since ids must stay apart. ImageNet has two classes named "crane"."""
    first = {name: number for number, name in reversed(list(enumerate(names)))}
    return [name if first[name] == number else f"{name} ({number})" for number, name in enumerate(names)]
