"""Another version of tilestream, to measure this one against in the same run."""

import argparse
import importlib
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


def checkout(text: str) -> Path:
    """The value of `--baseline`."""
    folder = Path(text).resolve()
    if not (folder / "tilestream" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{folder} has no tilestream/__init__.py; pass the root of a checkout")
    return folder


def import_from(folder: Path) -> None:
    """Make this process use a checkout's tilestream. PYTHONPATH would not do: the working folder comes before it."""
    importlib.import_module("tests.support")  # the servers stay ours
    sys.path.insert(0, str(folder))
    found = Path(importlib.import_module("tilestream").__path__[0])
    if found != folder / "tilestream":
        raise ImportError(f"tilestream was imported from {found}, not from {folder}")


def compile_kernels(baseline: Path | None = None) -> None:
    """Have the kernels in the cache, a baseline's too, so that no compiler shares the cores with a measurement."""
    os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # a contender gets a home of its own
    root = Path(importlib.import_module("tilestream").__path__[0])
    loading = next(root.rglob("loading.py")).relative_to(root.parent).with_suffix("")
    importlib.import_module(".".join(loading.parts)).load()
    if baseline:
        figures(baseline, "baseline.compile_kernels", ())


def beside(baseline: Path, function: str, *values: Any, rounds: int) -> list[list[str]]:
    """Rows of a name, this version's median, the baseline's, and their ratio.

    `function`, as "module.name" in this package, returns figures by name. The versions take turns in fresh processes.
    """
    runs = [[figures(folder, function, values) for folder in (ROOT, baseline)] for _ in range(rounds)]
    rows = []
    for name in runs[0][0]:
        ours, theirs = (statistics.median(run[side][name] for run in runs) for side in (0, 1))
        rows.append([name, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}"])
    return rows


def figures(folder: Path, function: str, values: tuple[Any, ...]) -> dict[str, float]:
    """What a function of this package returns in a fresh process that uses a checkout's tilestream."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "call")).write_bytes(pickle.dumps((folder, function, values)))
        subprocess.run([sys.executable, "-m", __name__, file], cwd=ROOT, check=True)
        return pickle.loads(file.read_bytes())


def _answer(file: Path) -> None:
    folder, function, values = pickle.loads(file.read_bytes())
    import_from(folder)
    module, name = function.split(".")
    file.write_bytes(pickle.dumps(getattr(importlib.import_module(f"{__package__}.{module}"), name)(*values)))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
