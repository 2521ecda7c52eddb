"""Declares the matrix products as `torch.ops.tileops.*`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.op import Deferred, Gradient, Op
from ..runtime.operands import HALVES, narrowed
from ..runtime.registry import define
from . import ROUTES, gradients

arguments = Deferred(__package__, "arguments")
FACTORS = "*, Scalar beta=1, Scalar alpha=1"


def to_autocast_dtype(*args: Any) -> list[Any]:
    return [narrowed(x) if isinstance(x, Tensor) and x.is_cuda else x for x in args]


def _with_out_dtype(name: str, *args: Any) -> Tensor:
    """ATen's overload has neither a CPU kernel nor a gradient. The product in f32 has both."""
    count = 3 if name == "addmm" else 2
    tensors, out_dtype = args[:count], args[count]
    factors = dict(zip(("beta", "alpha"), args[count + 1 :], strict=False))
    aten, dtype = getattr(torch.ops.aten, name), tensors[-1].dtype
    widens = dtype in HALVES and out_dtype == torch.float32
    if tensors[-2].dtype == dtype and tensors[0].dtype in (dtype, out_dtype):
        if widens or out_dtype == dtype:
            return aten.default(*[x.to(out_dtype) for x in tensors], **factors)
    return aten.dtype(*tensors, out_dtype, **factors)


def _flops(name: str, *args: Any) -> int:
    a, b = args[1:3] if name == "addmm" else args[:2]
    columns = math.prod(b.shape[:-1]) if name == "linear" else b.shape[-1]
    return 2 * a.numel() * columns


def _declare(schema: str, planner: Callable[..., Any], gradient: Gradient) -> None:
    overload = schema.partition("(")[0]
    name, _, typed = overload.partition(".")
    op = Op(
        f"{schema} -> Tensor",
        planner,
        ROUTES,
        aten=overload,
        reference=partial(_with_out_dtype, name) if typed else None,
        gradient=gradient,
        run_time=("beta", "alpha"),
        autocast=None if typed else to_autocast_dtype,
        flops=partial(_flops, name),
    )
    define(op)


# Overloads are tried in order and a miss is slow, so the usual one comes first.
for name, planner, gradient in (
    ("mm", arguments.mm, gradients.MM),
    ("bmm", arguments.bmm, gradients.BMM),
):
    _declare(f"{name}(Tensor self, Tensor mat2)", planner, gradient)
    _declare(f"{name}.dtype(Tensor self, Tensor mat2, ScalarType out_dtype)", planner, gradient)
_declare(
    f"addmm(Tensor self, Tensor mat1, Tensor mat2, {FACTORS})",
    lambda target, c, a, b, beta, alpha: arguments.addmm(target, c, a, b, None, beta, alpha),
    gradients.ADDMM,
)
_declare(
    f"addmm.dtype(Tensor self, Tensor mat1, Tensor mat2, ScalarType out_dtype, {FACTORS})",
    arguments.addmm,
    gradients.ADDMM,
)
_declare(
    "linear(Tensor input, Tensor weight, Tensor? bias=None)", arguments.linear, gradients.LINEAR
)
define(
    Op(
        "_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)",
        arguments.linear_backward,
        ROUTES,
        reference=gradients.of_linear_separately,
        part_of="linear",
        flops=lambda grad, x, weight: 4 * grad.numel() * x.shape[1],
    )
)
