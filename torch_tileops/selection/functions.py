"""`tileops.topk` and `tileops.sample`."""

import torch
from torch import Tensor, return_types

from ..runtime.dispatch import run_declined
from ..runtime.operands import unwrapped
from . import ops, references

__all__ = ["sample", "topk"]


def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> return_types.topk:
    """`torch.topk`. The kernels always sort, and among equal values take the lowest index."""
    if out is not None:
        args = input, k, dim, largest, sorted
        return run_declined("topk", "out= is not served", lambda: torch.topk(*args, out=out))
    return return_types.topk(ops.topk(input, k, dim, largest, sorted))


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw one token from each row of `logits`, whose last dimension is the vocabulary.

    The logits are divided by `temperature`, and 0 takes the largest. Then `top_k`, `top_p` and
    `min_p` filter them, in this order; the defaults keep everything. Each of the four is a number,
    or a tensor with a value for each row.
    """
    numbers, tensors = [], []
    for name, value in zip(references.RANGES, (temperature, top_k, top_p, min_p), strict=True):
        tensor = value if isinstance(value, Tensor) else None
        if tensor is None:
            value = unwrapped(value)
        elif tensor.is_cpu and not logits.is_cpu and tensor.dim() == 0:
            value, tensor = tensor.item(), None
        else:
            value = 0
        references.check_number(name, value)
        numbers.append(value)
        tensors.append(tensor)
    return ops.sample(logits, *numbers, *tensors, generator=generator)
