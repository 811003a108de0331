"""From a kernel's object file to functions that release the GIL."""

import ctypes
import json
from collections.abc import Callable
from typing import Any

Kernel = dict[str, Callable[..., int]]
"""Its entries by name."""


def link(code: bytes) -> Kernel:
    """Link what `build` made into this process: a line that counts each entry's arguments, and an object file."""
    from llvmlite import binding

    entries, _, machine_code = code.partition(b"\n")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), host_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    kernel: Kernel = {
        name: ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count))(engine.get_function_address(f"tilestream_{name}"))
        for name, count in json.loads(entries).items()
    }
    engine.detach()  # never free the code: a daemon thread may still run it while the interpreter exits
    return kernel


def host() -> tuple[str, str]:
    """This processor's name and features."""
    from llvmlite import binding

    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then the name implies them
        return binding.get_host_cpu_name(), ""


def host_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    # Code and constants may be mapped any distance apart, so addresses must be whole, as in any code that LLVM runs.
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*host(), opt=3, reloc=relocation, codemodel="jitdefault", jit=True)
