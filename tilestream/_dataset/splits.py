"""Dividing a view at random: by sample or by group, and in proportion to the values of a field."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilestream._arrays import groups
from tilestream._common import counted
from tilestream._dataset.frames import named_values
from tilestream._dataset.view import View
from tilestream._sampling import hashing


def split(view: View, fractions: Sequence[float], seed: int, stratify: str | None, group: Any) -> list[View]:
    shares = _shares(fractions, len(view))
    if group is not None:
        splits = _splits_by_group(view, np.array(shares), seed, stratify, group)
        return [view.select(splits == number) for number in range(len(shares))]
    order = np.argsort(hashing.mix(hashing.key("split", seed), np.arange(len(view))))
    if stratify is not None:
        order = order[np.argsort(strata(view, stratify)[order], kind="stable")]
    # Each split takes evenly spaced samples from those that are left, so each stratum is divided in proportion.
    views = []
    for count in np.diff(np.rint(np.cumsum([0, *shares]) * len(view)).astype(np.int64)):
        taken = (2 * np.arange(count) + 1) * len(order) // max(2 * count, 1)
        views.append(view.select(np.sort(order[taken])))
        order = np.delete(order, taken)
    return views


def _shares(fractions: Sequence[float], total: int) -> list[float]:
    if len(fractions) > 1 and min(fractions) >= 0:
        if math.isclose(sum(fractions), 1):
            return list(fractions)
        if sum(fractions) == total and all(count == int(count) for count in fractions):
            return [count / total for count in fractions]
    raise ValueError(
        f"split takes two or more fractions that add up to 1, or counts that add up to {total}; got {fractions}"
    )


def _check_column(view: View, field: str) -> None:
    catalog = view.catalog
    if field not in catalog.fields or field in catalog.images:
        columns = [name for name in catalog.fields if name not in catalog.images]
        raise ValueError(f"cannot group samples by {field!r}; the columns are {columns}")


def strata(view: View, field: str) -> np.ndarray:
    """A number for each position, shared by those with the same value. With several labels, the rarest one counts."""
    _check_column(view, field)
    catalog = view.catalog
    values = catalog.values(field, view.samples(np.arange(len(view))))
    if isinstance(values, list):
        return np.unique([repr(value) for value in values], return_inverse=True)[1]
    if catalog.kind(field) == "classes":
        rarest = np.where(values, values.sum(axis=0), len(view) + 1).argmin(axis=1)
        return np.where(values.any(axis=1), rarest, len(catalog.classes[field]))
    return np.unique(values, axis=0, return_inverse=True)[1].reshape(-1)


def _splits_by_group(view: View, shares: np.ndarray, seed: int, stratify: str | None, group: Any) -> np.ndarray:
    """Each position's split. Groups are ordered by a hash of their value, so few change sides when the data does."""
    numbers: dict[str, int] = {}
    member = np.array([numbers.setdefault(text, len(numbers)) for text in map(_text, _group_values(view, group))], int)
    if len(numbers) < np.count_nonzero(shares):
        name = repr(group) if isinstance(group, str) else "group"
        raise ValueError(f"{name} has {counted(len(numbers), 'value')}, too few for {np.count_nonzero(shares)} parts")
    order = np.concatenate([hashing.key("group", seed, ascii(text)) for text in numbers]).argsort()
    sizes = np.bincount(member)
    kinds = np.zeros(len(sizes), int) if stratify is None else _main_strata(member, strata(view, stratify))
    splits, held = np.empty(len(sizes), int), np.zeros(len(shares))
    for at in groups(kinds[order])[1]:
        own = order[at]
        ends = sizes[own].cumsum()
        # What one stratum's splits are off by, the next makes up for, as far as one of its groups goes.
        owed = (shares * held.sum() - held).cumsum().clip(-sizes[own].mean() / 2, sizes[own].mean() / 2)
        cuts = np.maximum.accumulate(shares.cumsum() * ends[-1] + owed)
        splits[own] = np.flatnonzero(shares)[cuts[shares > 0][:-1].searchsorted(ends - sizes[own] / 2)]
        held += np.bincount(splits[own], sizes[own], len(shares))
    for empty in np.flatnonzero((shares > 0) & (held == 0)):  # it gets the smallest group that can be spared
        spare = order[np.bincount(splits)[splits[order]] > 1]
        splits[spare[sizes[spare].argmin()]] = empty
    return splits[member]


def _group_values(view: View, group: Any) -> Any:
    if isinstance(group, str):
        _check_column(view, group)
        if view.catalog.kind(group) == "classes":
            raise ValueError(f"cannot group samples by {group!r}, which has several classes for each")
        return named_values(view, group, np.arange(len(view)))
    if not hasattr(group, "__len__") or len(group) != len(view):
        raise ValueError(
            f"group must be a field's name or one value for each of {len(view):,} samples, not {group!r:.60}"
        )
    return group


def _text(value: Any) -> str:
    """The same for equal values, whichever type a column or a spreadsheet gave them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _main_strata(member: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """For each group, the stratum of which it holds the greatest share."""
    pairs, counts = np.unique(np.column_stack([member, stratum]), axis=0, return_counts=True)
    pairs = pairs[np.lexsort((counts / np.bincount(stratum)[pairs[:, 1]], pairs[:, 0]))]
    return pairs[np.append(pairs[1:, 0] != pairs[:-1, 0], True), 1]
