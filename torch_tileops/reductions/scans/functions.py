"""`tileops.cumsum`."""

from functools import partial

import torch
from torch import Tensor

from ...runtime.dispatch import run_declined
from . import ops

__all__ = ["cumsum"]


def cumsum(
    input: Tensor,
    dim: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """`torch.cumsum`. The same call gives the same bits."""
    along = axis if dim is None else dim
    if along is None or (dim is not None and axis is not None):
        raise TypeError("cumsum takes one dimension, as dim or as axis")
    if out is not None:
        eager = partial(torch.cumsum, input, along, dtype=dtype, out=out)
        return run_declined("cumsum", "out= is not served", eager)
    return ops.cumsum(input, along, dtype=dtype)
