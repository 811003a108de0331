"""A compiled kernel is used only with the sources that it was made from, on a processor that runs it."""

import ast
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import pytest

from tests.kernels.support import LEVEL
from tilestream._kernels import SOURCES, compiling, objects, shipping, sources, targets
from tilestream.errors import WorkerError

V4, V3, V2, ARM = targets.LEVELS
KERNEL = """
import json, tilestream.a as first, tilestream.b
from tilestream import c, d as e
from tilestream.f import (  # with a ) in a comment
    F,
)
from tilestream.shell import (
    g,  # and another )
    h,
)
from tilestream.package import CONSTANT
if True:
    from tilestream.shell.i import *
"""
IMPORTED = ["a", "b", "c", "d", "f", "shell/g", "shell/h", "shell/i", "package/__init__", "indirect"]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Of a kernel named `own`, beside the real compiler."""
    texts = dict.fromkeys([*IMPORTED, "__init__", "e", "shell/__init__", "shell/other"], "") | {"own": KERNEL}
    texts |= {"f": "from tilestream.indirect import F", "indirect": "F = 1", "package/__init__": "CONSTANT = 2"}
    texts |= {f"_kernels/{path.stem}": path.read_text() for path in (sources.PACKAGE / "_kernels").glob("*.py")}
    texts["_kernels/__init__"] += "SOURCES['own'] = 'tilestream.own'"
    texts["errors"] = (sources.PACKAGE / "errors.py").read_text()
    for stem, text in texts.items():
        (path := tmp_path / f"tilestream/{stem}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(sources, "PACKAGE", tmp_path / "tilestream")
    monkeypatch.setitem(SOURCES, "own", "tilestream.own")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return sources.PACKAGE


def edit(path, text="\n# edited"):
    path.write_text(path.read_text() + text)


def test_a_name_changes_with_every_module_that_is_imported_and_with_no_other(package):
    compiler = ["_kernels/build", "_kernels/machine", "_kernels/targets"]
    unrelated = ["__init__", "e", "shell/__init__", "shell/other", "_kernels/__init__", "_kernels/loading"]
    for stem in ["own", *IMPORTED, *compiler, *unrelated]:
        before = objects.shipped_path("own", V3), objects.cache_path("own", V3)
        edit(package / f"{stem}.py")
        same = objects.shipped_path("own", V3) == before[0], objects.cache_path("own", V3) == before[1]
        assert same == (stem in unrelated,) * 2, stem


@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_the_compilers_version_names_cached_kernels_but_not_shipped_ones(name, tmp_path, monkeypatch):
    before = objects.shipped_path("means", LEVEL), objects.cache_path("means", LEVEL)
    recorded = Path(importlib.util.find_spec(name).origin).with_name("_version.py").read_text()
    assert importlib.metadata.version(name) in recorded
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "_version.py").write_text(recorded.replace(importlib.metadata.version(name), "9.9"))
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert objects.shipped_path("means", LEVEL) == before[0] and objects.cache_path("means", LEVEL) != before[1]


def test_the_compiler_refuses_a_module_that_the_name_would_not_cover(package):
    edit(package / "shell/__init__.py", "raise SystemExit('an empty shell was expected')")
    edit(package / "own.py", "__import__('tilestream.shell.other')")
    with pytest.raises(WorkerError, match=r"must import tilestream\.shell\.other with a plain"):
        compiling.obtain("own", LEVEL)


def test_a_shipped_kernel_serves_only_whole_and_for_its_sources_level_and_system(package, monkeypatch):
    (path := package / objects.shipped_path("own", V3)).parent.mkdir()
    path.write_bytes(objects.sealed(b"code")[:-1])
    assert objects.shipped("own", V3) is None
    path.write_bytes(objects.sealed(b"code"))
    assert objects.shipped("own", V3) == b"code" and objects.shipped("own", V2) is None
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "another")
        assert objects.shipped("own", V3) is None
    edit(package / "indirect.py")
    assert objects.shipped("own", V3) is None


def test_without_sources_the_one_shipped_kernel_of_a_level_and_system_serves(package, monkeypatch):
    (path := package / objects.shipped_path("own", V3)).parent.mkdir()
    path.write_bytes(objects.sealed(b"code"))
    (package / "own.py").unlink()
    assert objects.shipped("own", V3) == b"code" and objects.shipped("own", V2) is None
    monkeypatch.setattr(sys, "platform", "another")
    assert objects.shipped("own", V3) is None


def test_a_failing_compiler_stops_only_a_build_whose_levels_were_chosen(package, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "SOURCES", ["own"])
    monkeypatch.setattr(compiling, "_COMPILER", "raise SystemExit('no numba')")
    with pytest.warns(UserWarning, match="no numba.*first use"):
        assert shipping.write(tmp_path, "") == []
    with pytest.raises(WorkerError, match="no numba"):
        shipping.write(tmp_path, "all")


@pytest.mark.parametrize("name", SOURCES)
def test_a_kernel_imports_only_its_sources_and_what_a_wheels_build_has(name):
    found = sources.of(name)
    allowed = {*found, "tilestream._kernels", "llvmlite", "numba", "numpy", *sys.stdlib_module_names}
    for module, text in found.items():
        for node in ast.walk(ast.parse(text)):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                origin = getattr(node, "module", alias.name)
                assert {origin, origin.partition(".")[0], f"{origin}.{alias.name}"} & allowed, (module, origin)


@pytest.fixture
def processor(monkeypatch):
    def pretend(architecture, features):
        monkeypatch.setattr(targets, "host", lambda: targets.Processor("host", architecture, "", frozenset(features)))
        monkeypatch.setattr(targets, "supported", real.__wrapped__)

    real = targets.supported
    return pretend


def test_a_level_needs_every_one_of_its_features(processor):
    for level, lower in [(V4, [V3, V2]), (V3, [V2]), (V2, None), (ARM, None)]:
        processor(level.architecture, level.features)
        assert targets.supported() == [level, *(lower or [])]
        for feature in level.features - (lower[0].features if lower else set()):
            processor(level.architecture, level.features - {feature})
            assert targets.supported() == (lower or [targets.host()])


@pytest.mark.parametrize(
    ("builder", "choice", "wide", "narrow"),
    [
        (V4, "", [V4, V3], [V3]),
        (V3, "", [V3], [V3]),
        (V2, "", [V3, V2], [V3, V2]),
        (ARM, "", [ARM], [ARM]),
        (V2._replace(architecture="riscv64"), "", [], []),
        (V4, "native", [V4], [V4]),
        (V3, "x86-64-v2, armv8-crc", [V2, ARM], [V2, ARM]),
        (V3, "all", targets.LEVELS, targets.LEVELS),
    ],
)
def test_the_levels_of_a_wheel(processor, builder, choice, wide, narrow):
    processor(builder.architecture, builder.features)
    assert (shipping.levels_for("jpeg", choice), shipping.levels_for("cutter", choice)) == (wide, narrow)


def test_an_unknown_level_is_refused():
    with pytest.raises(ValueError, match=r"TILESTREAM_LEVELS has \['v3'\].*x86-64-v3"):
        shipping.levels_for("jpeg", "v3")
