"""Operations on single values in registers. Precise ones follow eager's CUDA formulas."""

import functools
import math
from collections.abc import Callable
from functools import partial

from cutlass import Float32, Float64, Int32

from ..primitives import arithmetic
from ..primitives.arithmetic import LOG2_E, is_nan, maximum, minimum, precise, select
from ..primitives.ptx import Value, instruction
from .operations import fast_formulas

__all__ = ["maximum", "minimum", "precise", "select"]

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
NORMAL_RATE = 0.2316419
NORMAL_TERMS = 1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530
"""Of formula 26.2.17 in Abramowitz and Stegun's handbook, the highest power first."""
exp, tanh, erf, log1p = (partial(precise, name) for name in ("exp", "tanh", "erf", "log1p"))


def _is_float(x: Value) -> bool:
    return isinstance(x, Float32 | Float64)


def add(a: Value, b: Value) -> Value:
    return arithmetic.add(a, b) if _is_float(a) else a + b


def subtract(a: Value, b: Value) -> Value:
    return arithmetic.subtract(a, b) if _is_float(a) else a - b


def multiply(a: Value, b: Value) -> Value:
    return arithmetic.multiply(a, b) if _is_float(a) else a * b


def fma(a: Value, b: Value, c: Value) -> Value:
    return arithmetic.fma(a, b, c) if _is_float(a) else c + a * b


def absolute(x: Value) -> Value:
    return precise("absf", x) if _is_float(x) else select(x < 0, -x, x)


def sign(x: Value) -> Value:
    return type(x)(Int32(x > 0) - Int32(x < 0))


def finite_quotient(x: Value, divisor: Value, inverse: Value) -> Value:
    """One correction makes it the rounded quotient. Exact ties are common in 16-bit data."""
    guess = multiply(x, inverse)
    return fma(fma(-guess, divisor, x), inverse, guess)


def quotient(x: Value, divisor: Value, inverse: Value) -> Value:
    """The correction would lose infinities, and the sign of a zero."""
    corrected = finite_quotient(x, divisor, inverse)
    return select(absolute(corrected) > 0, corrected, multiply(x, inverse))


def _rounds_up(rest: Value, divisor: Value) -> Value:
    """Whether a division towards zero that left `rest` ended above the floor."""
    return ~(rest == 0) & ((divisor < 0) ^ (rest < 0))


def remainder(a: Value, b: Value) -> Value:
    rest = arithmetic.truncated_remainder(a, b)
    return select(_rounds_up(rest, b), rest + b, rest)


def truncated_divide(a: Value, b: Value) -> Value:
    return precise("trunc", a / b) if _is_float(a) else arithmetic.truncated_quotient(a, b)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's, in which `a == b * (a // b) + a % b` holds as closely as it can."""
    if not _is_float(a):
        whole = arithmetic.truncated_quotient(a, b)
        return select(_rounds_up(a - whole * b, b), whole - 1, whole)
    rest = arithmetic.truncated_remainder(a, b)
    near = (a - rest) / b
    near = select(_rounds_up(rest, b), near - 1, near)
    floor = precise("floor", near)
    floor = select(near - floor > 0.5, floor + 1, floor)
    floor = select(near == 0, precise("copysign", type(a)(0), a / b), floor)
    return select(b == 0, a / b, floor)


