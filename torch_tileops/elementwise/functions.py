"""`tileops.NAME` for each elementwise op, with the arguments of its PyTorch namesake.

A call with `out=` or `inplace=` is left to eager.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..expr.operations import check_floating
from ..runtime.dispatch import run_declined
from ..runtime.operands import unwrapped
from . import ops as ops

__all__ = [
    "add",
    "cos",
    "div",
    "eq",
    "exp",
    "fast_cos",
    "fast_exp",
    "fast_exp10",
    "fast_log",
    "fast_log2",
    "fast_log10",
    "fast_sin",
    "fast_tan",
    "ge",
    "geglu",
    "gelu",
    "gt",
    "le",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "lt",
    "mul",
    "ne",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "sub",
    "swiglu",
    "tanh",
    "where",
]

Operand = Tensor | float
Out = Tensor | None
NUMBERS = (int, float, complex)

_ops = torch.ops.tileops


def _in_eager(name: str, reason: str, *args: Any, **kwargs: Any) -> Any:
    return run_declined(name, reason, lambda: getattr(torch, name)(*args, **kwargs))


def _into(name: str, *args: Any, **kwargs: Any) -> Any:
    return _in_eager(name, "out= is not served", *args, **kwargs)


def _fast(name: str, overload: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # Raised by the op itself, the error would come out of `torch.compile` wrapped in another.
    if isinstance(x, Tensor):
        check_floating(name, x)
    return overload(x)


def fast_exp(input: Tensor) -> Tensor:
    """`torch.exp`, on approximate instructions."""
    return _fast("fast_exp", _ops.fast_exp.default, input)


def fast_exp10(input: Tensor) -> Tensor:
    """`10 ** input`, on approximate instructions."""
    return _fast("fast_exp10", _ops.fast_exp10.default, input)


def fast_log(input: Tensor) -> Tensor:
    """`torch.log`, on approximate instructions."""
    return _fast("fast_log", _ops.fast_log.default, input)


def fast_log2(input: Tensor) -> Tensor:
    """`torch.log2`, on approximate instructions."""
    return _fast("fast_log2", _ops.fast_log2.default, input)


def fast_log10(input: Tensor) -> Tensor:
    """`torch.log10`, on approximate instructions."""
    return _fast("fast_log10", _ops.fast_log10.default, input)


def fast_sin(input: Tensor) -> Tensor:
    """`torch.sin`, on approximate instructions."""
    return _fast("fast_sin", _ops.fast_sin.default, input)


def fast_cos(input: Tensor) -> Tensor:
    """`torch.cos`, on approximate instructions."""
    return _fast("fast_cos", _ops.fast_cos.default, input)


def fast_tan(input: Tensor) -> Tensor:
    """`torch.tan`, on approximate instructions."""
    return _fast("fast_tan", _ops.fast_tan.default, input)


def exp(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.exp`."""
    return _ops.exp.default(input) if out is None else _into("exp", input, out=out)


