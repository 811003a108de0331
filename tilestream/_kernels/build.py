"""Compiling a kernel to an object file for this processor. Run it as a program, so that numba stays out of readers.

    python -m tilestream._kernels.build NAME [checked] [narrow | portable] > kernel.o

For tests: a `checked` kernel stops its process at any access outside a buffer. A `narrow` one has the code for
processors without AVX-512, and a `portable` one that for processors other than x86.
"""

import importlib
import json
import sys
from collections.abc import Callable

from llvmlite import binding
from numba import cfunc, types

from tilestream._kernels import SOURCES
from tilestream._kernels.linking import host_machine
from tilestream._kernels.machine import LIBC


def _compiled(function: Callable[..., int]) -> binding.ModuleRef:
    compiled = cfunc(types.int64(*[types.int64] * function.__code__.co_argcount), error_model="numpy")(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = f"tilestream_{function.__name__}"
    return module


def build(name: str) -> bytes:
    entries = importlib.import_module(SOURCES[name]).ENTRIES
    module, *others = map(_compiled, entries)
    for other in others:
        module.link_in(other)
    # A reader has no numba, so the code may call nothing but what every C program has.
    called = {function.name for function in module.functions if function.is_declaration}
    if foreign := [name for name in called - LIBC if not name.startswith("llvm.")]:
        raise RuntimeError(f"the kernel calls {foreign}")
    counts = {entry.__name__: entry.__code__.co_argcount for entry in entries}
    return json.dumps(counts).encode() + b"\n" + host_machine().emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(build(sys.argv[1]))
