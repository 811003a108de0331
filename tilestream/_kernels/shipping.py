"""Compiling the kernels for a wheel. This goes through the ordinary cache, and needs only numba."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilestream._host import cores
from tilestream._kernels import SOURCES, compiling, objects, sources, targets
from tilestream._kernels.targets import LEVELS, Processor
from tilestream.errors import WorkerError

_COMMON = {"x86_64": "x86-64-v3", "aarch64": "armv8-crc"}
"""What nearly every processor of an architecture runs."""
_DEFINE_WIDTH = ("tilestream._kernels.machine", "tilestream._kernels.targets")
_ASKS_FOR_WIDTH = re.compile(rb"\b(GROUP|LANES|avx512\w*)\b")


def levels_for(kernel: str, choice: str) -> list[Processor]:
    """`choice` is "all", "native" for this processor's level, or names of levels with spaces or commas between.

    The default serves a wheel that is built here and perhaps used elsewhere, as in a container's image: this
    processor's level and the common one. A level above that is left out for a kernel that has no code for it.
    """
    own, names = targets.supported()[0], choice.replace(",", " ").split()
    if unknown := set(names) - {"all", "native", *(level.name for level in LEVELS)}:
        known = ", ".join(level.name for level in LEVELS)
        raise ValueError(f"TILESTREAM_LEVELS has {sorted(unknown)}; choose among all, native, {known}")
    if not names:
        names = [_COMMON.get(own.architecture, "")]
        texts = [text for module, text in sources.of(kernel).items() if module not in _DEFINE_WIDTH]
        if names[0] not in [level.name for level in targets.supported()] or any(map(_ASKS_FOR_WIDTH.search, texts)):
            names.append("native")
    return [level for level in LEVELS if "all" in names or level.name in names or ("native" in names and level == own)]


def write(package: Path, choice: str) -> list[str]:
    """Write the kernels where `objects.shipped` looks for them, if this is the package's folder. Returns the paths."""

    def write_one(name: str, level: Processor) -> str | None:
        try:
            code, path = compiling.obtain(name, level), objects.shipped_path(name, level)
        except WorkerError as error:
            if choice:
                raise
            warnings.warn(f"{error}; it is left to be compiled at first use", stacklevel=1)
            return None
        assert code
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        (package / path).write_bytes(objects.sealed(code))
        return path

    longest_first = sorted(SOURCES, key=lambda name: -sum(map(len, sources.of(name).values())))
    jobs = [(name, level) for name in longest_first for level in levels_for(name, choice)]
    with ThreadPoolExecutor(cores()) as pool:  # each job is a process
        return list(filter(None, pool.map(lambda job: write_one(*job), jobs)))
