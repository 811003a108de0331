import os
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"


@contextmanager
def new_kernel(folder):
    """A function that runs cells, or strings of code, in one kernel, and returns the cells with their outputs."""
    environment = {**os.environ, "IPYTHONDIR": str(folder / "ipython")}
    environment.pop("MPLBACKEND", None)
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=150, kernel_name="python3")

    def execute(*cells):
        client.nb.cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        return [client.execute_cell(cell, index) for index, cell in enumerate(client.nb.cells)]

    with client.setup_kernel(cwd=str(folder), env=environment):
        yield execute


def shown(cell, kind):
    """The outputs of a cell that have this MIME type."""
    return [output.data[kind] for output in cell.get("outputs", []) if kind in output.get("data", {})]
