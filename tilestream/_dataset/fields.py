"""What `ds.images`, `ds.labels` and `ds["any column"]` are."""

from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from tilestream._dataset.slicing import as_slice, index_image
from tilestream._dataset.view import View

_VALUES_AT_ONCE = 4096
_CLASSES_SHOWN = 20


def is_single(key: Any) -> bool:
    """Whether a key names one sample, and not a selection."""
    return not isinstance(key, bool) and np.ndim(key) == 0 and hasattr(key, "__index__")


class Field:
    def __init__(self, view: View, name: str) -> None:
        self._view = view
        self._name = name

    def __len__(self) -> int:
        return len(self._view)


class ImageField(Field):
    """Images of varying size. ``field[i, ...]`` indexes image `i` as NumPy would, reading only the tiles touched."""

    @property
    def dtype(self) -> np.dtype:
        return self._view.catalog.images[self._name].dtype

    @property
    def shapes(self) -> np.ndarray:
        """(N, 3): upright height, width and channels. Reads the table and no pixels."""
        channels = self._view.catalog.images[self._name].channels
        return np.column_stack([self._view.sizes(self._name), np.full(len(self), channels)])

    def __getitem__(self, key: Any) -> Any:
        """Several images come stacked if their results have one shape, else in a list."""
        samples, *inside = key if isinstance(key, tuple) and key else (key,)
        if samples is Ellipsis:
            samples, inside = slice(None), [Ellipsis, *inside]
        results = [self._index(position, tuple(inside)) for position in self._view.positions(samples)]
        if is_single(samples):
            return as_slice(results[0])
        alike = len({np.shape(result) for result in results}) == 1
        return as_slice(np.stack(results)) if alike else list(map(as_slice, results))

    def _index(self, position: int, key: tuple[Any, ...]) -> Any:
        reader = self._view.catalog.images[self._name]
        height, width = self._view.frames(self._name, np.array([position]))[0, 2:].tolist()

        def read(corners: np.ndarray) -> list[np.ndarray]:
            windows = self._view.read(self._name, np.full(len(corners), position), corners)
            return [pixels[..., 0] for pixels in windows] if reader.mask else windows

        return index_image(key, (height, width) if reader.mask else (height, width, reader.channels), read)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<field {self._name!r}: {len(self)} images, {self.dtype}>"


class ValueField(Field):
    """Labels, text or other values. Numbers and labels come as arrays, the rest as lists."""

    @property
    def classes(self) -> list[str]:
        """The name of each class id."""
        if self._view.catalog.kind(self._name) not in ("class", "classes"):
            raise AttributeError(f"field {self._name!r} holds plain values and has no classes")
        return list(self._view.catalog.classes)

    def __getitem__(self, key: Any) -> Any:
        samples, *inside = key if isinstance(key, tuple) and key else (key,)
        positions = self._view.positions(slice(None) if samples is Ellipsis else samples)
        values: Any = self._view.catalog.values(self._name, self._view.samples(positions))
        first = 0 if is_single(samples) else slice(None)
        if not inside:
            return values[first]
        return values[first][tuple(inside)] if first == 0 else values[first, *inside]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _VALUES_AT_ONCE):
            yield from self[start : start + _VALUES_AT_ONCE]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __eq__(self, other: object) -> Any:
        """Elementwise, so that ``ds[ds.labels == 2]`` selects as it would in NumPy. A class may be given by name."""
        kind = self._view.catalog.kind(self._name)
        named = isinstance(other, str | list | tuple | np.ndarray) and np.asarray(other).dtype.kind == "U"
        if named and kind == "class":
            return np.asarray(self) == np.vectorize(self._class_id)(other)
        if isinstance(other, str) and kind == "classes":
            return np.asarray(self)[:, self._class_id(other)] == 1
        if (named and kind in ("numbers", "classes", "bytes")) or (kind == "text" and isinstance(other, Number)):
            raise TypeError(f"field {self._name!r} holds {kind}, so no value of it can equal {other!r}")
        if kind in ("json", "mixed") and np.isscalar(other):  # an array would turn the numbers among text into text
            return np.array([np.isscalar(value) and value == other for value in self], bool)
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __contains__(self, value: object) -> bool:
        if isinstance(value, str) and self._view.catalog.kind(self._name) in ("class", "classes"):
            return value in self._view.catalog.classes and bool((self == value).any())
        return value in iter(self)

    def _class_id(self, name: str) -> int:
        classes = self._view.catalog.classes
        if name not in classes:
            shown = ", ".join(map(repr, classes[:_CLASSES_SHOWN])) + (", ..." if classes[_CLASSES_SHOWN:] else "")
            raise ValueError(f"field {self._name!r} has no class {str(name)!r}; its classes are {shown}")
        return classes.index(name)

    def __repr__(self) -> str:
        return f"<field {self._name!r}: {len(self)} values>"
