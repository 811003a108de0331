"""The compiled kernel: the records that it takes, and its machine code as functions that release the GIL."""

import ctypes
from typing import Any

import numpy as np

ENTRY, MEANS_ENTRY = "tilestream_decode_windows", "tilestream_take_means"
SCRATCH_BYTES = 17 << 16

WINDOW = np.dtype([
    ("box", np.int64, 4),  # y0, x0, y1, x1
    ("image_size", np.int64, 2),
    ("tile", np.int64),
    ("first_tile", np.int64),  # the tiles under the box and its margin follow, row by row
    ("out", np.int64),  # the address for the box's first pixel
    ("strides", np.int64, 3),  # bytes to the next row, column and channel; negative where the image is turned
    ("channels", np.int64),
    ("decoded", np.int64),  # set by the kernel; 0 if the tiles are damaged, or of a kind that it does not take
])  # fmt: skip

MEANS = np.dtype([(name, np.int64, 4) for name in ("planes", "out", "down", "across")])
"""The address and the shape of each array."""
MEANS_RUN = 32
"""The pixels that it sums at once, and so the least width that it takes."""


class Kernel:
    def __init__(self, code: bytes) -> None:
        """Link an object file from `build` into this process."""
        from llvmlite import binding

        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), host_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.decode_windows = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(engine.get_function_address(ENTRY))
        self.take_means = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 2)(engine.get_function_address(MEANS_ENTRY))
        engine.detach()  # never free the code: a daemon thread may still run it while the interpreter exits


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
