"""The processors that kernels are compiled for."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple


class Processor(NamedTuple):
    name: str
    architecture: str
    cpu: str
    features: frozenset[str]
    """By LLVM's names. The code runs wherever the processor and the system support them all."""

    @property
    def triple(self) -> str:
        """A target is always for the system that compiles, since kernels take constants from its C library."""
        from llvmlite import binding

        return f"{self.architecture}-{binding.get_process_triple().partition('-')[2]}"

    @property
    def flags(self) -> str:
        if self.name == "host":  # its name may imply features that a virtual machine hides
            return ",".join("-+"[present] + feature for feature, present in sorted(_host_features().items()))
        return ",".join(f"+{feature}" for feature in sorted(self.features))

    def machine(self) -> Any:
        from llvmlite import binding

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        # Code and constants may be mapped any distance apart, so addresses must be whole, as in all that LLVM runs.
        relocation = "static" if self.architecture == "x86_64" else "default"
        return binding.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.flags, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
        )


_V2 = frozenset(["cx16", "popcnt", "sahf", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "crc32"])
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

LEVELS = [
    Processor("x86-64-v4", "x86_64", "x86-64-v4", _V4),
    Processor("x86-64-v3", "x86_64", "x86-64-v3", _V3),
    Processor("x86-64-v2", "x86_64", "x86-64-v2", _V2),
    Processor("armv8-crc", "aarch64", "generic", frozenset(["neon", "crc"])),
]
"""What a wheel may hold, the fastest first. Those of x86-64 are its psABI's."""


@cache
def _host_features() -> dict[str, bool]:
    """LLVM counts a feature as absent if the system does not save its registers."""
    from llvmlite import binding

    try:
        return dict(binding.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system, and then the processor's name implies them
        return {}


def host() -> Processor:
    from llvmlite import binding

    architecture = binding.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    features = {feature for feature, present in _host_features().items() if present}
    if (sys.platform, architecture) == ("darwin", "aarch64"):
        features |= {"neon", "crc"}
    return Processor("host", architecture, binding.get_host_cpu_name(), frozenset(features))


@cache
def supported() -> list[Processor]:
    """The levels that run here, the fastest first, or else just this very processor."""
    own = host()
    levels = [level for level in LEVELS if level.architecture == own.architecture and level.features <= own.features]
    return levels or [own]


def named(words: Sequence[str]) -> Processor:
    """The target that a command line names, by default the best for this processor."""
    return next((target for target in (*LEVELS, host()) if target.name in words), supported()[0])
