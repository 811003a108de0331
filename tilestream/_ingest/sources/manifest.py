"""The description of a table of samples."""

import os
from collections.abc import Sequence
from typing import Any


class Manifest:
    """A table with one row for each sample, as a source for `ingest`. Nothing is read until then.

    Args:
        table: The path or URL of a CSV, TSV, JSON Lines or Parquet file, or a DataFrame.
        images: The column of image files. A name may lack its extension. By default, the one that is obvious.
        labels: The column of labels, or several columns of 0 and 1 for multi-labels. By default, a column named
            "label", "class", "category" or "target", if there is one.
        masks: The column of mask files. By default, a column of image files named "mask" or "mask_path".
        root: The folder or zip that the file names refer to. By default, the table's folder, or for a DataFrame the
            working directory.
        label_sep: What separates several labels in one cell, such as " ".

    Every other column becomes a field of the same name.
    """

    def __init__(
        self,
        table: Any,
        *,
        images: str | None = None,
        labels: str | Sequence[str] | None = None,
        masks: str | None = None,
        root: str | os.PathLike[str] | None = None,
        label_sep: str | None = None,
    ) -> None:
        if not isinstance(table, str | os.PathLike) and not hasattr(table, "columns"):
            raise TypeError(f"table must be a path or a DataFrame, not {type(table).__name__}")
        for argument, value in (("images", images), ("masks", masks), ("label_sep", label_sep)):
            if value is not None and not (isinstance(value, str) and value):
                raise TypeError(f"{argument}={value!r} must be a string that is not empty")
        if labels is not None and not isinstance(labels, str):
            names = list(labels) if hasattr(labels, "__iter__") else []
            if not names or not all(isinstance(name, str) for name in names):
                raise TypeError(f"labels={labels!r} must be the name of a column, or a list of names")
            if label_sep is not None:
                raise ValueError(f"label_sep={label_sep!r} splits one column, but labels={names!r} is a list")
            labels = names
        if root is not None and not isinstance(root, str | os.PathLike):
            raise TypeError(f"root={root!r} must be the path or URL of a folder or zip")
        self.table = os.fspath(table) if isinstance(table, os.PathLike) else table
        self.images = images
        self.labels = labels
        self.masks = masks
        self.root = None if root is None else os.fspath(root)
        self.label_sep = label_sep

    def __repr__(self) -> str:
        table = repr(self.table) if isinstance(self.table, str) else f"<{type(self.table).__name__}>"
        given = [f"{key}={value!r}" for key, value in vars(self).items() if key != "table" and value is not None]
        return f"Manifest({', '.join([table, *given])})"
