import ast
import inspect
from pathlib import Path

import pytest

import tilestream as ts

PACKAGE = Path(ts.__file__).parent
LAYERS = [
    "errors", "_common", "_storage", "_format", "_sampling", "_dataset", "_ingest", "_display", "_export", "_loader",
    "_api", "__init__", "_demo", "_cli", "__main__",
]  # fmt: skip
ONLY_IN = {"torch": {"_loader", "_demo"}, "torchvision": {"_loader", "_demo"}, "numba": {"_format"}}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}))
def test_layers_import_downwards_only(layer):
    own = layer.removesuffix(".py")
    for path in [PACKAGE / layer] if layer.endswith(".py") else (PACKAGE / layer).rglob("*.py"):
        for top, *rest in imports(path):
            assert own in ONLY_IN.get(top, {own}), f"{path} imports {top}"
            if top == "tilestream":
                used = rest[0] if rest and rest[0] in LAYERS else "__init__"
                assert LAYERS.index(used) <= LAYERS.index(own), f"{path} imports {used}"


def public(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


def test_only_the_documented_names_are_public():
    assert public(ts) == sorted(ts.__all__)
    reference = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert all(f"ts.{name}" in reference for name in ts.__all__)
    assert all(f"ds.{name}" in reference for name in public(ts.Dataset))
    for function in (ts.ingest, ts.open, ts.Manifest, ts.Dataset.pytorch, ts.RandomCrop, ts.RandomResizedCrop):
        keywords = [p for p in inspect.signature(function).parameters.values() if p.default is not p.empty]
        assert all(f"{keyword.name}=" in reference for keyword in keywords)
