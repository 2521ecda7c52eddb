"""`tileops.NAME` for each matrix product, with the arguments of its PyTorch namesake.

A call with `out=` is left to eager.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import run_declined
from ..runtime.operands import unwrapped
from . import ops as ops
from .grouped import ops as _grouped  # noqa: F401
from .quantized import ops as _quantized  # noqa: F401

__all__ = ["addmm", "bmm", "grouped_mm", "linear", "mm", "quantized_linear", "scaled_mm"]

_ops = torch.ops.tileops


def _into(
    name: str, namesake: Callable[..., Tensor], *args: Any, out_dtype: Any, **kwargs: Any
) -> Tensor:
    typed = () if out_dtype is None else (out_dtype,)
    return run_declined(name, "out= is not served", lambda: namesake(*args, *typed, **kwargs))


def _number(factor: Any) -> Any:
    """`torch.addmm` takes a 0-d tensor for a number, unless it wants a gradient."""
    is_number = isinstance(factor, Tensor) and factor.dim() == 0 and not factor.requires_grad
    return factor.item() if is_number else unwrapped(factor)


def mm(
    input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`torch.mm`."""
    if out is not None:
        return _into("mm", torch.mm, input, mat2, out_dtype=out_dtype, out=out)
    if out_dtype is None:
        return _ops.mm.default(input, mat2)
    return _ops.mm.dtype(input, mat2, out_dtype)


def bmm(
    input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`torch.bmm`."""
    if out is not None:
        return _into("bmm", torch.bmm, input, mat2, out_dtype=out_dtype, out=out)
    if out_dtype is None:
        return _ops.bmm.default(input, mat2)
    return _ops.bmm.dtype(input, mat2, out_dtype)


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: complex = 1,
    alpha: complex = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.addmm`."""
    if out is not None:
        tensors, factors = (input, mat1, mat2), {"beta": beta, "alpha": alpha}
        return _into("addmm", torch.addmm, *tensors, out_dtype=out_dtype, **factors, out=out)
    if type(beta) not in (int, float) or type(alpha) not in (int, float):
        beta, alpha = _number(beta), _number(alpha)
    if out_dtype is None:
        return _ops.addmm.default(input, mat1, mat2, beta=beta, alpha=alpha)
    return _ops.addmm.dtype(input, mat1, mat2, out_dtype, beta=beta, alpha=alpha)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    return _ops.linear.default(input, weight, bias)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`. What no group owns comes out zero."""
    return _ops.grouped_mm.default(mat_a, mat_b, offs, bias, out_dtype)


def quantized_linear(
    input: Tensor, values: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`linear(input, values * scales, bias)`, for a weight from `quantize_rowwise`."""
    return _ops.quantized_linear.default(input, values, scales, bias)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """PyTorch's `_scaled_mm`: `(input * scale_a) @ (mat2 * scale_b) + bias` for fp8 operands."""
    options = bias, scale_result, out_dtype, use_fast_accum
    return _ops.scaled_mm.default(input, mat2, scale_a, scale_b, *options)
