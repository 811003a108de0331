import ast
from graphlib import TopologicalSorter
from pathlib import Path

from tilestream import _transforms

FOLDER = Path(_transforms.__file__).parent


def imported(path):
    """Also inside functions. A name that is taken from a package may be a module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_transforms_and_lazy_images_have_no_import_cycle():
    paths = {
        ".".join(path.relative_to(FOLDER.parents[1]).with_suffix("").parts).removesuffix(".__init__"): path
        for path in FOLDER.rglob("*.py")
    }
    graph = {name: set(imported(path)) & set(paths) for name, path in paths.items()}
    order = list(TopologicalSorter(graph).static_order())  # which raises CycleError
    assert order.index("tilestream._transforms.lazy.graph") < order.index("tilestream._transforms.transform")
