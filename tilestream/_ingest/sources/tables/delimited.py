"""Split CSV or TSV text into columns, as spreadsheets save it: with any delimiter, a title, and empty rows."""

import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from tilestream._ingest.readers.formats import named_as_image
from tilestream._ingest.sources.tables import column_names
from tilestream.errors import SourceError

_DELIMITERS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\r?$', re.MULTILINE)
_limit_lock = threading.Lock()

Row = tuple[int, list[str]]
"""The line on which it starts, and its cells."""


def parse(text: str, name: str, wanted: list[str]) -> tuple[dict[str, list[str]], list[int], str]:
    """The columns, each row's line, and the delimiter."""
    # A run-length mask can be longer than the csv module's limit for a cell, which can only be set globally.
    with _limit_lock:
        limit = csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
        try:
            return _parse(text, name, wanted)
        finally:
            csv.field_size_limit(limit)


def _parse(text: str, name: str, wanted: list[str]) -> tuple[dict[str, list[str]], list[int], str]:
    declared = _DECLARED.match(text)
    known = {column_names.key(column) for column in wanted} or column_names.KNOWN
    headers = {mark: _find_header(text, mark, known) for mark in (declared[1] if declared else _DELIMITERS)}
    delimiter = max(headers, key=lambda mark: headers[mark][0])
    start, header = headers[delimiter][1]
    if any(named_as_image(cell.strip()) for cell in header):
        raise SourceError(f"{name} has no header: line {start} is {header!r:.80}. Add one, such as 'image,label'")
    rows = [row for row in _all_rows(text, delimiter, name) if row[0] > start and row[1] != header]
    for line, cells in rows:
        if _filled(cells[len(header) :]):
            raise SourceError(
                f"line {line} of {name} has {len(cells)} cells, and the header {len(header)}: {cells!r:.120}. "
                f"Put quotes around a value that contains {delimiter!r}"
            )
    columns = []
    for index, title in enumerate(header):
        cells = [row[index] if index < len(row) else "" for _, row in rows]
        if title.strip() or _filled(cells):
            columns.append((title.strip() or f"column_{index + 1}", cells))
    check_unique([title for title, _ in columns], name)
    return dict(columns), [line for line, _ in rows], delimiter


def check_unique(titles: list[str], name: str) -> None:
    for title, count in Counter(titles).items():
        if count > 1:
            raise SourceError(f"{name} has {count} columns named {title!r}; rename or remove all but one")


def _find_header(text: str, delimiter: str, known: set[str]) -> tuple[tuple[bool, int], Row]:
    """How well a delimiter fits, and the header that it gives: the fullest row above the first file name."""
    try:
        rows = list(islice(_rows(text[: 1 << 20], delimiter, strict=False), 50))
    except csv.Error:
        rows = []
    rows = [row for row in rows if not _DECLARED.match(delimiter.join(row[1]))]
    first_file = next((at for at, (_, cells) in enumerate(rows) if any(map(named_as_image, cells))), len(rows))

    def fit(row: Row) -> tuple[bool, int]:
        return any(column_names.key(cell) in known for cell in row[1]), _filled(row[1])

    header = max(rows[:first_file] or rows[:1], key=fit, default=(1, []))
    return fit(header), header


def _all_rows(text: str, delimiter: str, name: str) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(_rows(text, delimiter, strict=True))
    except csv.Error as error:
        if delimiter == "\t":  # Most programs that write TSV give quotes no meaning.
            return list(_rows(text, delimiter, strict=True, quotes=False))
        raise SourceError(
            f"{name} has a stray quote after line {rows[-1][0] if rows else 1} ({error}); "
            'put quotes around the whole value and write a quote inside it as ""'
        ) from error
    return rows


def _rows(text: str, delimiter: str, *, strict: bool, quotes: bool = True) -> Iterator[Row]:
    # A space after every delimiter of the first line is layout, and would keep quoted cells from being seen as such.
    top = text[: text.find("\n")]
    spaced = top.count(delimiter) == top.count(delimiter + " ") > 0
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        strict=strict,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    line = 1
    for cells in reader:
        if _filled(cells):
            yield line, cells
        line = reader.line_num + 1


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
