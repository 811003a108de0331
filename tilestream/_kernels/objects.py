"""Where compiled kernels are kept: in the wheel, and in the user's cache. A file's name says what it was made from."""

import hashlib
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path

from tilestream._kernels import sources
from tilestream._kernels.targets import Processor


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _shipped_stem(name: str, target: Processor) -> str:
    return f"_kernels/shipped/{name}-{sys.platform}-{target.name}"


def shipped_path(name: str, target: Processor) -> str:
    """Within the package. It leaves out the compiler's version, since an object file links without its compiler."""
    texts = {module: hashlib.sha256(text).digest() for module, text in sources.of(name).items()}
    return f"{_shipped_stem(name, target)}-{_digest(texts, target.cpu, target.flags)}.o"


def shipped(name: str, target: Processor) -> bytes | None:
    try:
        return unsealed(sources.read(shipped_path(name, target)) or b"")
    except OSError:  # only bytecode is installed, as in a frozen program, so no source can have been edited
        found = list(sources.PACKAGE.glob(f"{_shipped_stem(name, target)}-*.o"))
        return cached(found[0]) if len(found) == 1 else None


def _compiler_versions() -> list[bytes]:
    """As their packages record them. Importing numba would hold the GIL for a second."""
    specs = [importlib.util.find_spec(package) for package in ("numba", "llvmlite")]
    return [Path(spec.origin).with_name("_version.py").read_bytes() for spec in specs if spec and spec.origin]


def cache_path(name: str, target: Processor) -> Path:
    folder = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = _digest(shipped_path(name, target), _compiler_versions())
    return Path(folder, "tilestream", f"{name}-{target.name}-{digest}.o")


def cached(path: Path) -> bytes | None:
    with suppress(OSError):
        return unsealed(path.read_bytes())
    return None


def sealed(code: bytes) -> bytes:
    return hashlib.sha256(code).digest() + code


def unsealed(data: bytes) -> bytes | None:
    return data[32:] if data == sealed(data[32:]) else None
