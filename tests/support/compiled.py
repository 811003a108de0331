"""What the tests need compiled, kept in the kernel's cache. `python -m tests.support.compiled` fills that ahead."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilestream._kernels import SOURCES, loading, objects, targets

BUILDS = os.environ.get("KERNEL_BUILDS", "native portable").split()
FUZZED = ["blosc", "sockets", "cutter", "jpeg", "resize"]


def checked_kernel(name, build):
    """The path of a kernel that stops at a stray access. Its name changes with the source, as the kernel's does."""
    path = objects.cache_path(name, targets.named([build])).with_suffix(f".checked-{build}.o")
    if not path.exists():
        command = [sys.executable, "-m", "tilestream._kernels.build", name, "checked", build]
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
