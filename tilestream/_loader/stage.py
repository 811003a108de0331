"""The protocol of the loader's stages."""

from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Stage(Iterator[T]):
    """An iterator over one pass, which knows only the stage that it draws from."""

    source: "Stage[Any]"

    @property
    def ready(self) -> bool:
        """Whether `next` is sure not to wait, so that a later stage may work ahead."""
        return False

    def close(self) -> None:
        """End its threads, and those of its source."""
        self.source.close()
