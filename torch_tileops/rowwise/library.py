"""What the row ops compute, as functions of the last dimension.

The planners trace them, and declined calls of the private ops run them. Each gives float32 results
by name, of which a call stores those that it needs. A value of a row has a last dimension of 1.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..expr.composites.losses import NOT_A_CLASS
from ..expr.composites.rows import affine, standardised
from ..expr.intrinsics import LAST, columns, in_groups, primitive, share, sum_exp, take, wide

Results = dict[str, Tensor]
Optional = Tensor | None
Number = Any
"""A Python number, or while it is traced a tensor without dimensions."""

LIMITS = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
"""What quantization makes of a row's largest magnitude."""


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def softmax(x: Tensor) -> Results:
    return {"y": wide(x).softmax(-1)}


def log_softmax(x: Tensor) -> Results:
    return {"y": wide(x).log_softmax(-1)}


def softmax_backward(dy: Tensor, y: Tensor) -> Results:
    return {"dx": (wide(dy) - _sum(wide(dy) * wide(y))) * wide(y)}


def log_softmax_backward(dy: Tensor, y: Tensor) -> Results:
    return {"dx": torch.addcmul(wide(dy), wide(y).exp(), -_sum(wide(dy)))}


def _offset(weight: Optional, offset: Number) -> Optional:
    return weight if weight is None or offset is None else wide(weight) + offset


def rms_norm(
    x: Tensor,
    eps: Number,
    weight: Optional = None,
    bias: Optional = None,
    residual: Optional = None,
    weight_offset: Number = None,
) -> Results:
    """With a residual, what is normalised is the sum as it is stored."""
    if residual is not None:
        x = (wide(x) + wide(residual)).to(torch.promote_types(x.dtype, residual.dtype))
    rstd = (wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    return {
        "y": affine(wide(x) * rstd, _offset(weight, weight_offset), bias),
        "sum": x,
        "rstd": rstd,
    }


def layer_norm(x: Tensor, eps: Number, weight: Optional = None, bias: Optional = None) -> Results:
    y, mean, rstd = standardised(wide(x), LAST, eps)
    return {"y": affine(y, weight, bias), "mean": mean, "rstd": rstd}


def norm_backward(
    dy: Tensor,
    x: Tensor,
    rstd: Tensor,
    mean: Optional = None,
    weight: Optional = None,
    weight_offset: Number = None,
    dsum: Optional = None,
    dims: tuple[int, ...] = LAST,
) -> Results:
    """Of `layer_norm` if the rows have a mean. "dweight" and "dbias" are summed over the rows."""
    dy, normalised = wide(dy), (wide(x) if mean is None else wide(x) - mean) * rstd
    grad = affine(dy, _offset(weight, weight_offset), None)
    slope = (grad * normalised).sum(dims, keepdim=True) * share(x, dims)
    if mean is not None:
        grad = grad - grad.sum(dims, keepdim=True) * share(x, dims)
    dx = torch.addcmul(grad, normalised, -slope)
    dx = dx * rstd if dsum is None else torch.addcmul(wide(dsum), dx, rstd)
    return {"dx": dx, "dweight": dy * normalised, "dbias": dy}


def group_norm(x: Tensor, eps: Number, weight: Optional = None, bias: Optional = None) -> Results:
    """Of samples, groups, a group's channels and pixels."""
    y, mean, rstd = standardised(in_groups(wide(x)), (2, 3), eps)
    return {"y": affine(y, weight, bias), "mean": mean, "rstd": rstd}


def group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Optional = None
) -> Results:
    return norm_backward(in_groups(dy), x, wide(rstd), wide(mean), weight, dims=(2, 3))


def _tanh(x: Tensor, softcap: Number, is_rough: bool) -> Tensor:
    scaled = wide(x) * (1 / softcap)
    return primitive("short_tanh", scaled) if is_rough else scaled.tanh()


def cross_entropy(
    x: Tensor,
    target: Tensor,
    ignore_index: Number,
    weight: Optional = None,
    smoothing: Number = None,
    softcap: Number = None,
    is_rough: bool = False,
) -> Results:
    """A row's loss is a weighted sum of `-log_softmax`, and `mass` is the sum of those weights."""
    logits = wide(x) if softcap is None else softcap * _tanh(x, softcap, is_rough)
    counts = target != ignore_index
    at = torch.where(counts, target, 0)
    peak, total = logits.amax(-1, keepdim=True), sum_exp(logits, LAST)
    picked = take(logits, at, NOT_A_CLASS)
    own = counts.float() if weight is None else take(wide(weight), at, NOT_A_CLASS)
    loss, mass = own * ((peak - picked) + total.log()), own
    if smoothing is not None:
        # From a logit, the distances do not cancel when all are large. This one is known early.
        pivot = torch.where(picked.isfinite(), picked, 0)
        distances = _sum(affine(pivot - logits, weight, None)) * share(x)
        usual = 1 if weight is None else wide(weight).mean(-1, keepdim=True)
        spread = distances + usual * ((peak - pivot) + total.log())
        loss = (1 - smoothing) * loss + smoothing * spread
        mass = (1 - smoothing) * mass + smoothing * usual
    loss, own, mass = (torch.where(counts, y, 0) for y in (loss, own, mass))
    statistics = {"loss": loss, "own": own, "peak": peak, "scale": mass / total}
    sums = {"sum": loss.sum(), "mean": loss.sum() / own.sum(), "total": own.sum()}
    return statistics | sums | {"none": loss}


def cross_entropy_backward(
    x: Tensor,
    target: Tensor,
    ignore_index: Number,
    grad: Tensor,
    own: Tensor,
    peak: Tensor,
    scale: Tensor,
    weight: Optional = None,
    smoothing: Number = None,
    softcap: Number = None,
    total: Optional = None,
    is_rough: bool = False,
) -> Results:
    grad = torch.where(
        target == ignore_index, 0, wide(grad) if total is None else wide(grad) / total
    )
    hit = grad * own if smoothing is None else grad * own * (1 - smoothing)
    logits = wide(x) if softcap is None else softcap * _tanh(x, softcap, is_rough)
    dx = (logits - peak).exp() * (grad * scale)
    dx = torch.where(columns(x) == target.int(), dx - hit, dx)
    if smoothing is not None:
        dx = dx - affine(grad * smoothing * share(x), weight, None)
    return {
        "dx": dx if softcap is None else primitive("tanh_backward", dx, _tanh(x, softcap, is_rough))
    }


ROUGH = {f: partial(f, is_rough=True) for f in (cross_entropy, cross_entropy_backward)}
"""For a 16-bit loss of capped 16-bit logits, each of which eager rounds three more times."""


def _quantize(dtype: torch.dtype) -> Any:
    def quantize(x: Tensor) -> Results:
        largest = wide(x).abs().amax(-1, keepdim=True)
        scale = (largest * (1 / LIMITS[dtype])).clamp_min(torch.finfo(torch.float32).tiny)
        divisor = scale.clamp_max(torch.finfo(torch.float32).max)
        quotient = primitive("finite_quotient", wide(x), divisor, scale.reciprocal())
        return {"y": primitive("saturate", quotient, dtype), "scale": scale}

    return quantize


QUANTIZE = {dtype: _quantize(dtype) for dtype in LIMITS}
