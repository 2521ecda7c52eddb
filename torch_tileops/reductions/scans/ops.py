"""Declares `torch.ops.tileops.cumsum`, and the scan from the end that is its gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime.op import Deferred, Gradient, Op
from ...runtime.operands import float32_under_autocast
from ...runtime.registry import define
from .. import ROUTES
from ..gradients import real_part

planner = Deferred(__package__, "planner")
ARGUMENTS = "(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"


def _save(ctx: Any, results: tuple[Tensor, ...], x: Tensor, dim: int, _: Any) -> None:
    ctx.dim, ctx.dtype = dim, x.dtype


def _backward(reverse: bool, ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return ((cumsum if reverse else cumsum_from_end)(real_part(grad), ctx.dim, dtype=ctx.dtype),)


def _from_end(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return x.flip(dim).cumsum(dim, dtype=dtype).flip(dim)


cumsum = define(
    Op(
        f"cumsum{ARGUMENTS}",
        planner.cumsum,
        ROUTES,
        "cumsum",
        gradient=Gradient(_save, partial(_backward, False), is_pure=True),
        autocast=float32_under_autocast,
    )
)
cumsum_from_end = define(
    Op(
        f"_cumsum_from_end{ARGUMENTS}",
        partial(planner.cumsum, reverse=True),
        ROUTES,
        reference=_from_end,
        gradient=Gradient(_save, partial(_backward, True), is_pure=True),
        part_of="cumsum",
    )
)
