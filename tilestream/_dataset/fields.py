"""What `ds.images`, `ds.labels` and `ds["any column"]` are."""

import operator
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilestream._dataset import comparing, masks, objects, pixels, scale
from tilestream._dataset.frames import are_numbers, named_values
from tilestream._dataset.slicing import as_slice, index_image
from tilestream._dataset.view import View
from tilestream._schema import nodata

_VALUES_AT_ONCE = 4096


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

    def mean_std(self, *, progress: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """By channel and in stored units, over every valid pixel. NaN and infinities are left out too."""
        return pixels.mean_std(self._view, self._name, progress)

    def info(self, index: int) -> dict[str, Any]:
        """An image's "mpp", "crs", "transform", "nodata", "channel_names", "scale" and "offset", or None for each.

        They hold for the image as this view shows it. `transform` has the six numbers of `affine.Affine`.
        """
        if not is_single(index):
            raise TypeError(f"info takes the index of one image, not {index!r}")
        (info,) = scale.infos(self._view, self._name, self._view.positions(index))
        return info._asdict() | {
            "nodata": info.nodata and nodata.number(info.nodata),
            **{key: (own := getattr(info, key)) and list(own) for key in ("channel_names", "scale", "offset")},
        }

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
        height, width = self._view.sizes(self._name, np.array([position]))[0].tolist()

        def read(corners: np.ndarray) -> list[np.ndarray]:
            windows = self._view.read(self._name, np.full(len(corners), position), corners)
            return [pixels[..., 0] for pixels in windows] if reader.mask else windows

        return index_image(key, (height, width) if reader.mask else (height, width, reader.channels), read)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<field {self._name!r}: {len(self)} images, {self.dtype}>"


class MaskField(ImageField):
    """Images of class ids."""

    @property
    def classes(self) -> list[str]:
        """The name of each id, as `classes=` gave them. Else the ids themselves as text, up to the store's greatest."""
        return masks.class_names(self._view.catalog, self._name)

    def counts(self, *, progress: bool = True) -> np.ndarray:
        """(samples, classes): the pixels of each class. Ids that are no class, such as an ignored 255, are left out."""
        return masks.class_counts(self._view, self._name, progress)


class ObjectsField(Field):
    """For each sample a dict of arrays: "boxes" as (x0, y0, x1, y1), "labels", and any attributes."""

    @property
    def classes(self) -> list[str]:
        """The name of each class id."""
        return list(self._view.catalog.classes[self._name])

    def counts(self) -> np.ndarray:
        """(samples, classes): the objects of each class."""
        return objects.class_counts(self._view, self._name)

    def __getitem__(self, key: Any) -> Any:
        found = objects.of_view(self._view, self._name, self._view.positions(key)).each()
        return found[0] if is_single(key) else found

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for _, found in objects.in_pieces(self._view, self._name):
            yield from found.each()

    def __repr__(self) -> str:
        return f"<field {self._name!r}: the objects of {len(self)} samples, in {len(self.classes)} classes>"


class ValueField(Field, NDArrayOperatorsMixin):
    """Labels, text or other values. Numbers and labels come as arrays, the rest as lists."""

    @property
    def classes(self) -> list[str]:
        """The name of each class id."""
        if self._view.catalog.kind(self._name) not in ("class", "classes"):
            raise AttributeError(f"field {self._name!r} holds plain values and has no classes")
        return list(self._view.catalog.classes[self._name])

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

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(out, ValueField) for out in kwargs.get("out", ())):
            raise TypeError(f"field {self._name!r} cannot be changed in place; use ds = ds.update(...)")
        if ufunc in (np.equal, np.not_equal) and method == "__call__" and not kwargs:  # with an array on the left
            other = inputs[0] if inputs[1] is self else inputs[1]
            return self == other if ufunc is np.equal else self != other
        return getattr(ufunc, method)(*_as_arrays(inputs), **{key: _as_arrays(own) for key, own in kwargs.items()})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy sees an array, except in `np.isin`, where class names would match no id."""
        if function is np.isin:
            given = dict(zip(("element", "test_elements", "assume_unique", "invert"), args, strict=False)) | kwargs
            if given["element"] is self:
                return self.isin(given["test_elements"]) ^ bool(given.get("invert"))
        return function(*_as_arrays(args), **{key: _as_arrays(value) for key, value in kwargs.items()})

    def isin(self, values: Any) -> np.ndarray:
        """Whether each sample has one of the values. Classes may be given by name."""
        values = values._with_class_names() if isinstance(values, ValueField) else values
        return comparing.is_in(self._view, self._name, values)

    def __eq__(self, other: object) -> Any:
        """Elementwise, so that ``ds[ds.labels == 2]`` selects as it would in NumPy. A class may be given by name."""
        if isinstance(other, ValueField):
            return comparing.equal_columns(self._view, self._name, other._view, other._name)
        return comparing.equal(self._view, self._name, _as_arrays(other))

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def _ordered(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        return comparing.ordered(self._view, self._name, compare, _as_arrays(other))

    __lt__ = partialmethod(_ordered, operator.lt)
    __le__ = partialmethod(_ordered, operator.le)
    __gt__ = partialmethod(_ordered, operator.gt)
    __ge__ = partialmethod(_ordered, operator.ge)

    def __contains__(self, value: object) -> bool:
        if isinstance(value, str) and self._view.catalog.kind(self._name) in ("class", "classes"):
            return value in self.classes and bool((self == value).any())
        return value in iter(self)

    def _with_class_names(self, numbers_too: bool = True) -> Any:
        """Its values, with names in place of class ids. `numbers_too` is for classes named only by their ids."""
        names = self._view.catalog.classes[self._name]
        numbered = self._view.catalog.kind(self._name) == "class" and are_numbers(names)
        if names and (numbers_too or not numbered):
            return named_values(self._view, self._name, np.arange(len(self)))
        return self

    def __repr__(self) -> str:
        return f"<field {self._name!r}: {len(self)} values>"


def _as_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_arrays, value))
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return np.asarray(value) if isinstance(value, ValueField) else value
