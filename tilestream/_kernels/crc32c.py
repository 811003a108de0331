"""The kernel that checks CRC-32C with the processor's own instruction, for three tiles in turn to hide its latency."""

from llvmlite import ir

from tilestream._kernels.machine import (
    FEATURES,
    I8,
    I32,
    I64,
    Buffer,
    Value,
    compiled,
    instructions,
    load8,
    load64,
    span,
)

_X86 = "sse4.2" in FEATURES
_HAS_INSTRUCTION = _X86 or "crc" in FEATURES
_ONES = 0xFFFFFFFF


@instructions
def _add_word(crc: Value, word: Value) -> Value:
    return (
        _call("x86.sse42.crc32.64.64", I64, crc, I64, word) if _X86 else _call("aarch64.crc32cx", I32, crc, I64, word)
    )


@instructions
def _add_byte(crc: Value, byte: Value) -> Value:
    return _call("x86.sse42.crc32.32.8", I32, crc, I8, byte) if _X86 else _call("aarch64.crc32cb", I32, crc, I32, byte)


def _call(name: str, state: ir.IntType, crc: Value, item: ir.IntType, data: Value) -> Value:
    builder = crc.builder
    if not _HAS_INSTRUCTION:
        return crc
    function = builder.module.declare_intrinsic(f"llvm.{name}", fnty=ir.FunctionType(state, [state, item]))
    result = builder.call(function, [builder.trunc(crc.llvm, state), builder.trunc(data.llvm, item)])
    return Value(builder, builder.zext(result, I64))


@compiled
def _finished(crc: int, tile: Buffer, words: int) -> int:
    for i in range(words, tile[1] >> 3):
        crc = _add_word(crc, load64(tile, i))
    for i in range(tile[1] & -8, tile[1]):
        crc = _add_byte(crc, load8(tile, i))
    return crc ^ _ONES


def all_leave(residue: int, addresses: int, count: int) -> int:
    """1 if that is the CRC of the bytes between each pair of addresses. 0 if not, or without the instruction."""
    spans, differences = (addresses, 16 * count), 0
    for first in range(0, count, 3):
        a, b, c = span(spans, first), span(spans, min(first + 1, count - 1)), span(spans, min(first + 2, count - 1))
        words, x, y, z = min(a[1], b[1], c[1]) >> 3, _ONES, _ONES, _ONES
        for i in range(words):
            x, y, z = _add_word(x, load64(a, i)), _add_word(y, load64(b, i)), _add_word(z, load64(c, i))
        differences |= _finished(x, a, words) ^ residue | _finished(y, b, words) ^ residue
        differences |= _finished(z, c, words) ^ residue
    return _HAS_INSTRUCTION and not differences


ENTRIES = [all_leave]
