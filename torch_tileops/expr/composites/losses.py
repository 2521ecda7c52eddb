"""Losses, with their reductions over the rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...runtime.compat import legacy_reduction
from ..intrinsics import narrowed, primitive, share, take, wide
from ..refusal import refuse
from .rows import affine
from .table import COMPOSITES, Function, composite

NOT_A_CLASS = "cross_entropy: a target is not a class, nor ignore_index"


def _reduced(losses: Tensor, dtype: torch.dtype, reduction: str, count: Any = None) -> Tensor:
    if reduction == "mean":
        losses = losses.mean() if count is None else losses.sum() / count.sum()
    return narrowed(losses.sum() if reduction == "sum" else losses, dtype)


def _loss(name: str, terms: Function) -> None:
    """`terms(input, target, **options)` gives a loss for each element."""

    def loss(input: Tensor, target: Tensor, **options: Any) -> Tensor:
        reduction = _reduction_of(options)
        losses = terms(wide(input), wide(target), **options)
        if reduction == "batchmean":
            losses, reduction = losses.sum() / (input.shape or [1])[0], "none"
        return _reduced(losses, torch.result_type(input, target), reduction)

    COMPOSITES[name] = loss


def _reduction_of(options: dict[str, Any]) -> str:
    legacy = [options.pop(name, None) for name in ("size_average", "reduce")]
    reduction = options.pop("reduction", "mean")
    return reduction if legacy == [None, None] else legacy_reduction(legacy[0], legacy[1], False)


def _divergence(x: Tensor, target: Tensor, log_target: bool = False) -> Tensor:
    return target.exp() * (target - x) if log_target else torch.xlogy(target, target) - target * x


def _binary_entropy(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None
) -> Tensor:
    lost = primitive("softplus", -x)
    lost = lost if pos_weight is None else lost * (1 + (wide(pos_weight) - 1) * target)
    return affine((1 - target) * x + lost, weight, None)


_loss("kl_div", _divergence)
_loss("mse_loss", lambda x, target: (x - target).square())
_loss("l1_loss", lambda x, target: (x - target).abs())
_loss("binary_cross_entropy_with_logits", _binary_entropy)


def _picked(
    log_p: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its loss, its target's weight, and whether it counts."""
    if log_p.dim() > 2 or target.shape != log_p.shape[:-1]:
        refuse("a loss whose classes are not the last dimension")
    counts = target != ignore_index
    at = torch.where(counts, target.long(), 0).unsqueeze(-1)
    weights = counts.to(log_p.dtype)
    if weight is not None:
        weights = torch.where(counts, take(wide(weight), at, NOT_A_CLASS).squeeze(-1), 0)
    losses = -take(log_p, at, NOT_A_CLASS).squeeze(-1) * weights
    return torch.where(counts, losses, 0), weights, counts


@composite()
def nll_loss(input: Tensor, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
    losses, weights, _ = _picked(wide(input), target, weight, options.pop("ignore_index", -100))
    return _reduced(losses, input.dtype, _reduction_of(options), weights)


@composite()
def cross_entropy(input: Tensor, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
    log_p = F.log_softmax(wide(input), min(input.dim() - 1, 1))
    smoothing, reduction = options.get("label_smoothing", 0.0), _reduction_of(options)
    weighted = affine(log_p, weight, None)
    if target.is_floating_point():
        if input.dim() > 2 or target.shape != input.shape:
            refuse("a loss whose classes are not the last dimension")
        wanted = wide(target) * (1 - smoothing) + smoothing * share(input) if smoothing else target
        return _reduced(-(weighted * wanted).sum(-1), torch.result_type(input, target), reduction)
    losses, weights, counts = _picked(log_p, target, weight, options.get("ignore_index", -100))
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * torch.where(counts, weighted.mean(-1), 0)
    return _reduced(losses, input.dtype, reduction, weights)
