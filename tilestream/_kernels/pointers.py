"""Calling C functions by their addresses, for libraries that only the running process can find."""

from collections.abc import Callable

from llvmlite import ir

from tilestream._kernels.machine import I64, Value


def c_function(result: ir.IntType | None, *parameters: ir.IntType) -> Callable[..., Value]:
    """As `machine.libc`, but each call starts with the function's address. One that returns nothing gives 0."""
    pointer = ir.FunctionType(result or ir.VoidType(), parameters).as_pointer()

    def call(address: Value, *arguments: Value) -> Value:
        builder = address.builder
        narrowed = [builder.trunc(value.llvm, kind) for value, kind in zip(arguments, parameters, strict=True)]
        returned = builder.call(builder.inttoptr(address.llvm, pointer), narrowed)
        return Value(builder, builder.sext(returned, I64) if result else I64(0))

    return call
