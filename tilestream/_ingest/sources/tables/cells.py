"""Give a column of text cells its type: numbers if it is wholly numbers, else the text as it is."""

import re
from typing import Any

from tilestream._ingest.sources.tables.table import Table
from tilestream.errors import SourceError


def _number(point: str, group: str) -> re.Pattern[str]:
    # No leading zero or plus sign: 007 and +4930123 are ids.
    whole = rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return re.compile(rf"-?(({whole}([{point}]\d+)?|[{point}]\d+)(e[-+]?\d+)?|inf|nan)", re.ASCII | re.IGNORECASE)


_SPACES = "\u00a0\u202f'\u2019"  # These only ever group thousands.
_WITH_POINT = _number(".", "," + _SPACES)
_WITH_COMMA = _number(",", "." + _SPACES)
_INTEGER = re.compile(r"-?\d+")
_FOR_A_NUMBER = re.compile(r"n/?a|null|none|-|#.+|\([\d.,]+\)|[\d.,]+ ?[-%]", re.IGNORECASE)


def typed(table: Table, column: str, notes: list[str]) -> list[Any]:
    cells = table.columns[column]
    if table.delimiter is None:
        return cells
    texts = [cell.strip().replace("\u2212", "-") for cell in cells]
    filled = {text for text in texts if text}
    if not filled:
        return cells
    point, comma = all(map(_WITH_POINT.fullmatch, filled)), all(map(_WITH_COMMA.fullmatch, filled))
    if not point and not comma:
        _explain_text(table, column, texts, notes)
        return cells
    if point and comma:
        # 1.234 is a fraction wherever commas or tabs separate cells. Nothing says what 1,234 is.
        marks = ",." if table.delimiter == ";" else ","
        row = next((row for row, text in enumerate(texts) if any(mark in text for mark in marks)), None)
        if row is not None:
            raise SourceError(
                f"{table.where(row)} has {texts[row]!r} in the column {column!r}, which is ambiguous: the mark may "
                "group thousands or start decimals. Pass pandas.read_csv(path, sep=..., decimal=..., thousands=...)"
            )
    elif comma and table.delimiter == ",":
        row = next(row for row, text in enumerate(texts) if not _WITH_POINT.fullmatch(text))
        table.doubts[column] = (
            f"The column {column!r} is kept as text: {texts[row]!r} on {table.where(row)} may be a list or have a "
            "decimal comma. For numbers, pass pandas.read_csv(path, decimal=',')."
        )
        return cells
    elif comma:
        notes.append(f"Read the column {column!r} with decimal commas.")
    plain = str.maketrans("", "", "," + _SPACES) if point else str.maketrans(",", ".", "." + _SPACES)
    return _converted([text.translate(plain) for text in texts]) or cells


def _converted(texts: list[str]) -> list[Any] | None:
    """None if a number would lose digits, as a long id would."""
    integers = [int(text[:25]) for text in texts if _INTEGER.fullmatch(text)]
    whole = len(integers) == sum(map(bool, texts))
    if any(abs(number) >= (2**63 if whole else 2**53) for number in integers):
        return None
    return [(int(text) if whole else float(text)) if text else None for text in texts]


def _explain_text(table: Table, column: str, texts: list[str], notes: list[str]) -> None:
    """Say why a column that is mostly numbers stays text: aloud, if what is in the way was meant as a number."""
    odd = [row for row, text in enumerate(texts) if text and not _WITH_POINT.fullmatch(text)]
    words = [row for row in odd if not _WITH_COMMA.fullmatch(texts[row])]
    if 2 * len(words) < sum(map(bool, texts)):
        row = (words or odd)[0]
        message = f"The column {column!r} is kept as text because of {texts[row]!r} on {table.where(row)}."
        if all(_FOR_A_NUMBER.fullmatch(texts[row]) for row in words):
            table.doubts[column] = f"{message} For numbers, write them all alike and leave missing ones empty."
        else:
            notes.append(message)
