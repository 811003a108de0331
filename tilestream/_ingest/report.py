"""The closing report of an ingest."""

from collections import Counter

from tilestream._common import counted, format_bytes, format_sizes
from tilestream._format.manifest import Manifest

_SKIPS_SHOWN = 5


def closing_report(
    url: str, manifest: Manifest, source_bytes: int, remarks: list[str], notes: Counter[str], skipped: list[list[str]]
) -> str:
    segment = manifest.segments[-1]
    stored = sum(images.stored_bytes for images in segment.images.values())
    ratio = stored / max(source_bytes, 1)
    lines = [
        f"Ingested {counted(segment.count, 'sample')} into {url}"
        + (f", which now has {manifest.count:,}" if manifest.count > segment.count else ""),
        f"size: {format_bytes(stored)}, {ratio:.2f} times the source's {format_bytes(source_bytes)}",
    ]
    for name, images in segment.images.items():
        sizes = format_sizes(images.smallest, images.largest)
        codecs = " and ".join(sorted({part.codec for part in images.parts}))
        lines.append(f"{name}: {sizes}, {images.parts[0].dtype}, {codecs} tiles")
    if segment.columns:
        lines.append(f"columns: {', '.join(segment.columns)}")
    if manifest.classes:
        lines.append(counted(len(manifest.classes), "class", "classes"))
    lines += [f"{counted(count, 'image')}: {note}" for note, count in notes.most_common()]
    lines += remarks
    if skipped:
        lines.append(f"skipped {counted(len(skipped), 'input')}, listed in ds.skipped:")
        lines += [f"  {reason}" for _, reason in skipped[:_SKIPS_SHOWN]]
    return "\n  ".join(lines).encode(errors="backslashreplace").decode()
