"""Puts compiled kernels into the wheel. TILESTREAM_LEVELS chooses the processors, as in `_kernels/shipping.py`."""

import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable" or sys.platform == "win32":
            return
        # The package's `__init__.py` imports dependencies that a build does not have.
        sys.modules["tilestream"] = package = ModuleType("tilestream")
        package.__path__ = [str(Path(self.root, "tilestream"))]
        from tilestream._kernels import shipping

        for path in shipping.write(Path(self._folder.name), os.environ.get("TILESTREAM_LEVELS", "")):
            build_data["force_include"][f"{self._folder.name}/{path}"] = f"tilestream/{path}"

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
