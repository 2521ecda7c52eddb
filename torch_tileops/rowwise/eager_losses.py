"""The losses in eager PyTorch: what declined calls run, and what the kernels must agree with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..runtime.operands import widened
from .common import check_out_dtype

REDUCTIONS = ("none", "mean", "sum")
STATISTICS = ("loss", "share", "peak", "scale")


def class_dim(rank: int) -> int:
    return 1 if rank > 1 else 0


def gradient_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dense, with the classes innermost if they are so in the logits."""
    order = list(range(len(shape)))
    if len(shape) > 2 and strides[1] == 1:
        order.append(order.pop(1))
    result, stride = [0] * len(shape), 1
    for dim in reversed(order):
        result[dim], stride = stride, stride * shape[dim]
    return tuple(result)


def _capped(x: Tensor, softcap: float | None) -> Tensor:
    if softcap is not None and not 0 < softcap < torch.inf:
        raise ValueError(f"softcap must be a positive number or None, but got {softcap}")
    return x if softcap is None else torch.tanh(x / softcap) * softcap


def cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    *namesakes, softcap, out_dtype = options
    if out_dtype is None:
        return F.cross_entropy(_capped(x, softcap), target, weight, *namesakes)
    check_out_dtype(out_dtype)
    wide = torch.promote_types(widened(x.dtype), out_dtype)
    target = target.to(wide) if target.is_floating_point() else target
    weight = None if weight is None else weight.to(wide)
    return F.cross_entropy(_capped(x.to(wide), softcap), target, weight, *namesakes).to(out_dtype)


def forward(
    x: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    _, ignore_index, _, reduction, smoothing, softcap, _ = options
    loss, dim = cross_entropy(x, target, weight, *options), class_dim(x.dim())
    per_row = None, ignore_index, None, "none", smoothing, softcap, torch.float32
    logits, counts = _capped(x.float(), softcap), target != ignore_index
    weights = logits.new_ones(x.shape[dim]) if weight is None else weight.float()
    share = weights[target * counts] * counts
    mass = (1 - smoothing) * share + smoothing * weights.mean() * counts
    peak = logits.amax(dim)
    scale = mass / (logits - peak.unsqueeze(dim)).exp().sum(dim)
    statistics = torch.stack([cross_entropy(x, target, weight, *per_row), share, peak, scale])
    return loss, statistics.contiguous(), share.sum() if reduction == "mean" else None


def forward_fake(x: Tensor, target: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    *_, reduction, _, _, out_dtype = args
    return (
        x.new_empty(target.shape if reduction == "none" else (), dtype=out_dtype or x.dtype),
        x.new_empty((len(STATISTICS), *target.shape), dtype=torch.float32),
        x.new_empty((), dtype=torch.float32) if reduction == "mean" else None,
    )


def backward(
    x: Tensor,
    grad: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    total: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
) -> Tensor:
    dim = class_dim(x.dim())
    grad = torch.where(target == ignore_index, 0, grad.float() / (1 if total is None else total))
    _, share, peak, scale = statistics.unsqueeze(-1)
    logits = _capped(x.float().movedim(dim, -1), softcap)
    hits = torch.arange(x.shape[dim], device=x.device) == target.unsqueeze(-1)
    dx = (logits - peak).exp() * scale - (1 - smoothing) * share * hits
    dx = (dx - smoothing / x.shape[dim] * (1 if weight is None else weight.float())) * grad[
        ..., None
    ]
    if softcap is not None:
        dx = dx * (1 - (logits / softcap).square())
    dx = dx.movedim(-1, dim)
    strides = gradient_strides(x.shape, x.stride())
    return dx.new_empty_strided(x.shape, strides, dtype=x.dtype).copy_(dx)


def empty_gradient(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, gradient_strides(x.shape, x.stride()))


def backward_in_place(x: Tensor, *args: Any) -> None:
    x.copy_(backward(x, *args))


def linear_cross_entropy(
    x: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    *options: Any,
) -> Tensor:
    """With the full logits. Further dimensions of `linear_weight` make a K-dimensional loss."""
    classes = linear_weight.shape[:-1]
    if not x.dim() or not classes or (len(classes) > 1 and x.dim() != 2):
        raise RuntimeError(
            "the input must be (..., features) and linear_weight (classes, "
            f"features), but they are {list(x.shape)} and {list(linear_weight.shape)}"
        )
    if linear_bias is not None and linear_bias.shape != classes:
        raise RuntimeError(f"linear_bias must be {list(classes)}, but is {list(linear_bias.shape)}")
    if target.is_floating_point() and ignore_index is not None:
        raise RuntimeError("ignore_index has no meaning for targets that are probabilities")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = F.linear(x, linear_weight.flatten(0, -2), bias).unflatten(-1, classes)
    logits = logits.movedim(-1, 1) if x.dim() > 2 else logits
    target = target.movedim(-1, 1) if target.dim() == x.dim() > 2 else target
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, *options)
