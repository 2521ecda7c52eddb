"""Scalar arithmetic with a stated treatment of NaN and a stated precision."""

import math

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Uint32
from cutlass._mlir.dialects import arith
from cutlass._mlir.dialects import math as library

from .ptx import Value, instruction

LOG2_E = math.log2(math.e)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Choose between two values of the same type, without a branch."""
    kind = type(if_true)
    chosen = cutlass.select_(Boolean(condition).ir_value(), if_true.ir_value(), if_false.ir_value())
    return kind(chosen)


def is_nan(x: Value) -> Value:
    return ~(x == x)


def maximum(a: Value, b: Value) -> Value:
    """NaN wins, as in PyTorch. The plain hardware instruction would drop it."""
    if isinstance(a, Float32):
        return instruction("max.NaN.f32", Float32, a, b)
    return select((a > b) | is_nan(a), a, b)


def minimum(a: Value, b: Value) -> Value:
    """NaN wins, as in PyTorch."""
    if isinstance(a, Float32):
        return instruction("min.NaN.f32", Float32, a, b)
    return select((a < b) | is_nan(a), a, b)


def add(a: Value, b: Value) -> Value:
    """Of floats, rounded on its own. `a + b` may be fused with a product before it."""
    return _rounded("add", a, b)


def subtract(a: Value, b: Value) -> Value:
    return _rounded("sub", a, b)


def multiply(a: Value, b: Value) -> Value:
    return _rounded("mul", a, b)


def fma(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once."""
    return _rounded("fma", a, b, c)


def _rounded(name: str, *operands: Value) -> Value:
    kind = type(operands[0])
    return instruction(f"{name}.rn.f{kind.width}", kind, *operands)


def truncated_quotient(a: Value, b: Value) -> Value:
    """C's `/` on signed integers. Dividing by zero gives some value and does not trap."""
    return instruction(f"div.s{type(a).width}", type(a), a, b)


def truncated_remainder(a: Value, b: Value) -> Value:
    """C's `%` on signed integers, and its `fmod` on floats."""
    if isinstance(a, Float32 | Float64):
        return type(a)(arith.remf(a.ir_value(), b.ir_value()))
    return instruction(f"rem.s{type(a).width}", type(a), a, b)


def precise(name: str, *operands: Value) -> Value:
    """A function of CUDA's math library on f32 or f64, such as "sin", "erf" or "powf"."""
    return type(operands[0])(getattr(library, name)(*[x.ir_value() for x in operands]))


def approximate(name: str, *operands: Value) -> Value:
    """The hardware's "ex2", "lg2", "sin", "cos", "tanh" or "div" on f32. Subnormals are kept."""
    return instruction(f"{name}.approx.f32", Float32, *operands)


def fast_exp2(x: Value) -> Value:
    """One instruction. Results below 2^-126 become zero."""
    return instruction("ex2.approx.ftz.f32", Float32, x)


def fast_exp(x: Value) -> Value:
    return fast_exp2(x * LOG2_E)


def fast_divide(a: Value, b: Value) -> Value:
    """Within 2 units in the last place while |b| is between 2^-126 and 2^126."""
    return instruction("div.approx.ftz.f32", Float32, a, b)


def full_range_divide(a: Value, b: Value) -> Value:
    """Within 2 units in the last place for any `b`."""
    return instruction("div.full.f32", Float32, a, b)


def fast_reciprocal(x: Value) -> Value:
    """One instruction. Results below 2^-126 become zero."""
    return instruction("rcp.approx.ftz.f32", Float32, x)


def divide_unsigned(numerator: Value, denominator: Value | int) -> tuple[Value, Value]:
    """Quotient and remainder of `Int32` that are not negative, which saves the sign fix-ups."""
    quotient = Int32(Uint32(numerator) // Uint32(denominator))
    return quotient, numerator - quotient * denominator


def highest_bit(x: Value) -> Value:
    """The position of the highest 1 of an `Int32`, or -1 if it has none."""
    return instruction("bfind.u32", Int32, Uint32(x))


def nearest_integer(x: Value) -> Value:
    """A `Float32` as an `Int32`, ties to even and clamped."""
    return instruction("cvt.rni.s32.f32", Int32, x)
