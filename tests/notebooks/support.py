import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"


def execute(cells, folder, endpoint=None):
    """Run cells, or strings of code, in a new kernel whose working folder this is. Returns the cells with outputs."""
    cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
    environment = {**os.environ, "IPYTHONDIR": str(folder / "ipython")}
    environment.pop("MPLBACKEND", None)
    if endpoint:
        environment["AWS_ENDPOINT_URL"] = endpoint
    client = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=150, kernel_name="python3")
    return client.execute(cwd=str(folder), env=environment).cells


def shown(cell, kind):
    """The outputs of a cell that have this MIME type."""
    return [output.data[kind] for output in cell.get("outputs", []) if kind in output.get("data", {})]
