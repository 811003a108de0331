"""What a finished job reports."""

import json
from dataclasses import asdict, dataclass, field

from tilestream._format import chunks
from tilestream._format.manifest import decode_part
from tilestream._format.part import Part


@dataclass
class Written:
    """What a job wrote of one image field."""

    parts: list[Part] = field(default_factory=list)
    layout: list[tuple[int, ...]] = field(default_factory=list)
    """A layout row for each record that was not skipped, with parts numbered as in `parts`."""
    tile_counts: list[int] = field(default_factory=list)
    """For each layout row, the tiles that the written shards hold of it, over all levels."""
    shards: dict[str, int] = field(default_factory=dict)
    """The bytes of each shard that was written, by key."""
    kinds: list[tuple[str, int, bool, str, str]] = field(default_factory=list)
    """Each distinct dtype, channel count, whether those are bands, and scale, with the name of an image that has it."""


@dataclass
class Receipt:
    """All that the driver learns of a job. It is stored too, so that a rerun need not do the job again."""

    fields: dict[str, Written] = field(default_factory=dict)
    skipped: list[tuple[int, str]] = field(default_factory=list)
    """A record's place in the job, and the reason."""
    notes: dict[str, int] = field(default_factory=dict)

    @property
    def shard_keys(self) -> list[str]:
        return [key for written in self.fields.values() for key in written.shards]

    def encode(self) -> bytes:
        fields = {name: {**vars(w), "parts": list(map(asdict, w.parts))} for name, w in self.fields.items()}
        return chunks.seal(json.dumps({**vars(self), "fields": fields}).encode())

    @classmethod
    def decode(cls, data: bytes) -> "Receipt | None":
        """None if it is damaged, as it can be after a power cut."""
        if not chunks.intact(data):
            return None
        content = json.loads(data[: -chunks.CHECKSUM_SIZE])
        fields = content.pop("fields").items()
        return cls(
            {name: Written(**{**w, "parts": list(map(decode_part, w["parts"]))}) for name, w in fields}, **content
        )
