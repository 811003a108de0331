"""What kernels are written in: memory, bit operations and vectors, as LLVM instructions that numba can call.

Every number is a 64-bit integer. A *buffer* is an address and a size in bytes, and is indexed in items.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from tilestream._kernels import targets

_TARGET = targets.named(sys.argv)
CHECKED = "checked" in sys.argv
TRIPLE = _TARGET.triple
"""Such as "x86_64-unknown-linux-gnu" or "aarch64-apple-darwin24.0.0". The architecture may not be the compiler's."""
FEATURES: frozenset[str] = frozenset() if "portable" in sys.argv else _TARGET.features
"""What the code may use, such as "sse4.2" and "avx2", or "crc" on ARM. Never ask the processor that compiles."""
_X86 = "avx2" in FEATURES
_INSTRUCTIONS = {
    "looked_up": {128: "ssse3.pshuf.b.128", 256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"},
    "products": {256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"},
    "packed": {256: "avx2.packssdw", 512: "avx512.packssdw.512"},
    "packed_bytes": {256: "avx2.packuswb", 512: "avx512.packuswb.512"},
}

GROUP = 1 if not _X86 else 4 if "avx512bw" in FEATURES or "wide" in sys.argv else 2
"""The 128-bit pieces of a register. Each holds a row of one block."""
LANES = 8 * GROUP

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

Buffer = tuple[int, int]

LIBC: set[str] = set()
"""The C library's functions that `libc` has made callable."""

_OPTIONS: Any = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled: Any = njit(**_OPTIONS)


@dataclass(frozen=True)
class Value:
    """A number or a vector. Its operators emit instructions, so the same code serves every instruction set."""

    builder: ir.IRBuilder
    llvm: Any

    def _emit(self, instruction: str, other: "Value | int") -> "Value":
        return self._new(getattr(self.builder, instruction)(self.llvm, self._operand(other)))

    def _new(self, llvm: Any) -> "Value":
        return Value(self.builder, llvm)

    def _operand(self, other: "Value | int") -> Any:
        if isinstance(other, Value):
            return other.llvm
        return self.llvm.type([other] * len(self) if isinstance(self.llvm.type, ir.VectorType) else other)

    def __len__(self) -> int:
        return self.llvm.type.count

    def __add__(self, other: "Value | int") -> "Value":
        return self._emit("add", other)

    def __sub__(self, other: "Value | int") -> "Value":
        return self._emit("sub", other)

    def __mul__(self, other: "Value | int") -> "Value":
        return self._emit("mul", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._emit("or_", other)

    def __lshift__(self, other: "Value | int") -> "Value":
        return self._emit("shl", other)

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._emit("ashr", other)

    def unsigned_shift(self, other: "Value | int") -> "Value":
        return self._emit("lshr", other)

    def byte_swapped(self) -> "Value":
        return self._new(self.builder.bswap(self.llvm))

    def trailing_zeros(self) -> "Value":
        return self._new(self.builder.cttz(self.llvm, cgutils.true_bit))

    def where(self, comparison: str, other: int) -> "Value":
        """A number with a bit for each lane in which a signed comparison holds."""
        holds = self.builder.icmp_signed(comparison, self.llvm, self._operand(other))
        return self._new(self.builder.zext(self.builder.bitcast(holds, ir.IntType(len(self))), I64))

    def clipped(self, low: int, high: int) -> "Value":
        result = self.llvm
        for comparison, limit in (("<", self._operand(low)), (">", self._operand(high))):
            result = self.builder.select(self.builder.icmp_signed(comparison, result, limit), limit, result)
        return self._new(result)

    def resized(self, item: ir.IntType) -> "Value":
        """Each lane sign-extended, or cut short."""
        cast = self.builder.sext if item.width > self.llvm.type.element.width else self.builder.trunc
        return self._new(cast(self.llvm, ir.VectorType(item, len(self))))

    def widened(self, item: ir.IntType) -> "Value":
        """Each lane zero-extended."""
        return self._new(self.builder.zext(self.llvm, ir.VectorType(item, len(self))))

    def viewed(self, item: ir.IntType) -> "Value":
        """The same bits in lanes of another width."""
        count = len(self) * self.llvm.type.element.width // item.width
        return self._new(self.builder.bitcast(self.llvm, ir.VectorType(item, count)))

    def spread(self, item: ir.IntType, lanes: int) -> "Value":
        """A number in every lane."""
        one = self.builder.bitcast(self.builder.trunc(self.llvm, item), ir.VectorType(item, 1))
        return self._new(one).picked([0] * lanes)

    def picked(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Some lanes. Those of `other` are numbered after its own."""
        numbers = ir.VectorType(I32, len(lanes))(list(lanes))
        return self._new(self.builder.shuffle_vector(self.llvm, (self if other is None else other).llvm, numbers))

    def looked_up(self, lanes: "Value") -> "Value":
        """Within each 128-bit piece, the bytes that `lanes` number. A negative number gives 0."""
        if "ssse3" in FEATURES:
            return self._x86("looked_up", lanes, I8)
        builder, kind = self.builder, self.llvm.type
        if "neon" in FEATURES:
            signature = ir.FunctionType(kind, [kind, kind])
            table = builder.module.declare_intrinsic("llvm.aarch64.neon.tbl1.v16i8", fnty=signature)
            return self._new(builder.call(table, [self.llvm, lanes.llvm]))
        result, inside = self.llvm, builder.and_(lanes.llvm, lanes._operand(15))
        for lane in map(I32, range(len(self))):
            item = builder.extract_element(self.llvm, builder.extract_element(inside, lane))
            result = builder.insert_element(result, item, lane)
        zeros = self._operand(0)
        return self._new(builder.select(builder.icmp_signed("<", lanes.llvm, zeros), zeros, result))

    def joined(self, other: "Value") -> "Value":
        return self.picked(range(2 * len(self)), other)

    def zipped(self, other: "Value") -> tuple["Value", "Value"]:
        """The two vectors' lanes in turn, within each 128-bit piece: from its low half, and from its high half."""
        count, piece = len(self), 128 // self.llvm.type.element.width
        low = [start + i + side for start in range(0, count, piece) for i in range(piece // 2) for side in (0, count)]
        return self.picked(low, other), self.picked([lane + piece // 2 for lane in low], other)

    def dot(self, first: int, second: int) -> "Value":
        """Each pair of 16-bit lanes times a pair of factors, summed in 32 bits."""
        return self.products(self._new(self.llvm.type([first, second] * (len(self) // 2))))

    def products(self, factors: "Value") -> "Value":
        """16-bit lanes times those of another vector, with each pair summed in 32 bits."""
        if _X86:
            return self._x86("products", factors, I32)
        products = self.resized(I32) * factors.resized(I32)
        return products.picked(range(0, len(self), 2)) + products.picked(range(1, len(self), 2))

    def packed(self, high: "Value") -> "Value":
        """32-bit lanes saturated to 16 bits, in the order that they had before `zipped`."""
        if _X86:
            return self._x86("packed", high, I16)
        return self.joined(high).clipped(-(1 << 15), (1 << 15) - 1).resized(I16)

    def packed_bytes(self, high: "Value") -> "Value":
        """As `packed`, from 16 bits to the range from 0 to 255."""
        if _X86:
            return self._x86("packed_bytes", high, I8)
        return self.joined(high).clipped(0, 255).resized(I8)

    def _x86(self, name: str, other: "Value", item: ir.IntType) -> "Value":
        """An instruction that works on each 128-bit piece alone, and gives lanes of `item`."""
        bits, half = len(self) * self.llvm.type.element.width, len(self) // 2
        if bits == 512 and "avx512bw" not in FEATURES:
            halves = range(half), range(half, len(self))
            low, high = (self.picked(lanes)._x86(name, other.picked(lanes), item) for lanes in halves)
            return low.joined(high)
        signature = ir.FunctionType(ir.VectorType(item, bits // item.width), [self.llvm.type] * 2)
        function = cgutils.get_or_insert_function(
            self.builder.module, signature, f"llvm.x86.{_INSTRUCTIONS[name][bits]}"
        )
        return self._new(self.builder.call(function, [self.llvm, other.llvm]))


@dataclass(frozen=True)
class Memory:
    """A buffer, as `instructions` see it."""

    address: Value
    size: Value

    def load(self, item: ir.IntType, index: Value, lanes: int) -> Value:
        return Value(index.builder, index.builder.load(self._pointer(item, index, lanes), align=1))

    def store(self, index: Value, vector: Value) -> None:
        index.builder.store(vector.llvm, self._pointer(vector.llvm.type.element, index, len(vector)), align=1)

    def prefetch(self, byte: Value) -> None:
        """A hint, which may lie outside the buffer."""
        builder, pointer = byte.builder, I8.as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [pointer, I32, I32, I32])
        hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr((self.address + byte).llvm, pointer), I32(0), I32(2), I32(1)])

    def _pointer(self, item: ir.IntType, index: Value, lanes: int) -> Any:
        builder, width = index.builder, item.width // 8
        if CHECKED:
            before = builder.icmp_signed("<", index.llvm, I64(0))
            after = builder.icmp_signed(">", ((index + lanes) * width).llvm, self.size.llvm)
            with builder.if_then(builder.or_(before, after), likely=False):
                trap = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.trap")
                builder.call(trap, [])
        start = builder.inttoptr(self.address.llvm, item.as_pointer())
        return builder.bitcast(builder.gep(start, [index.llvm]), ir.VectorType(item, lanes).as_pointer())


@contextmanager
def repeated(count: Value) -> Iterator[Value]:
    """What is emitted inside runs for each number below `count`."""
    with cgutils.for_range(count.builder, count.llvm) as loop:
        yield Value(count.builder, loop.index)


def summed(start: Value, terms: Callable[[Value], list[Value]], count: Value) -> list[Value]:
    """A loop that adds up the vectors that `terms` gives for each number below `count`, each sum from `start`."""
    builder = start.builder
    totals = [cgutils.alloca_once_value(builder, start.llvm) for _ in terms(count * 0)]
    with repeated(count) as number:
        for total, term in zip(totals, terms(number), strict=True):
            builder.store(builder.add(builder.load(total), term.llvm), total)
    return [Value(builder, builder.load(total)) for total in totals]


def instructions(emit: Callable[..., Value | None]) -> Any:
    """Lets compiled code call a function of `Memory` and `Value`s, with buffers and numbers. It returns a number."""
    parameters = inspect.signature(emit).parameters.values()
    kinds = [types.UniTuple(types.int64, 2) if p.annotation is Memory else types.int64 for p in parameters]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        def wrap(llvm: Any) -> Memory | Value:
            if llvm.type == I64:
                return Value(builder, llvm)
            return Memory(*(Value(builder, item) for item in cgutils.unpack_tuple(builder, llvm)))

        result = emit(*map(wrap, arguments))
        return I64(0) if result is None else result.llvm

    def typed(*_: Any) -> Any:
        return types.int64(*kinds), generate

    typed.__name__ = emit.__name__
    names = ["context", *(p.name for p in parameters)]
    plain = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    typed.__signature__ = inspect.Signature(plain)  # type: ignore[attr-defined]
    return intrinsic(typed)


def c_function(result: ir.IntType | None, *parameters: ir.IntType) -> Callable[..., Value]:
    """For `instructions` to call, with its address and then its arguments as numbers. Without a result it gives 0."""
    pointer = ir.FunctionType(result or ir.VoidType(), parameters).as_pointer()

    def call(address: Value, *arguments: Value) -> Value:
        builder = address.builder
        narrowed = [builder.trunc(value.llvm, kind) for value, kind in zip(arguments, parameters, strict=True)]
        returned = builder.call(builder.inttoptr(address.llvm, pointer), narrowed)
        return Value(builder, builder.sext(returned, I64) if result else I64(0))

    return call


def libc(name: str, result: ir.IntType, *parameters: ir.IntType) -> Callable[..., Value]:
    """A `c_function` of the C library, whose address the linker finds."""
    LIBC.add(name)

    def call(*arguments: Value) -> Value:
        builder = arguments[0].builder
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), name)
        return c_function(result, *parameters)(Value(builder, builder.ptrtoint(function, I64)), *arguments)

    return call


def _loader(item: ir.IntType) -> Any:
    def load(buffer: Memory, index: Value) -> Value:
        builder = index.builder
        return Value(builder, builder.zext(builder.bitcast(buffer.load(item, index, 1).llvm, item), I64))

    return instructions(load)


def _storer(item: ir.IntType) -> Any:
    def store(buffer: Memory, index: Value, number: Value) -> None:
        buffer.store(index, number.spread(item, 1))

    return instructions(store)


load8, load16, load32, load64 = map(_loader, (I8, I16, I32, I64))
"""Unsigned."""
store8, store16, store32, store64 = map(_storer, (I8, I16, I32, I64))


@instructions
def load_bits(buffer: Memory, byte: Value) -> Value:
    """Eight bytes as a big-endian number."""
    return Value(byte.builder, byte.builder.bitcast(buffer.load(I8, byte, 8).llvm, I64)).byte_swapped()


@instructions
def top_bits(word: Value, count: Value) -> Value:
    """From 1 to 64 of them."""
    return word.unsigned_shift(count * -1 + 64)


@instructions
def trailing_zeros(word: Value) -> Value:
    """Of a word that is not 0."""
    return word.trailing_zeros()


@instructions
def rarely(condition: Value) -> Value:
    """A condition, with the hint to move the code that it guards out of the way."""
    expect = condition.builder.module.declare_intrinsic("llvm.expect", [I64], ir.FunctionType(I64, [I64, I64]))
    return Value(condition.builder, condition.builder.call(expect, [condition.llvm, I64(0)]))


@compiled
def region(buffer: Buffer, extent: tuple[int, int]) -> Buffer:
    """The buffer for a start and a size inside another."""
    return buffer[0] + extent[0], extent[1]


@compiled
def span(spans: Buffer, number: int) -> Buffer:
    """One of the buffers that rows of a start and an end address stand for."""
    start = load64(spans, 2 * number)
    return start, load64(spans, 2 * number + 1) - start
