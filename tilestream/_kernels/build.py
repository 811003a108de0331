"""Compiling the kernel to an object file for this processor. Run it as a program, so that numba stays out of readers.

    python -m tilestream._codecs.jpeg.kernel.build [checked] [narrow | portable] > kernel.o

For tests: a `checked` kernel stops its process at any access outside a buffer. A `narrow` one has the code for
processors without AVX-512, and a `portable` one that for processors other than x86.
"""

import sys
from collections.abc import Callable

from llvmlite import binding
from numba import cfunc, types

from tilestream._codecs.jpeg.kernel.call import ENTRY, MEANS_ENTRY, host_machine
from tilestream._codecs.jpeg.kernel.means import take_means
from tilestream._codecs.jpeg.kernel.windows import decode_windows


def _compiled(function: Callable[..., None], name: str) -> binding.ModuleRef:
    compiled = cfunc(types.void(*[types.int64] * function.__code__.co_argcount), error_model="numpy")(function)
    module = binding.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = name
    return module


def build() -> bytes:
    module = _compiled(decode_windows, ENTRY)
    module.link_in(_compiled(take_means, MEANS_ENTRY))
    # A reader has no numba, so the code may call nothing but what every C program has.
    if foreign := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"the kernel calls {foreign}")
    return host_machine().emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(build())
