"""Giving class labels their ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestream._dataset.masks import MOST_CLASSES
from tilestream._format.piece import Encoded, flatten
from tilestream._ingest.names import composed
from tilestream._ingest.options import Naming
from tilestream._ingest.schema.classes import check_kept, values_as_names
from tilestream._ingest.write.columns import encode_values
from tilestream.errors import SourceError


class Classes:
    """The class names of a field. Ids that exist never change; new names are added in sorted order."""

    def __init__(
        self, field: str, existing: Sequence[str], naming: Naming, declared: Sequence[str] | None, types: Sequence[str]
    ) -> None:
        """If `naming` lists classes, any other label is an error. `declared` are the source's, for its own ids."""
        fixed = values_as_names(naming.colours) if naming.colours else naming.names
        if naming.colours and (naming.names or not fixed):
            raise ValueError(f"for {field!r}, classes= must give the ids 0, 1 and so on to names, or to whole numbers")
        check_kept(field, existing, fixed)
        self._field, self._existing, self._declared, self._fixed = field, existing, declared, set(fixed or ())
        self._by_value = bool(naming.colours)
        """Whether `classes=` says which id each whole number gets."""
        self._numbered = list(declared or fixed or existing)
        """What ids refer to."""
        self._open_ended = not (declared or fixed) and self._numbered == [str(i) for i in range(len(existing))]
        self.names = list(dict.fromkeys([*existing, *(fixed or declared or ())]))
        self._known = set(self.names)
        self._digits = not (declared or self._open_ended) and any(map(_is_number, self.names))
        """Whether a whole number could be a name."""
        self._spellings = {_spelling(name): name for name in existing}
        self._composed = {composed(name): name for name in self.names}
        self._accented: dict[str, str] = {}
        """The class of each name that only writes its accents otherwise, as macOS does."""
        self._seen: set[str] = set()
        self._in_table = False
        self.types = set(types)
        """How labels have been given: as "text", or as "numbers" that are this field's ids."""

    def of_cell(self, label: Any, cell: str) -> Any:
        """A table's cell was typed by its own file alone, which may have written a name or an id as a float."""
        if isinstance(label, str) or (isinstance(label, float) and cell.strip() in self._known):
            return cell.strip()
        return int(label) if self._existing and isinstance(label, float) and label.is_integer() else label

    def observe(self, label: Any, record: str, in_table: bool = False) -> None:
        """Check a label as soon as it arrives, and not after hours of writing."""
        self._in_table = in_table
        if in_table and (label is None or (isinstance(label, str) and not label)):
            raise SourceError(f"{record} has no class in {self._field!r}; fill it in, or remove its row")
        if is_whole(label) and not self._open_ended:
            if self._digits and (str(label) in self._known or (in_table and not self._fixed)):
                return  # only all labels together can tell
            label = self.name_of(int(label), record)
        for name in class_names(label) or ():
            if name not in self._seen and name not in self._accented:
                if name not in self._known and (same := self._composed.get(composed(name))):
                    self._accented[name] = same
                    continue
                self._check(name, record)
                self._seen.add(name)
                self._composed.setdefault(composed(name), name)

    def _check(self, name: str, record: str) -> None:
        if self._fixed and name not in self._fixed:
            raise SourceError(f"{record} has the label {name!r}, which is not in classes; add it there")
        if self._in_table and self._open_ended and self._existing and not name.isdecimal():
            raise SourceError(
                f"{record} has the label {name!r}, but the store's are numbers. If it is a class, add it to classes="
            )
        other = self._spellings.get(_spelling(name), name)
        if other != name and name not in self._known:
            raise SourceError(
                f"{record} has the label {name!r}, and there is also {other!r}. Spell them alike or, if they are two "
                "classes, list all in classes="
            )
        if self._in_table:  # typed by hand, unlike a folder's name or a program's constant
            self._spellings.setdefault(_spelling(name), name)

    def name_of(self, label: int, record: str) -> str:
        """Classes that have no names but their numbers grow to take it."""
        if self._open_ended and len(self._numbered) <= label < MOST_CLASSES:
            self._numbered = [str(i) for i in range(label + 1)]
            self.names = list(dict.fromkeys([*self.names, *self._numbered]))
        if not 0 <= label < len(self._numbered):
            raise SourceError(f"{record} has the label {label}, but there are {len(self._numbered)} classes")
        return self._numbered[label]

    def encode(self, labels: list[Any], several: bool) -> Encoded:
        """`several` asks for multi-labels even if no sample here has more than one."""
        if all(map(is_whole, labels)):
            if self._open_ended and not 0 <= min(labels) <= max(labels) < MOST_CLASSES:
                return encode_values(self._field, labels)
            names = self._names_of(sorted(set(map(int, labels))))
            labels = [names[label] for label in labels]
        elif not self._seen and not (several or self.names):
            return encode_values(self._field, labels)
        else:
            self.types.add("text")
        self.names += sorted(self._seen - set(self.names))
        ids = {name: i for i, name in enumerate(self.names)}
        ids |= {name: ids[same] for name, same in self._accented.items()}
        if not several and all(isinstance(label, str) for label in labels):
            return Encoded("class", np.array([ids[label] for label in labels], np.int64))
        rows = []
        for place, label in enumerate(labels):
            if (own := class_names(label)) is None:
                if not self._seen:
                    return encode_values(self._field, labels)
                raise SourceError(f"sample {place} has the label {label!r}, while others have class names")
            rows.append(np.array([ids[name] for name in own], np.int64))
        return flatten("classes", rows)

    def _names_of(self, numbers: list[int]) -> dict[int, str]:
        as_names = not (self._declared or self._open_ended) and self._are_names(numbers)
        self.types.add("text" if as_names or self._declared else "numbers")
        if not as_names:
            return {number: self.name_of(number, "a sample") for number in reversed(numbers)}
        self._seen = set(map(str, numbers))
        for name in sorted(self._seen):
            self._check(name, "a sample")
        return {number: str(number) for number in numbers}

    def _are_names(self, numbers: list[int]) -> bool:
        """Whether whole numbers are the names of classes, or their ids. Raises if they could be either."""
        known, table = [str(number) in self._known for number in numbers], self._in_table
        are_ids = numbers[0] >= 0 and numbers[-1] < len(self._numbered)
        if self._by_value:
            return True
        if self.types == {"numbers"} or (are_ids and all(self._numbered[n] == str(n) for n in numbers)):
            return False
        if all(known) and (table or not are_ids):
            return True
        if self._fixed or not (any(known) or (table and (self._digits or self.types == {"text"}))):
            return False
        if table and not are_ids:
            return True
        raise SourceError(
            f"the labels {numbers!r:.60} could be the ids of the classes {self.names!r:.120}, or names. For ids, pass "
            "classes=ds.labels.classes. For names, give them as text or, in a table, add the new ones to classes="
        )


def is_whole(label: Any) -> bool:
    return isinstance(label, int | np.integer) and not isinstance(label, bool)


def class_names(label: Any) -> Sequence[str] | None:
    if isinstance(label, np.ndarray) and label.dtype.kind in "OU":
        label = label.tolist()
    if isinstance(label, str):
        return [label]
    return label if isinstance(label, list | tuple) and all(isinstance(name, str) for name in label) else None


def _is_number(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def _spelling(name: str) -> str:
    """The same for names that a hand or a spreadsheet turns into each other."""
    return name.lstrip("0") if name.isdecimal() else name.casefold()
