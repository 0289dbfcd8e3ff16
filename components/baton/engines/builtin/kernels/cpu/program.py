"""The memory and the control flow of a kernel."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

from baton.engines.builtin.kernels.cpu.target import TARGET
from baton.engines.builtin.kernels.cpu.values import FLOAT, INT, INT32, Value, call, vector_of
from baton.engines.builtin.layers.fp8 import FP8, FP8_MAX

Index = Value | int

POINTER = ir.PointerType()
_INT8, _INT16 = ir.IntType(8), ir.IntType(16)
_ELEMENTS = {
    torch.float32: FLOAT,
    torch.float16: ir.HalfType(),
    torch.bfloat16: _INT16,
    FP8: _INT8,
    torch.int32: INT32,
    torch.int64: INT,
}
_BFLOAT16_NAN, _FP8_NAN = 0x7FC0, 0x7F
# FP8 has 20 fewer bits of mantissa than float32, and the bias of its exponent is 120 less.
_FP8_SHIFT, _FP8_REBIAS = 20, 120 << 3


@dataclass(frozen=True)
class Pointer:
    """Whatever the type in memory, a kernel loads and stores float32 and int64."""

    builder: Any
    ir: Any
    dtype: torch.dtype

    def __add__(self, offset: Index) -> "Pointer":
        index = offset.ir if isinstance(offset, Value) else INT(offset)
        address = self.builder.gep(self.ir, [index], source_etype=_ELEMENTS[self.dtype])
        return Pointer(self.builder, address, self.dtype)

    def load(self, lanes: int = 1) -> Value:
        kind = vector_of(_ELEMENTS[self.dtype], lanes)
        value = Value(self.builder, self.builder.load(self.ir, align=self.dtype.itemsize, typ=kind))
        if self.dtype == torch.bfloat16:
            return (value.cast("zext", INT32) << 16).cast("bitcast", FLOAT)
        if self.dtype == FP8:
            return _from_fp8(value.cast("zext", INT32))
        return (
            value.cast("fpext", FLOAT) if self.dtype.is_floating_point else value.cast("sext", INT)
        )

    def store(self, value: Value) -> None:
        """Round to the nearest, and a tie to the even one."""
        if self.dtype == torch.bfloat16:
            bits = value.cast("bitcast", INT32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            value = rounded.where(value.equals(value), _BFLOAT16_NAN).cast("trunc", _INT16)
        elif self.dtype == FP8:
            value = _to_fp8(value).cast("trunc", _INT8)
        else:
            value = value.cast("fptrunc", _ELEMENTS[self.dtype])
        self.builder.store(value.ir, self.ir, align=self.dtype.itemsize)

    def prefetch(self) -> None:
        """Start to read this address into the cache. It need not be a valid one."""
        read, level_2, data = INT32(0), INT32(2), INT32(1)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [self.ir, read, level_2, data])


def _from_fp8(bits: Value) -> Value:
    code = bits & 0x7F
    normal = ((code + _FP8_REBIAS) << _FP8_SHIFT).cast("bitcast", FLOAT)
    magnitude = normal.where(code > 7, code.to_float() * 2**-9).where(code < _FP8_NAN, math.nan)
    return (magnitude.cast("bitcast", INT32) + (bits >> 7 << 31)).cast("bitcast", FLOAT)


def _to_fp8(value: Value) -> Value:
    """A number that is too large becomes the largest."""
    signed = value.cast("bitcast", INT32)
    magnitude = (signed & 0x7FFFFFFF).cast("bitcast", FLOAT).at_most(FP8_MAX)
    bits = magnitude.cast("bitcast", INT32)
    normal = ((bits + 0x7FFFF + ((bits >> _FP8_SHIFT) & 1)) >> _FP8_SHIFT) - _FP8_REBIAS
    # The last place of 2**14 is worth the smallest number, so the addition rounds to a multiple.
    subnormal = (magnitude + 2**14).cast("bitcast", INT32) & 0xF
    code = subnormal.where(magnitude < 2**-6, normal).where(value.equals(value), _FP8_NAN)
    return code + (signed >> 31 << 7)


class Variable:
    """A value that a loop changes. LLVM keeps it in registers."""

    def __init__(self, program: "Program", initial: Value) -> None:
        # LLVM would give each lane of such a vector a register, which is many times slower.
        assert initial.lanes <= TARGET.lanes or initial.lanes.bit_count() == 1
        self._builder, self._type = initial.builder, initial.ir.type
        self._address = program.allocate(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._address, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.ir, self._address)


@dataclass(frozen=True)
class Program:
    """One of the pieces of a launch, each of which one thread runs.

    A kernel's Python runs once. So its own loops are unrolled, and those over `range` and `pieces`
    become the kernel's.
    """

    builder: Any
    id: Value

    def full(self, number: float, lanes: int = 1) -> Value:
        return Value(self.builder, FLOAT(number)).repeat(lanes)

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    def scratch(self, size: int) -> Pointer:
        """Float32 memory on the thread's stack."""
        return Pointer(self.builder, self.allocate(ir.ArrayType(FLOAT, size)), torch.float32)

    def allocate(self, kind: Any) -> Any:
        with self.builder.goto_entry_block():
            address = self.builder.alloca(kind)
        address.type, address.align = POINTER, 64
        return address

    def when(self, condition: Value) -> AbstractContextManager[object]:
        block: AbstractContextManager[object] = self.builder.if_then(condition.ir)
        return block

    def range(self, start: Index, end: Index, step: int = 1) -> Iterator[Value]:
        builder = self.builder
        index = self.variable(start if isinstance(start, Value) else Value(builder, INT(start)))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        current = index.value
        builder.cbranch((current < end).ir, body, after)
        builder.position_at_end(body)
        yield current
        index.value = current + step
        builder.branch(test)
        builder.position_at_end(after)

    def pieces(self, size: int, piece_size: int) -> Iterator[tuple[Index, int]]:
        """The start and the size of each piece of `size` things. Only the last may be smaller."""
        whole = size - size % piece_size
        if whole:
            for start in self.range(0, whole, piece_size):
                yield start, piece_size
        if whole < size:
            yield whole, size - whole

    def share(self, count: Value, share_size: int) -> Iterator[Value]:
        """This program's part of `count` things, of which each program takes `share_size`."""
        start = self.id * share_size
        return self.range(start, (start + share_size).at_most(count))
