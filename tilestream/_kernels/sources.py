"""The source code that a kernel is made from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tilestream._kernels import SOURCES

PACKAGE = Path(__file__).parents[1]

_IMPORT = re.compile(r"^[ \t]*(?:from (tilestream[\w.]*) import (\([^)]*|.*)|import (.*))", re.MULTILINE)
_LOADER: Any = __spec__.loader


def read(path: str) -> bytes | None:
    """A file of this package, which may lie in a ZIP archive."""
    with suppress(OSError):
        return _LOADER.get_data(f"{PACKAGE}/{path}")
    return None


def _text(module: str) -> bytes | None:
    stem = "/".join(["", *module.split(".")[1:]])
    package = read(f"{stem}/__init__.py"[1:])
    return read(f"{stem}.py"[1:]) if package is None else package


def _imported(text: bytes) -> list[str]:
    """Our modules that it names. A package counts only if something is taken from its `__init__.py`."""
    modules = []
    for origin, names, plain in _IMPORT.findall(re.sub("#.*", "", text.decode())):
        modules += re.findall(r"\btilestream\b[\w.]*", plain)
        is_package = origin and read("/".join([*origin.split(".")[1:], "__init__.py"])) is not None
        for name in re.findall(r"(\w+|\*)(?:\s+as\s+\w+)?", names):
            modules.append(f"{origin}.{name}" if is_package and _text(f"{origin}.{name}") is not None else origin)
    return modules


def of(kernel: str) -> dict[str, bytes]:
    """By module: the kernel's, the compiler's, and all ours that they import. The compiler may import no other."""
    waiting, found = [SOURCES[kernel], "tilestream._kernels.build"], {}
    for module in waiting:
        if module not in found:
            if (text := _text(module)) is None:
                raise FileNotFoundError(f"the source of {module} is not installed")
            found[module] = text
            waiting += _imported(text)
    del found["tilestream._kernels"]  # it only lists the kernels, and a new one does not change the others
    return found
