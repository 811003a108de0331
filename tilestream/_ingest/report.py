"""The closing report of an ingest."""

from collections import Counter

from tilestream._common import counted, format_bytes, format_sizes
from tilestream._format.manifest import Manifest
from tilestream._ingest.collect import known_classes

_SKIPS_SHOWN = 5


def closing_report(
    url: str,
    new: Manifest,
    total: int,
    source_bytes: int,
    remarks: list[str],
    notes: Counter[str],
    skipped: list[list[str]],
) -> str:
    """`new` holds the samples of this ingest, and `total` counts the store's."""
    stored = sum(images.stored_bytes for images in new.images.values())
    ratio = stored / max(source_bytes, 1)
    lines = [
        f"Ingested {counted(new.count, 'sample')} into {url}"
        + (f", which now has {total:,}" if total > new.count else ""),
        f"size: {format_bytes(stored)}, {ratio:.2f} times the source's {format_bytes(source_bytes)}",
    ]
    for name, images in new.images.items():
        sizes = format_sizes(images.smallest, images.largest)
        codecs = " and ".join(sorted({part.codec for part in images.used_parts}))
        lines.append(f"{name}: {sizes}, {images.dtype}, {codecs} tiles")
    if columns := [name for name in new.fields if name not in new.images]:
        lines.append(f"columns: {', '.join(columns)}")
    if classes := known_classes(new):
        lines.append(counted(len(classes), "class", "classes"))
    lines += [f"{counted(count, 'image')}: {note}" for note, count in notes.most_common()]
    lines += remarks
    if skipped:
        lines.append(f"skipped {counted(len(skipped), 'input')}, listed in ds.skipped:")
        lines += [f"  {reason}" for _, reason in skipped[:_SKIPS_SHOWN]]
    return "\n  ".join(lines).encode(errors="backslashreplace").decode()
