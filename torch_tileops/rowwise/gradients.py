"""What the backward passes of the row ops share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

MAX_DIMS = 4
"""A kernel follows any strides of a tensor with so many."""


def servable(grad: Tensor, row_dims: int = 1) -> Tensor:
    """An incoming gradient, copied if its strides could be more than a kernel can follow."""
    return grad.contiguous() if row_dims > 1 or grad.dim() > MAX_DIMS else grad


def eager_gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For `create_graph`: the gradients of `function(*inputs)`, as differentiable eager ops."""
    # A view for each argument keeps the gradients apart if one tensor was passed twice.
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [x if x is None else x.view_as(x) for x in inputs]
        results = function(*inputs)
    pairs = zip(results if isinstance(results, tuple) else (results,), grads, strict=True)
    outputs, given = zip(
        *[(y, g) for y, g in pairs if g is not None and y.requires_grad], strict=True
    )
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=again, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]
