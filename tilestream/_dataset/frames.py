"""A view's columns as people read them: with class names, and as a pandas DataFrame."""

from typing import Any

import numpy as np

from tilestream._dataset.view import View


def are_numbers(classes: list[str]) -> bool:
    """Whether classes have no names but their ids."""
    return classes == list(map(str, range(len(classes))))


def named_values(view: View, field: str, positions: np.ndarray) -> Any:
    """A column's values, with a class name or a list of them in place of ids."""
    kind, names = view.catalog.kind(field), view.catalog.classes[field]
    values = view.catalog.values(field, view.samples(positions), multi_hot=False)
    if kind == "class":
        return [names[own] for own in np.asarray(values).tolist()]
    return [[names[own] for own in sorted(set(ids.tolist()))] for ids in values] if kind == "classes" else values


def to_pandas(view: View) -> Any:
    try:
        import pandas as pd
    except ImportError:
        raise ImportError("to_pandas needs pandas: pip install 'tilestream[pandas]'") from None

    catalog, positions, columns = view.catalog, np.arange(len(view)), {}
    for field in catalog.fields:
        kind, names = catalog.kind(field), catalog.classes[field]
        if kind == "class":
            ids = catalog.values(field, view.samples(positions))
            columns[field] = ids if are_numbers(names) else pd.Categorical.from_codes(ids, names)
        elif kind not in ("images", "objects"):
            values = named_values(view, field, positions)
            scalars = kind == "text" or (kind == "numbers" and values.ndim == 1)
            columns[field] = values if scalars else pd.Series(np.fromiter(values, object, len(view)), dtype=object)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(view)))
