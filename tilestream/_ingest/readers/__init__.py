"""From a file, array or PIL image to the pixels that are to be stored."""

from tilestream._ingest.readers.dispatch import decode

__all__ = ["decode"]