def integer_power(base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else type(base)(1)
    root = integer_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


POWERS: dict[float | None, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: multiply(x, x),
    3: lambda x: multiply(x * x, x),
    0.5: partial(precise, "sqrt"),
    -0.5: partial(precise, "rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
_FAST = fast_formulas(arithmetic.approximate, lambda x, factor: multiply(x, Float32(factor)))


def fast(name: str, x: Value) -> Value:
    if isinstance(x, Float32):
        return _FAST[f"fast_{name}"](x)
    return precise("powf", type(x)(10), x) if name == "exp10" else precise(name, x)


def short_exp(x: Value) -> Value:
    """The square keeps the subnormal results that the instruction would flush."""
    root = arithmetic.fast_exp2(x * (LOG2_E / 2))
    return multiply(root, root)


def short_tanh(x: Value) -> Value:
    """One instruction, with a relative error of at most 2^-11: what rounding to float16 has."""
    return arithmetic.approximate("tanh", x)


def xlogy(a: Value, b: Value) -> Value:
    return select((a == 0) & ~is_nan(b), type(a)(0), multiply(a, precise("log", b)))


def logaddexp(a: Value, b: Value) -> Value:
    usual = maximum(a, b) + log1p(exp(-absolute(a - b)))
    return select((a == b) & (absolute(a) == math.inf), a, usual)


def softplus(x: Value) -> Value:
    return add(maximum(x, type(x)(0)), log1p(exp(-absolute(x))))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def sigmoid_backward(grad: Value, y: Value) -> Value:
    return multiply(grad * (1 - y), y)


def tanh_backward(grad: Value, y: Value) -> Value:
    return tanh_backward_from_square(grad, y * y)


def tanh_backward_from_square(grad: Value, square: Value) -> Value:
    return multiply(grad, 1 - square)


def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def silu_backward(grad: Value, x: Value) -> Value:
    s = sigmoid(x)
    return multiply(grad * s, 1 + x * (1 - s))


def gelu(x: Value) -> Value:
    return multiply(x * 0.5, 1 + erf(x * math.sqrt(0.5)))


def gelu_backward(grad: Value, x: Value) -> Value:
    cdf = 0.5 * (1 + erf(x * math.sqrt(0.5)))
    pdf = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return multiply(grad, cdf + x * pdf)


def gelu_tanh(x: Value) -> Value:
    return multiply(0.5 * x, 1 + tanh(GELU_SCALE * (x + GELU_CUBIC * (x * x * x))))


def gelu_tanh_backward(grad: Value, x: Value) -> Value:
    t = tanh(GELU_SCALE * (x + GELU_CUBIC * (x * x * x)))
    slope = GELU_SCALE * (1 + 3 * GELU_CUBIC * (x * x))
    return multiply(grad, 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * slope)


def _logistic(scaled: Value) -> Value:
    """The sigmoid of what was multiplied by `-LOG2_E`."""
    return arithmetic.fast_reciprocal(1 + arithmetic.fast_exp2(scaled))


def _gelu_share(x: Value) -> Value:
    """`(1 + tanh(u)) / 2` is the sigmoid of `2 * u`."""
    scale = -2 * LOG2_E * GELU_SCALE
    return _logistic(x * (scale + scale * GELU_CUBIC * (x * x)))


def _normal(x: Value) -> tuple[Value, Value]:
    """The standard normal distribution function and density. The first is off by 1e-7 at most."""
    density = arithmetic.fast_exp2(x * x * (-0.5 * LOG2_E) - 0.5 * math.log2(2 * math.pi))
    t = arithmetic.fast_reciprocal(1 + NORMAL_RATE * instruction("abs.f32", Float32, x))
    tail = density * t * functools.reduce(lambda total, term: total * t + term, NORMAL_TERMS)
    return select(x < 0, tail, 1 - tail), density


def _brief_gelu_backward(grad: Value, x: Value) -> Value:
    share, density = _normal(x)
    return multiply(grad, share + x * density)


def _gated_backward(grad: Value, x: Value, share: Value, slope: Value | float) -> Value:
    """Of `x * share`, where `share` is the sigmoid of something with that slope."""
    return multiply(grad * share, 1 + x * (1 - share) * slope)


BRIEF: dict[str, Callable[..., Value]] = {
    "sigmoid": lambda x: _logistic(x * -LOG2_E),
    "silu": lambda x: multiply(x, _logistic(x * -LOG2_E)),
    "silu_backward": lambda grad, x: _gated_backward(grad, x, _logistic(x * -LOG2_E), 1.0),
    "gelu": lambda x: multiply(x, _normal(x)[0]),
    "gelu_backward": _brief_gelu_backward,
    "gelu_tanh": lambda x: multiply(x, _gelu_share(x)),
    "gelu_tanh_backward": lambda grad, x: _gated_backward(
        grad, x, _gelu_share(x), 2 * GELU_SCALE + 6 * GELU_SCALE * GELU_CUBIC * (x * x)
    ),
    "div": arithmetic.full_range_divide,
}
"""The same functions in a few instructions and with no branch, good to some roundings of f32."""
