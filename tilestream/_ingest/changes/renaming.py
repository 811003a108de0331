"""`update` with `classes=` for fields that get no new values: their ids stay, and get names."""

from dataclasses import replace

from tilestream._format.manifest import Role, Snapshot, StoredField
from tilestream._ingest.options import Naming, Options


def plain(manifest: Snapshot, options: Options) -> dict[str, Naming]:
    """Names that say no field are for the masks, else for the objects."""
    for role in (Role.MASK, Role.OBJECTS):
        if fields := [name for name, stored in manifest.fields.items() if stored.role is role]:
            return dict.fromkeys(fields, Naming(options.classes, options.colours))
    raise ValueError("classes= alone names the ids of masks or objects; for labels, pass classes={'labels': names}")


def renamed(manifest: Snapshot, given: dict[str, Naming], whole: bool) -> dict[str, StoredField]:
    if given and not whole:
        raise ValueError(
            f"naming the classes of {next(iter(given))!r} changes all samples, so it needs a whole dataset"
        )
    return {name: _renamed(name, manifest.fields[name], naming) for name, naming in given.items()}


def _renamed(field: str, stored: StoredField, naming: Naming) -> StoredField:
    names = naming.names or stored.classes
    if stored.role is Role.MASK:
        colours = tuple((*colour, own) for colour, own in (naming.colours or {}).items())
        return replace(stored, classes=names, colours=colours or stored.colours)
    if naming.colours or not (stored.has_class_labels or stored.role is Role.OBJECTS):
        raise ValueError(f"classes= alone names ids, but {field!r} has none of that kind; pass its values too")
    if len(names) < len(stored.classes):
        raise ValueError(f"{field!r} has {len(stored.classes)} classes, but classes= names {len(names)}")
    ids = {name: number for number, name in enumerate(stored.classes) if name != str(number)}
    if moved := [name for at, name in enumerate(names) if ids.get(name, at) != at]:
        raise ValueError(
            f"classes= would give the name {moved[0]!r} to other samples. To change only its id, pass the values too: "
            f"ds.update({{{field!r}: ds[{field!r}]}}, classes=...). To swap names, pass the values as ids"
        )
    return replace(stored, classes=names)
