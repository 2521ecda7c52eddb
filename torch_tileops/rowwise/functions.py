"""`tileops.NAME` for each row op, with the arguments of its namesake in `torch.nn.functional`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.compat import legacy_reduction
from . import ops as ops

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "quantize_rowwise",
    "rms_norm",
    "softmax",
]

DType = torch.dtype | None

_ops = torch.ops.tileops


def softmax(input: Tensor, dim: int, dtype: DType = None) -> Tensor:
    """`torch.softmax`."""
    return _ops.softmax.default(input, dim, dtype)


def log_softmax(input: Tensor, dim: int, dtype: DType = None) -> Tensor:
    """`torch.log_softmax`."""
    return _ops.log_softmax.default(input, dim, dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    out_dtype: DType = None,
) -> Tensor:
    """`F.rms_norm`, scaled by `weight + weight_offset` and rounded once, to `out_dtype`."""
    return _ops.rms_norm.default(
        input, normalized_shape, weight, eps, bias, weight_offset, out_dtype
    )


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: DType = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over the last dimension of `input + residual`, and that sum."""
    return _ops.add_rms_norm.default(input, residual, weight, eps, weight_offset, out_dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: DType = None,
) -> Tensor:
    """`F.layer_norm`, rounded once, to `out_dtype`."""
    return _ops.layer_norm.default(input, normalized_shape, weight, bias, eps, True, out_dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: DType = None,
) -> Tensor:
    """`F.group_norm`, rounded once, to `out_dtype`. A channels-last input keeps its layout."""
    return _ops.group_norm.default(input, num_groups, weight, bias, eps, out_dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    out_dtype: DType = None,
) -> Tensor:
    """`F.cross_entropy` of `softcap * tanh(input / softcap)`, with a loss of `out_dtype`."""
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    options = None, ignore_index, None, reduction, label_smoothing, softcap, out_dtype
    return _ops.cross_entropy.default(input, target, weight, *options)


def quantize_rowwise(input: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values in fp8 or int8, and a float32 scale for each row, whose product is near `input`."""
    return _ops.quantize_rowwise.default(input, dtype)
