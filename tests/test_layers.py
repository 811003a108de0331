import ast
from collections import Counter
from pathlib import Path

import pytest

import tilestream as ts

PACKAGE = Path(ts.__file__).parent
LAYERS = [
    "errors", "_common", "_host", "_arrays", "_kernels", "_storage", "_schema", "_format", "_index", "_codecs",
    "_sampling", "_read", "_dataset", "_stitch", "_ingest", "_display", "_export", "_transforms", "_loader", "_api",
    "__init__", "_demo", "_cli", "__main__",
]  # fmt: skip
ONLY_IN = {
    "torch": {"_transforms", "_loader", "_demo"},
    "torchvision": {"_transforms", "_loader", "_demo"},
    "numba": {"_kernels"},
    "llvmlite": {"_kernels", "_codecs"},
}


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


def test_a_public_class_name_has_one_meaning():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_a_folder_can_be_taken_in_at_a_glance():
    files = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert [folder for folder, count in files.items() if count > 20] == []
