"""The numbers of a kernel. An operation on them computes nothing, but appends LLVM instructions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

FLOAT, INT, INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)


def vector_of(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(on_floats: str, on_ints: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(left: "Value", right: "Operand") -> "Value":
        emit = getattr(left.builder, on_floats if left.element == FLOAT else on_ints)
        return Value(left.builder, emit(*left.aligned(right)))

    return apply


def _comparison(symbol: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(left: "Value", right: "Operand") -> "Value":
        builder = left.builder
        emit = builder.fcmp_ordered if left.element == FLOAT else builder.icmp_signed
        return Value(builder, emit(symbol, *left.aligned(right)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of any length, which LLVM spreads over as many registers as it takes.

    No instruction has a fast-math flag, so LLVM may neither reorder nor fuse them.
    """

    builder: Any
    ir: Any

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __truediv__ = __floordiv__ = _operator("fdiv", "udiv")
    __mod__ = _operator("frem", "urem")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __and__ = _operator("", "and_")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    @property
    def lanes(self) -> int:
        return getattr(self.ir.type, "count", 1)

    @property
    def element(self) -> Any:
        return getattr(self.ir.type, "element", self.ir.type)

    def aligned(self, *others: "Operand") -> list[Any]:
        """This value and the others as LLVM's, with each scalar repeated to fit the vectors."""
        values = [
            other if isinstance(other, Value) else Value(self.builder, self.element(other))
            for other in (self, *others)
        ]
        lanes = max(value.lanes for value in values)
        return [value.repeat(lanes).ir if value.lanes < lanes else value.ir for value in values]

    def repeat(self, lanes: int) -> "Value":
        if lanes == 1:
            return self
        single = self.builder.insert_element(
            ir.VectorType(self.element, 1)(None), self.ir, INT32(0)
        )
        return Value(self.builder, single)._pick([0] * lanes)

    def cast(self, instruction: str, element: Any) -> "Value":
        emit = getattr(self.builder, instruction)
        return Value(self.builder, emit(self.ir, vector_of(element, self.lanes)))

    def to_float(self) -> "Value":
        return self.cast("sitofp", FLOAT)

    def where(self, condition: "Value", other: "Operand") -> "Value":
        """This value where `condition` holds, and `other` elsewhere."""
        return Value(self.builder, self.builder.select(condition.ir, *self.aligned(other)))

    def at_most(self, limit: "Operand") -> "Value":
        """A NaN stays one."""
        return self._replace(self > limit, limit)

    def at_least(self, limit: "Operand") -> "Value":
        return self._replace(self < limit, limit)

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Value":
        """Rounded once on a processor that has the instruction, and twice on any other."""
        return self._intrinsic("fmuladd", factor, addend)

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt")

    def exp(self) -> "Value":
        """Good to about one unit of the last place. It is 1 at 0, and 0 below -87."""
        x = self.at_least(-87).at_most(88)
        # The addition rounds x / ln 2 to a whole n, and leaves 2**n's exponent in the low bits.
        rounder = 1.5 * 2**23 + 127
        shifted = x.multiply_add(1 / math.log(2), rounder)
        power = (shifted.cast("bitcast", INT32) << 23).cast("bitcast", FLOAT)
        n = shifted - rounder
        ln2_high = 355 / 512  # it has few bits, so its product with n is exact
        rest = n.multiply_add(ln2_high - math.log(2), n.multiply_add(-ln2_high, x))
        series = rest.multiply_add(1 / math.factorial(7), 1 / math.factorial(6))
        for degree in reversed(range(6)):
            series = series.multiply_add(rest, 1 / math.factorial(degree))
        return (series * power)._replace(self < -87, 0)

    def tanh(self) -> "Value":
        power = (self * 2).exp()
        return (power - 1) / (power + 1)

    def sum(self) -> "Value":
        """Of the lanes: the halves are added for as long as there are halves, then the rest."""
        if self.lanes == 1:
            return self
        half, odd = divmod(self.lanes, 2)
        if half > 1 and not odd:
            return (self._pick([*range(half)]) + self._pick([*range(half, self.lanes)])).sum()
        first, *others = (
            Value(self.builder, self.builder.extract_element(self.ir, INT32(lane)))
            for lane in range(self.lanes)
        )
        return sum(others, first)

    def butterflies(self, distance: int) -> "Value":
        """Each pair of lanes that far apart becomes its sum and its difference."""
        lanes = range(self.lanes)
        signs = ir.VectorType(FLOAT, self.lanes)([-1 if lane & distance else 1 for lane in lanes])
        return self._pick([lane ^ distance for lane in lanes]) + self * Value(self.builder, signs)

    def _replace(self, condition: "Value", other: "Operand") -> "Value":
        mine, theirs = self.aligned(other)
        return Value(self.builder, self.builder.select(condition.ir, theirs, mine))

    def _pick(self, lanes: list[int]) -> "Value":
        mask = ir.VectorType(INT32, len(lanes))(lanes)
        return Value(self.builder, self.builder.shuffle_vector(self.ir, self.ir, mask))

    def _intrinsic(self, name: str, *others: "Operand") -> "Value":
        operands = self.aligned(*others)
        kind = operands[0].type
        suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
        return Value(self.builder, call(self.builder, f"llvm.{name}.{suffix}", kind, operands))


Operand = Value | float


def call(builder: Any, name: str, result_type: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, operands)
