"""`tileops.NAME` for each copy."""

import torch
from torch import Tensor

from .ops import contiguous, needs_gradient

__all__ = ["cast", "clone", "contiguous", "copy_"]

_ops = torch.ops.tileops
WIDEST = {int: torch.int64, float: torch.float64}
"""A number is then cast as any source is, so that an overflow wraps as in eager."""


def clone(input: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    """`torch.clone`."""
    if memory_format is None:
        return _ops.clone.default(input)
    return _ops.clone.default(input, memory_format=memory_format)


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    """`input.to(dtype, copy=True)`."""
    return _ops.cast.default(input, dtype)


def copy_(dst: Tensor, src: Tensor | float, mask: Tensor | None = None) -> Tensor:
    """`dst.copy_(src)`. Where the bool tensor `mask` is false, `dst` is not written."""
    if not isinstance(src, Tensor):
        src = torch.scalar_tensor(src, dtype=WIDEST.get(type(src), dst.dtype), device="cpu")
    if needs_gradient(dst, src):
        return _ops.copy_.default(dst, src, mask)
    _ops._copy_.default(dst, src, mask)
    return dst
