"""Declares `softmax` and `log_softmax`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.geometry import Geometry, Target
from ..runtime.op import Gradient, Op
from ..runtime.operands import float32_under_autocast
from ..runtime.plan import Decline, Plan
from ..runtime.registry import define
from . import ROUTES, library
from .gradients import servable
from .problem import LibraryProblem


def _along(target: Target, name: str, x: Geometry, dim: int) -> LibraryProblem | Decline:
    rank = len(x.shape) or 1
    if not -rank <= dim < rank:
        return Decline("the dimension is out of range")
    dim %= rank
    if not target.force and max(x.shape[dim + 1 :], default=1) > 1:
        return Decline("eager is faster along any dimension but the last")
    return LibraryProblem(name, x.shape, dim, dim + 1)


def plan_forward(
    name: str, target: Target, x: Geometry, dim: int, dtype: torch.dtype | None
) -> Plan | Decline:
    if dtype not in (None, x.dtype, torch.float32):
        return Decline(f"the result is {dtype}, and the kernels give the input's dtype or float32")
    problem = _along(target, name, x, dim)
    if isinstance(problem, Decline):
        return problem
    problem.read("x", x)
    problem.write("y", dtype or x.dtype)
    return problem.plan(target, getattr(library, name), 1)


def plan_backward(
    name: str, target: Target, dy: Geometry, y: Geometry, dim: int, input_dtype: torch.dtype
) -> Plan | Decline:
    if input_dtype != y.dtype and input_dtype not in (torch.float16, torch.bfloat16):
        return Decline(f"the input was {input_dtype}, which is wider than the result")
    problem = _along(target, f"{name}_backward", y, dim)
    if isinstance(problem, Decline):
        return problem
    problem.read("dy", dy)
    problem.read("y", y)
    problem.write("dx", input_dtype)
    return problem.plan(target, getattr(library, f"{name}_backward"), 1)


def _eager_backward(name: str, dy: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    rows = [x.movedim(dim, -1) if x.dim() else x[None] for x in (dy, y)]
    dx = getattr(library, f"{name}_backward")(*rows)["dx"].to(input_dtype)
    return (dx.movedim(-1, dim) if y.dim() else dx[0]).contiguous()


def _save(ctx: Any, results: tuple[Tensor], x: Tensor, dim: int, _: Any) -> None:
    ctx.dim, ctx.dtype = dim, x.dtype
    ctx.save_for_backward(*results)


def _backward(name: str, op: Any, ctx: Any, dy: Tensor) -> tuple[Tensor]:
    run = partial(_eager_backward, name) if torch.is_grad_enabled() else op
    return (run(servable(dy), ctx.saved_tensors[0], ctx.dim, ctx.dtype),)


for name in ("softmax", "log_softmax"):
    backward = define(
        Op(
            f"_{name}_backward(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)"
            " -> Tensor",
            partial(plan_backward, name),
            ROUTES,
            reference=partial(_eager_backward, name),
            part_of=name,
        )
    )
    define(
        Op(
            f"{name}(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
            partial(plan_forward, name),
            ROUTES,
            aten=f"{name}.int",
            gradient=Gradient(_save, partial(_backward, name, backward), is_pure=True),
            autocast=float32_under_autocast,
        )
    )
