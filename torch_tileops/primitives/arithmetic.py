"""Scalar arithmetic with a stated treatment of NaN and a stated precision."""

import math

import cutlass
from cutlass import Boolean, Float32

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


def fast_exp(x: Value) -> Value:
    """Two instructions. Results below 2^-126 become zero."""
    return instruction("ex2.approx.ftz.f32", Float32, x * LOG2_E)


def fast_divide(a: Value, b: Value) -> Value:
    """Within 2 units in the last place while |b| is between 2^-126 and 2^126."""
    return instruction("div.approx.ftz.f32", Float32, a, b)
