"""`tileops.NAME` for each layer."""

import torch
from torch import Tensor

from . import ops as ops

__all__ = ["linear_cross_entropy", "rope"]

DType = torch.dtype | None

_ops = torch.ops.tileops


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    out_dtype: DType = None,
) -> Tensor:
    """`cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, in chunks of tokens.

    PyTorch's `options` say how to chunk. They are accepted, and have no effect.
    """
    loss = weight, reduction, ignore_index, label_smoothing, softcap, out_dtype
    return _ops.linear_cross_entropy.default(input, linear_weight, target, linear_bias, *loss)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for `q` and `k` of shape (batch, heads, tokens, width).

    The tables are (batch or 1, tokens, rotary width) or (tokens, rotary width). Columns past the
    rotary width are copied. The results have the dtypes of `q` and `k`.
    """
    return _ops.rope.default(q, k, cos, sin)
