"""A manifest of format 1 as today's records. Each of its segments becomes a run of every column."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from tilestream._format import parse
from tilestream._format.column import Column
from tilestream._format.manifest import MAX_SAMPLES, Role, Snapshot, StoredField, is_mask
from tilestream._format.piece import CLASS_KINDS
from tilestream._schema.channels import common_channels, common_dtype


def manifest(content: dict[str, Any]) -> Snapshot:
    segments, classes = content["segments"], tuple(content["classes"])
    ingests = tuple(map(parse.ingested, segments))
    if not segments or any({*s["images"], *s["columns"]} != set(content["fields"]) for s in segments):
        raise ValueError("its segments do not hold its fields")
    # Its one list of classes is the labels' if there are any, and else the masks'.
    labelled = any(column["kind"] in CLASS_KINDS for column in segments[0]["columns"].values())
    fields = {}
    for name in content["fields"]:
        if name in segments[0]["images"]:
            own = [segment["images"][name] for segment in segments]
            fields[name] = _image_field(name, own, content["channels"], () if labelled else classes)
        else:
            column = _column(segment["columns"][name] for segment in segments)
            named = column.pieces[0].kind in CLASS_KINDS
            fields[name] = StoredField(Role.COLUMN, {"values": column}, classes if named else ())
    return Snapshot(
        parse.number("generation", content["generation"], 1, MAX_SAMPLES),
        fields,
        ingests,
        _column(segment["skipped"] for segment in segments),
        () if any(stored.classes for stored in fields.values()) else classes,
    )


def _column(contents: Iterable[dict[str, Any]]) -> Column:
    return sum((Column.of(piece) for piece in map(parse.piece, contents) if len(piece)), Column())


def _image_field(
    name: str, segments: list[dict[str, Any]], chosen: int | None, classes: tuple[str, ...]
) -> StoredField:
    mask, bands = is_mask(name), any(segment["bands"] for segment in segments)
    parts = [part for segment in segments for part in segment["parts"]]
    checked = list(map(parse.part, parts))
    dtype = common_dtype(mask, (part.dtype for part in checked))
    channels = common_channels((part.channels for part in checked), bands, None if mask else chosen)
    if dtype is None or channels is None:
        raise ValueError(f"the images of {name!r} cannot be read as one set")
    images = {
        "parts": parts,
        "dtype": dtype.name,
        "channels": channels,
        "channels_chosen": chosen and not mask,
        "scale": segments[0]["scale"],
        "smallest": [min(segment["smallest"][axis] for segment in segments) for axis in range(2)],
        "largest": [max(segment["largest"][axis] for segment in segments) for axis in range(2)],
        **{key: sum(segment[key] for segment in segments) for key in ("stored_bytes", "decoded_bytes")},
    }
    firsts = accumulate((len(segment["parts"]) for segment in segments), initial=0)
    layout = _column(
        {"kind": "numbers", "values": segment["layout"], "first_part": first}
        for segment, first in zip(segments, firsts, strict=False)
    )
    if mask:
        unknown = Column.unknown(len(layout))
        columns = {"layout": layout, "counts": unknown, "positions": unknown}
        return StoredField(Role.MASK, columns, classes, parse.images(images))
    return StoredField(Role.BANDS if bands else Role.PICTURE, {"layout": layout}, (), parse.images(images))
