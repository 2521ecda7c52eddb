"""Activations, and other functions of single elements."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..intrinsics import narrowed, primitive, wide
from ..operations import CLAMP_SPLITS_TIES
from ..refusal import refuse
from .table import COMPOSITES, Function, composite


@composite()
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if not 0 <= p <= 1 or (training and p):
        refuse("dropout that is active")
    return input


def _in_float32(function: Function) -> Function:
    """For a function whose result has the dtype of its first argument."""
    return lambda input, *args, **kwargs: narrowed(
        function(wide(input), *args, **kwargs), input.dtype
    )


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta == 1:
        return torch.where(x > threshold, x, primitive("softplus", x))
    return torch.where(x * beta > threshold, x, primitive("softplus", x * beta) / beta)


def _elu(x: Tensor, alpha: float = 1.0, divisor: float | None = None) -> Tensor:
    below = torch.where(x > 0, 0, x)
    return torch.where(x > 0, x, alpha * (below if divisor is None else below / divisor).expm1())


def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """It has no gradient at the ends, whatever `clamp` has."""
    return torch.where(x <= min_val, min_val, torch.where(x >= max_val, max_val, x))


_ACTIVATIONS: dict[str, Function] = {
    "softplus": _softplus,
    "log_sigmoid": lambda x: -primitive("softplus", -x),
    "leaky_relu": lambda x, negative_slope=0.01: torch.where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, alpha),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "mish": lambda x: x * primitive("softplus", x).tanh(),
    "hardtanh": _hardtanh,
    "relu6": partial(_hardtanh, min_val=0, max_val=6),
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "softsign": lambda x: x / (1 + x.abs()),
}
COMPOSITES |= {name: _in_float32(function) for name, function in _ACTIVATIONS.items()}
COMPOSITES |= {
    "relu": lambda input: torch.where(input <= 0, 0, input),
    "square": lambda input: input**2,
    "reciprocal": lambda input: primitive("div", 1, input),
    "rdiv": lambda input, other: input.reciprocal() * other,
    "rsub": lambda input, other: primitive("sub", other, input),
    "isnan": lambda input: input != input,
    "isinf": lambda input: input.abs() == math.inf,
    "isfinite": lambda input: input.abs() < math.inf,
    "logical_xor": lambda input, other: input.bool() != other.bool(),
}


@composite()
def glu(input: Tensor, dim: int = -1) -> Tensor:
    a, b = input.chunk(2, dim)
    return a * b.sigmoid()


@composite("clamp", "clip")
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    y = input if min is None else input.clamp_min(min)
    y = y if max is None else y.clamp_max(max)
    if not (isinstance(min, Tensor) and isinstance(max, Tensor)):
        return y
    # The rest changes no value. It gives eager's gradients where the bounds are equal.
    if not CLAMP_SPLITS_TIES:
        return torch.where((min == max) & (input < min), y.detach(), y) if min.requires_grad else y
    whole = torch.where(input < min, min, torch.where(input > max, max, input))
    return torch.where((min == max) | input.isnan(), whole, y)


@composite()
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) or not input.is_floating_point():
        value = (
            torch.full((), value, dtype=input.dtype, device=input.device)
            if isinstance(value, int | float)
            else value.to(input.dtype)
        )
    return torch.where(mask, value, input).contiguous()


@composite()
def nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = torch.finfo(input.dtype).max
    x = torch.where(input == math.inf, largest if posinf is None else posinf, input)
    x = torch.where(input == -math.inf, -largest if neginf is None else neginf, x)
    return torch.where(input != input, 0.0 if nan is None else nan, x)


@composite()
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 0 or 1 is exact."""
    a, b = wide(input), wide(end)
    w = wide(weight) if isinstance(weight, Tensor) else primitive("cast", weight, a.dtype)
    y = torch.where(w.abs() < 0.5, primitive("fma", b - a, w, a), primitive("fma", b - a, w - 1, b))
    return narrowed(y, torch.result_type(input, end))


@composite()
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    if type(value) is int and value == 1:
        return primitive("fma", tensor1, tensor2, input)
    return torch.add(input, tensor1 * tensor2, alpha=value)


@composite()
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    return torch.add(input, tensor1 / tensor2, alpha=value)