def log(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.log`."""
    return _ops.log.default(input) if out is None else _into("log", input, out=out)


def sqrt(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.sqrt`."""
    return _ops.sqrt.default(input) if out is None else _into("sqrt", input, out=out)


def rsqrt(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.rsqrt`."""
    return _ops.rsqrt.default(input) if out is None else _into("rsqrt", input, out=out)


def sin(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.sin`."""
    return _ops.sin.default(input) if out is None else _into("sin", input, out=out)


def cos(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.cos`."""
    return _ops.cos.default(input) if out is None else _into("cos", input, out=out)


def tanh(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.tanh`."""
    return _ops.tanh.default(input) if out is None else _into("tanh", input, out=out)


def sigmoid(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.sigmoid`."""
    return _ops.sigmoid.default(input) if out is None else _into("sigmoid", input, out=out)


def logical_not(input: Tensor, *, out: Out = None) -> Tensor:
    """`torch.logical_not`."""
    return _ops.logical_not.default(input) if out is None else _into("logical_not", input, out=out)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`F.silu`."""
    if inplace:
        return run_declined(
            "silu", "inplace= is not served", lambda: torch.nn.functional.silu(input, True)
        )
    return _ops.silu.default(input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`F.gelu`."""
    if approximate == "none":
        return _ops.gelu.default(input)
    return _ops.gelu.default(input, approximate=approximate)


def swiglu(a: Tensor, b: Tensor) -> Tensor:
    """`F.silu(a) * b`."""
    return _ops.swiglu.default(a, b)


def geglu(a: Tensor, b: Tensor, approximate: str = "none") -> Tensor:
    """`F.gelu(a, approximate=approximate) * b`."""
    return _ops.geglu.default(a, b, approximate=approximate)


def _arithmetic(
    op: Any, input: Operand, other: Operand, suffix: str = "", **options: Any
) -> Tensor:
    """Naming the overload saves the microseconds that it takes PyTorch to try them in turn."""
    if not isinstance(other, Tensor):
        name, other = "Scalar", unwrapped(other)
        if not isinstance(input, Tensor):
            input = unwrapped(input)
            if isinstance(input, NUMBERS) and isinstance(other, NUMBERS):
                return _in_eager(op.__name__, "no operand is a tensor", input, other, **options)
    elif isinstance(input, Tensor):
        name = "Tensor"
    else:
        name, input = "ScalarSelf", unwrapped(input)
    return getattr(op, name + suffix)(input, other, **options)


def _scaled(op: Any, input: Operand, other: Operand, alpha: Operand) -> Tensor:
    """A keyword argument costs PyTorch half a microsecond, so the default is left out."""
    if type(alpha) is int and alpha == 1:
        return _arithmetic(op, input, other)
    if isinstance(alpha, Tensor):
        return _in_eager(op.__name__, "alpha is a tensor", input, other, alpha=alpha)
    return _arithmetic(op, input, other, alpha=unwrapped(alpha))


def add(input: Operand, other: Operand, *, alpha: float = 1, out: Out = None) -> Tensor:
    """`torch.add`."""
    if out is not None:
        return _into("add", input, other, alpha=alpha, out=out)
    return _scaled(_ops.add, input, other, alpha)


def sub(input: Operand, other: Operand, *, alpha: float = 1, out: Out = None) -> Tensor:
    """`torch.sub`."""
    if out is not None:
        return _into("sub", input, other, alpha=alpha, out=out)
    return _scaled(_ops.sub, input, other, alpha)


def mul(input: Operand, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.mul`."""
    if out is not None:
        return _into("mul", input, other, out=out)
    return _arithmetic(_ops.mul, input, other)


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Out = None
) -> Tensor:
    """`torch.div`."""
    if out is not None:
        return _into("div", input, other, rounding_mode=rounding_mode, out=out)
    if rounding_mode is None:
        return _arithmetic(_ops.div, input, other)
    return _arithmetic(_ops.div, input, other, "_mode", rounding_mode=rounding_mode)


def _compare(op: Any, input: Tensor, other: Operand) -> Tensor:
    return (
        op.Tensor(input, other) if isinstance(other, Tensor) else op.Scalar(input, unwrapped(other))
    )


def lt(input: Tensor, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.lt`."""
    if out is not None:
        return _into("lt", input, other, out=out)
    return _compare(_ops.lt, input, other)


def le(input: Tensor, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.le`."""
    if out is not None:
        return _into("le", input, other, out=out)
    return _compare(_ops.le, input, other)


def gt(input: Tensor, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.gt`."""
    if out is not None:
        return _into("gt", input, other, out=out)
    return _compare(_ops.gt, input, other)


def ge(input: Tensor, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.ge`."""
    if out is not None:
        return _into("ge", input, other, out=out)
    return _compare(_ops.ge, input, other)


def eq(input: Tensor, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.eq`."""
    if out is not None:
        return _into("eq", input, other, out=out)
    return _compare(_ops.eq, input, other)


def ne(input: Tensor, other: Operand, *, out: Out = None) -> Tensor:
    """`torch.ne`."""
    if out is not None:
        return _into("ne", input, other, out=out)
    return _compare(_ops.ne, input, other)


def logical_and(input: Tensor, other: Tensor, *, out: Out = None) -> Tensor:
    """`torch.logical_and`."""
    if out is not None:
        return _into("logical_and", input, other, out=out)
    return _ops.logical_and.default(input, other)


def logical_or(input: Tensor, other: Tensor, *, out: Out = None) -> Tensor:
    """`torch.logical_or`."""
    if out is not None:
        return _into("logical_or", input, other, out=out)
    return _ops.logical_or.default(input, other)


def where(
    condition: Tensor,
    input: Operand | None = None,
    other: Operand | None = None,
    *,
    out: Out = None,
) -> Any:
    """`torch.where`. With the condition alone it is `nonzero`, which is left to eager."""
    if out is not None:
        return _into("where", condition, input, other, out=out)
    if input is None and other is None:
        return _in_eager("where", "it is not elementwise", condition)
    op = _ops.where
    if isinstance(input, Tensor) and isinstance(other, Tensor):
        return op.self(condition, input, other)
    input, other = unwrapped(input), unwrapped(other)
    if isinstance(input, Tensor):
        return op.ScalarOther(condition, input, other)
    return (op.ScalarSelf if isinstance(other, Tensor) else op.Scalar)(condition, input, other)
