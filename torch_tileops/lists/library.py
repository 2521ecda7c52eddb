"""What the maps compute for one element. A result overwrites the list that has its name."""

import torch
from torch import Tensor

from ..expr.intrinsics import narrowed, wide

Results = dict[str, Tensor]


def multiply(x: Tensor, factor: Tensor) -> Results:
    return {"x": x * factor}


def adam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    weight_decay: Tensor,
    eps: Tensor,
    max_exp_avg_sq: Tensor | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    *,
    decoupled: bool,
    maximize: bool,
) -> Results:
    """`step` has been advanced already. AdamW is Adam with a `decoupled` decay."""
    old = {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    new, p, g = {}, wide(param), wide(grad)
    if grad_scale is not None:
        old["grad"], g = grad, g / grad_scale
        new["grad"] = g
    g = -g if maximize else g
    if decoupled:
        p = torch.where(weight_decay == 0, p, torch.addcmul(p, p, -(lr * weight_decay).float()))
    else:
        # In two parts. Where the decay cancels the gradient, only its rounding would be left.
        rest = (weight_decay - weight_decay.float().double()).float()
        decayed = torch.addcmul(torch.addcmul(g, p, weight_decay.float()), p, rest)
        g = torch.where(weight_decay == 0, g, decayed)

    rate1, rate2 = (1 - beta1).float(), (1 - beta2).float()
    new["exp_avg"] = mean = torch.lerp(wide(exp_avg), g, rate1)
    new["exp_avg_sq"] = square = torch.lerp(wide(exp_avg_sq), g * g, rate2)
    if max_exp_avg_sq is not None:
        old["max_exp_avg_sq"], peak = max_exp_avg_sq, wide(max_exp_avg_sq)
        new["max_exp_avg_sq"] = square = torch.where(square > peak, square, peak)
    size = torch.addcmul(eps.float(), square.sqrt(), 1 / _correction(rate2, step).sqrt())
    # A reciprocal, because a division takes a slow path for the zeros of a sparse gradient.
    new["param"] = torch.addcmul(
        p, mean * size.reciprocal(), -lr.float() / _correction(rate1, step)
    )

    if found_inf is not None:
        new = {name: torch.where(found_inf == 1, wide(old[name]), y) for name, y in new.items()}
    return {name: narrowed(new[name], x.dtype) for name, x in old.items()}


def _correction(rate: Tensor, step: Tensor) -> Tensor:
    """`1 - (1 - rate) ** step`, without the cancellation of the first steps."""
    return -(step * (-rate).log1p()).expm1()
