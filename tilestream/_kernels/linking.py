"""From a kernel's object file to functions that release the GIL."""

import ctypes
import json
from collections.abc import Callable

from tilestream._kernels import targets

Kernel = dict[str, Callable[..., int]]
"""Its entries by name."""


def link(code: bytes) -> Kernel:
    """Link what `build` made into this process: a line that counts each entry's arguments, and an object file."""
    from llvmlite import binding

    entries, _, machine_code = code.partition(b"\n")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), targets.supported()[0].machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    kernel: Kernel = {
        name: ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count))(engine.get_function_address(f"tilestream_{name}"))
        for name, count in json.loads(entries).items()
    }
    engine.detach()  # never free the code: a daemon thread may still run it while the interpreter exits
    return kernel
