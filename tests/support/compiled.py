"""What the tests need compiled, kept in the kernel's cache. `python -m tests.support.compiled` fills that ahead."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Without its `__init__.py` the package needs only numba, so CI can compile while it installs the rest.
BARE = "import sys; sys.modules['tilestream'] = bare = type(sys)('tilestream'); bare.__path__ = ['tilestream']"
if __name__ == "__main__":
    exec(BARE)

from tilestream._kernels import SOURCES, loading, objects, targets  # noqa: E402

BUILDS = os.environ.get("KERNEL_BUILDS", "native portable wide").split()
FUZZED = ["blosc", "sockets", "cutter", "jpeg", "resize", "means"]


def checked_kernel(name, build):
    """The path of a kernel that stops at a stray access. Its name changes with the source, as the kernel's does."""
    path = objects.cache_path(name, targets.named([build])).with_suffix(f".checked-{build}.o")
    if not path.exists():
        script = f"{BARE}; import runpy; runpy.run_module('tilestream._kernels.build', run_name='__main__')"
        command = [sys.executable, "-c", script, name, "checked", build]
        code = subprocess.check_output(command, cwd=Path(__file__).parents[2])
        path.parent.mkdir(parents=True, exist_ok=True)
        (staged := path.with_suffix(f".{os.getpid()}")).write_bytes(code)
        staged.replace(path)
    return path


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:  # each kernel is compiled by a process of its own
        kernels = [pool.submit(loading.load, name) for name in SOURCES]
        kernels += [pool.submit(checked_kernel, name, build) for name in FUZZED for build in BUILDS]
        for kernel in kernels:
            kernel.result()
