"""The objects that an annotation file has for the images of a store."""

from collections import defaultdict
from itertools import takewhile

from tilestream._format.manifest import Categories
from tilestream._ingest.annotations import Annotations
from tilestream._ingest.sources import coco, lookup
from tilestream._ingest.sources.annotated import Annotated, Coco
from tilestream._ingest.sources.dispatch import annotations_of
from tilestream._ingest.sources.manifest import Manifest
from tilestream._ingest.sources.manifest_source import with_boxes
from tilestream._ingest.sources.places import Places
from tilestream.errors import SourceError


def objects_for(
    name: str, source: Annotated | Manifest, paths: list[str], samples: list[int], places: Places
) -> tuple[list[Annotations | None], Categories | None]:
    """Each sample's objects are those of the image whose path ends most like its own. Also the source's classes."""
    if isinstance(source, Coco) and source.masks:
        raise ValueError(f"update takes only the boxes for {name!r}; for masks=True, ingest the file into a new store")
    if isinstance(source, Coco) and source.root is None and (file := places.file(source.annotations)):
        found = coco.parse(file)  # its images need not be at hand
    else:
        found = with_boxes(source, places) if isinstance(source, Manifest) else annotations_of(source, places)
    by_name, owners, chosen = defaultdict(list), dict[int, str](), []
    for entry in found.entries:
        by_name[entry.path.rpartition("/")[2]].append(entry)
    for sample in samples:
        steps = lookup.cleaned(path := paths[sample]).split("/")[::-1]
        named = by_name[steps[0]]
        likeness = [sum(takewhile(bool, map(str.__eq__, steps, entry.path.split("/")[::-1]))) for entry in named]
        best = [entry for entry, own in zip(named, likeness, strict=True) if own == max(likeness)]
        if not best:
            raise SourceError(f"{source!r} does not list {path!r}; update a view of the samples that it lists")
        if len(best) > 1 or owners.setdefault(id(best[0]), path) != path:
            raise SourceError(f"{source!r} does not tell {path!r} from another image of that name")
        if best[0].problem:
            raise SourceError(best[0].problem)
        chosen.append(best[0].objects)
    return chosen, found.classes
