"""How a field of objects is stored: a `ragged` column of boxes and class ids, and one for each attribute."""

VALUES = "values"
"""float32 rows of (x0, y0, x1, y1, class id), in the upright first image field."""
ATTRIBUTE = "attribute:"
"""Before an attribute's name, in that of its column."""


def default_of(attribute: str) -> int:
    """For objects that were stored without it."""
    return int(attribute in ("visibility", "scores"))
