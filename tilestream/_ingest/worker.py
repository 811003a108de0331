"""Running one job, in a thread or on another machine: decode its records, write their shards, and leave a receipt."""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tilestream._format.manifest import ROW, is_mask
from tilestream._format.part import Part, design_part, size_class
from tilestream._ingest import encode
from tilestream._ingest.decoding import decode
from tilestream._ingest.decoding.files import File
from tilestream._ingest.jobs import Job
from tilestream._ingest.options import Options
from tilestream._ingest.receipt import Receipt, Written
from tilestream._ingest.records import Picture, Record
from tilestream._ingest.shards import ShardWriter
from tilestream._storage import Store
from tilestream._storage.scope import current_scope
from tilestream.errors import SourceError


@dataclass
class Task:
    job: Job
    store: Store
    folder: str
    """Where the parts go."""
    fields: list[str]
    options: Options
    skip: bool
    receipt_key: str


def run(task: Task) -> Receipt:
    writer = _Writer(task)
    scope = current_scope()
    for place, record in enumerate(task.job.records):
        scope.check()
        try:
            writer.add(record, task.job.first_row + place)
        except SourceError as error:
            if not task.skip:
                raise
            writer.receipt.skipped.append((place, str(error)))
    writer.flush()
    task.store.write(task.receipt_key, writer.receipt.encode())
    return writer.receipt


class _Writer:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._notes: Counter[str] = Counter()
        self.receipt = Receipt({name: Written() for name in task.fields}, notes=self._notes)
        self._part_numbers: dict[str, int] = {}
        self._kinds: set[tuple[Any, ...]] = set()
        self._shards = {name: ShardWriter(task.store) for name in task.fields}

    def add(self, record: Record, row: int) -> None:
        if record.problem:
            raise SourceError(record.problem)
        options = self._task.options
        images = []
        for name in self._task.fields:
            mask = is_mask(name)
            channels = None if mask else options.channels
            picture = decode(
                record.images[name], name=record.name, mask=mask, channels=channels, colours=options.colours
            )
            images.append((name, picture, encode.prepare(picture, options, mask)))
        scales = ["1", *(str(_scale(*images[0][1:], *other[1:])) for other in images[1:])]
        parts = [self._write(number, name, image, row) for number, (name, _, image) in enumerate(images)]
        for item in record.images.values():
            if isinstance(item, File):
                item.check_unchanged()

        for (name, picture, image), part, scale in zip(images, parts, scales, strict=True):
            written = self.receipt.fields[name]
            if part.path not in self._part_numbers:
                self._part_numbers[part.path] = len(written.parts)
                written.parts.append(part)
            written.layout.append((self._part_numbers[part.path], row, *image.shape[:2], picture.orientation))
            kind = (part.dtype, part.channels, picture.bands, scale)
            if (name, *kind) not in self._kinds:
                self._kinds.add((name, *kind))
                written.kinds.append((*kind, picture.name + ("" if scale == "1" else f" (with {images[0][1].name})")))
            for note in picture.notes:
                self._notes[note] += 1

    def _write(self, number: int, name: str, image: encode.Prepared, row: int) -> Part:
        task = self._task
        height, width, channels = image.shape
        part = design_part(
            f"{task.folder}/field{number}",
            image.codec,
            image.dtype,
            channels,
            size_class(height, width),
            task.options.tile,
            task.job.rows,
            task.options.overviews,
        )
        for level, y_shard, x_shard, tiles in encode.blocks(image, part, is_mask(name)):
            self._shards[name].add(level, row, y_shard, x_shard, tiles)
        return part

    def flush(self) -> None:
        for name, shards in self._shards.items():
            shards.flush()
            written = self.receipt.fields[name]
            written.shards = shards.sizes
            written.tile_counts = [shards.tile_counts[entry[ROW]] for entry in written.layout]


def _scale(first: Picture, first_image: encode.Prepared, other: Picture, other_image: encode.Prepared) -> Fraction:
    """The other image's upright size over the first one's, which must be a whole number or one over that."""
    (h0, w0), (h1, w1) = (
        image.shape[1::-1] if picture.orientation > 4 else image.shape[:2]
        for picture, image in ((first, first_image), (other, other_image))
    )
    scale = Fraction(h1, h0)
    if scale == Fraction(w1, w0) and 1 in (scale.numerator, scale.denominator):
        return scale
    message = f"{other.name} is {h1}x{w1} (height x width), but its partner {first.name} is {h0}x{w0}"
    for turned in (first, other):
        if turned.orientation > 4 and (h1, w1) == (w0, h0):
            raise SourceError(
                f"{message}: {turned.name} has EXIF orientation {turned.orientation}, which was not applied to its "
                "partner. Turn the partner to match the upright picture"
            )
    raise SourceError(f"{message}; their sizes must be equal or differ by a whole factor")
