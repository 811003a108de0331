"""From whatever the user passes as `source` to an ordered stream of records."""

from typing import Any

from tilestream._ingest.records import Source
from tilestream._ingest.sources.manifest import Manifest

__all__ = ["Manifest", "open_source"]


def open_source(source: Any, storage_options: dict[str, Any] | None = None, *, exclude: str | None = None) -> Source:
    """List a source without decoding it. `exclude` is the destination, which is never read as input."""
    # Imported here, so that `Manifest` alone loads no decoder.
    from tilestream._ingest.sources.dispatch import dispatch
    from tilestream._ingest.sources.places import Places

    return dispatch(source, Places(storage_options, exclude))
