"""Choosing how a field's values are stored, and giving class names their ids."""

import datetime
import decimal
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestream._arrays import fits
from tilestream._format.manifest import DTYPES
from tilestream._format.piece import Encoded, flatten
from tilestream.errors import SourceError

_MOST_UNNAMED_CLASSES = 100_000  # larger whole numbers are more likely measurements or ids than classes


def encode_values(name: str, values: list[Any]) -> Encoded:
    """The most specific kind that gives every value back as it is."""
    types = set(map(type, values))
    if all(issubclass(t, str) for t in types):
        return flatten("text", values)
    if all(issubclass(t, bytes) for t in types):
        return flatten("bytes", values)
    if all(issubclass(t, int | float | complex | np.number | np.bool_) for t in types):
        if (numbers := exact_array(values)) is not None:
            return Encoded("numbers", numbers)
    elif all(issubclass(t, list | tuple | np.ndarray) for t in types) and (arrays := _arrays(values)):
        return _encode_arrays(arrays)
    try:
        return flatten("json", [plain(value) for value in values])
    except TypeError as error:
        raise SourceError(f"field {name!r} cannot be stored: {error}. Convert it to text, numbers or lists") from None


def exact_array(value: Any) -> np.ndarray | None:
    """Numbers or nested lists as an array that can be stored, unless that would change them."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None  # nested lists of uneven length
    if array.dtype.name not in DTYPES:
        return None
    if array is not value and array.dtype in (np.float64, np.complex128) and (large := abs(array) >= 2**53).any():
        # A large integer is rounded when it shares an array with floats.
        given = [x.item() if isinstance(x, np.generic) else x for x in np.array(value, object)[large]]
        return array if given == array[large].tolist() else None
    return array


def _arrays(values: list[Any]) -> list[np.ndarray] | None:
    arrays = [array for array in map(exact_array, values) if array is not None]
    return arrays if len(arrays) == len(values) else None


def _encode_arrays(arrays: list[np.ndarray]) -> Encoded:
    # An empty list has no dtype or row shape of its own, so it takes those of the others.
    telling = [array for array in arrays if array.size] or [max(arrays, key=np.ndim)]
    dtype, rows = np.result_type(*{array.dtype for array in telling}), {array.shape[1:] for array in telling}
    if not all(fits(array, dtype) for array in telling):
        return flatten("npy", arrays)
    if len({array.shape for array in arrays}) == 1 and arrays[0].size:
        return Encoded("numbers", np.stack(arrays, dtype=dtype))
    row = rows.pop()
    if rows or 0 in row or any(not a.ndim or (a.shape[1:] != row and a.shape != (0,)) for a in arrays):
        return flatten("npy", arrays)
    return flatten("ragged", [array.astype(dtype).reshape(len(array), *row) for array in arrays])


def plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike | decimal.Decimal | datetime.timedelta):
        return str(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")


class Classes:
    """The class names of a store. Ids that exist never change; new names are added in sorted order."""

    def __init__(self, existing: Sequence[str], fixed: Sequence[str] | None, declared: Sequence[str] | None) -> None:
        if fixed and list(fixed[: len(existing)]) != list(existing[: len(fixed)]):
            raise ValueError(f"classes={list(fixed)} would change the ids that the store has: {list(existing)}")
        self._fixed = set(fixed or ())
        self._numbered = list(declared or fixed or existing)
        """What whole-number labels refer to."""
        self._open_ended = not (declared or fixed) and self._numbered == [str(i) for i in range(len(existing))]
        self.names = list(dict.fromkeys([*existing, *(fixed or declared or ())]))
        self._seen: set[str] = set()

    def observe(self, label: Any, record: str) -> None:
        """Check a label as soon as it arrives, and not after hours of writing."""
        if isinstance(label, int | np.integer) and not self._open_ended:
            label = self.name_of(int(label), record)
        for name in class_names(label) or ():
            if self._fixed and name not in self._fixed:
                raise SourceError(f"{record} has the label {name!r}, which is not in classes; add it there")
            self._seen.add(name)

    def name_of(self, label: int, record: str) -> str:
        """Classes that have no names but their numbers grow to take it."""
        if self._open_ended and len(self._numbered) <= label < _MOST_UNNAMED_CLASSES:
            self._numbered = [str(i) for i in range(label + 1)]
            self.names = list(dict.fromkeys([*self.names, *self._numbered]))
        if not 0 <= label < len(self._numbered):
            raise SourceError(f"{record} has the label {label}, but there are {len(self._numbered)} classes")
        return self._numbered[label]

    def encode(self, labels: list[Any], several: bool) -> Encoded:
        """`several` asks for multi-labels even if no sample here has more than one."""
        if all(isinstance(label, int | np.integer) and not isinstance(label, bool) for label in labels):
            if self._open_ended:
                if not 0 <= min(labels) <= max(labels) < _MOST_UNNAMED_CLASSES:
                    return encode_values("labels", labels)
                self.name_of(int(max(labels)), "a sample")
            labels = [self._numbered[label] for label in labels]
        elif not self._seen and not (several or self.names):
            return encode_values("labels", labels)
        self.names += sorted(self._seen - set(self.names))
        ids = {name: i for i, name in enumerate(self.names)}
        if not several and all(isinstance(label, str) for label in labels):
            return Encoded("class", np.array([ids[label] for label in labels], np.int64))
        rows = []
        for place, label in enumerate(labels):
            if (names := class_names(label)) is None:
                if not self._seen:
                    return encode_values("labels", labels)
                raise SourceError(f"sample {place} has the label {label!r}, while others have class names")
            rows.append(np.array([ids[name] for name in names], np.int64))
        return flatten("classes", rows)


def class_names(label: Any) -> Sequence[str] | None:
    if isinstance(label, np.ndarray) and label.dtype.kind in "OU":
        label = label.tolist()
    if isinstance(label, str):
        return [label]
    return label if isinstance(label, list | tuple) and all(isinstance(name, str) for name in label) else None
