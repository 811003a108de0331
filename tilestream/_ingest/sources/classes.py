"""Which sub-folders are classes."""

import posixpath
import re
from collections.abc import Sequence

from tilestream._common import warn
from tilestream._ingest.decoding.files import File

_SPLIT = re.compile(r"(^|[\W_])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)([\W_\d]|set|$)", re.IGNORECASE)
_IMAGES = {"images", "image", "imgs", "img", "jpegimages"}
_MASKS = {"masks", "mask", "annotations", "ann", "labels", "gt", "segmentationclass"}


class ClassFolders:
    """The classes are the first level with more than one folder of images. A lone folder only wraps what is in it."""

    def __init__(self, files: Sequence[File]) -> None:
        folders = {tuple(path.split("/")) for path in {file.path.rpartition("/")[0] for file in files} if path}
        self._depth = 0
        while len(names := {parts[self._depth] for parts in folders if len(parts) > self._depth}) == 1:
            self._depth += 1
        self._names = sorted(names)
        common = "" if names else posixpath.commonpath([file.path.rpartition("/")[0] for file in files])
        self.wrappers = tuple(filter(None, common.split("/")))
        if names:
            wrapper = next(parts[: self._depth] for parts in folders if len(parts) > self._depth)
            self._warn(files[0].root.shown + "".join(part + "/" for part in wrapper))

    def describe(self, file: File) -> tuple[dict[str, object], str | None]:
        """A file's values, and its problem if it has one."""
        if not self._names:
            return {"paths": file.path}, None
        parts = file.path.split("/")
        if len(parts) > self._depth + 1:
            return {"labels": parts[self._depth], "paths": file.path}, None
        return {"paths": file.path}, (
            f"{file.name} has no class: it lies outside the class folders ({', '.join(self._names[:3])}"
            f"{', ...' if len(self._names) > 3 else ''}). Move it into one, or pass a list of paths for no labels"
        )

    def _warn(self, parent: str) -> None:
        splits = [name for name in self._names if _SPLIT.search(name)]
        images = [name for name in self._names if name.lower() in _IMAGES]
        masks = [name for name in self._names if name.lower() in _MASKS]
        if len(splits) > 1 and 2 * len(splits) >= len(self._names):
            example = next((name for name in splits if "train" in name.lower()), splits[0])
            warn(
                f"The sub-folders {', '.join(splits)} of {parent or '.'} look like splits, but become the classes. "
                f"Ingest each into a store of its own, starting with {parent + example!r}."
            )
        elif images and masks:
            pair = {"images": parent + images[0], "masks": parent + masks[0]}
            warn(f"The sub-folders {images[0]} and {masks[0]} become classes. To pair their files, pass {pair}.")
