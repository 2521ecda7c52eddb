"""Declares the reductions as `torch.ops.tileops.*`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..runtime.op import Deferred, Gradient, Op
from ..runtime.operands import autocasts, float32_under_autocast
from ..runtime.registry import define
from . import ROUTES, gradients

problem = Deferred(__package__, "problem")
DIMS = "int[1]? dim=None, bool keepdim=False"
DTYPE = "*, ScalarType? dtype=None"
MOMENTS = "Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False"


def _reduction(
    schema: str,
    aten: str | None,
    planner: Callable[..., Any],
    gradient: Gradient | None = None,
    autocast: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
) -> None:
    define(Op(schema, planner, ROUTES, aten, reference, gradient=gradient, autocast=autocast))


def _in_eager(name: str, x: torch.Tensor, dim: Any, keepdim: bool, dtype: Any) -> torch.Tensor:
    """Sparse and nested tensors are reduced as a whole only by the overload without `dim`."""
    along = () if dim is None and not keepdim else (dim, keepdim)
    return getattr(torch, name)(x, *along, dtype=dtype)


def _float32_input(x: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    return x.float() if autocasts(x) else x, *args


for name, aten, trait, gradient, autocast in (
    ("sum", "sum.dim_IntList", "SumOps", gradients.SUM, float32_under_autocast),
    ("nansum", "nansum", "NanSumOps", gradients.NANSUM, None),
    ("mean", "mean.dim", "MeanOps", gradients.MEAN, None),
):
    schema = f"{name}(Tensor self, {DIMS}, {DTYPE}) -> Tensor"
    planner = partial(problem.accumulate, name, trait)
    _reduction(schema, aten, planner, gradient, autocast, partial(_in_eager, name))

# Overloads are tried in order and a miss is slow, so the usual one comes first.
_reduction(
    f"prod.dim_int(Tensor self, int dim, bool keepdim=False, {DTYPE}) -> Tensor",
    "prod.dim_int",
    partial(problem.accumulate, "prod", "ProdOps"),
    gradients.PROD,
    float32_under_autocast,
)
_reduction(
    f"prod(Tensor self, {DTYPE}) -> Tensor",
    "prod",
    lambda target, x, dtype: problem.accumulate("prod", "ProdOps", target, x, None, False, dtype),
    gradients.PROD,
    float32_under_autocast,
)

for name, kind in (("max", "Max"), ("min", "Min")):
    _reduction(
        f"{name}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
        f"{name}.dim",
        partial(problem.extremum, name, f"{kind}Ops"),
        gradients.INDEXED_EXTREMUM,
    )
    _reduction(
        f"{name}(Tensor self) -> Tensor",
        name,
        partial(problem.extremum, name, f"A{kind}Ops"),
        gradients.OVERALL_EXTREMUM,
    )
    _reduction(
        f"a{name}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
        f"a{name}",
        partial(problem.extremum, f"a{name}", f"A{kind}Ops"),
        gradients.EXTREMA,
    )
    _reduction(
        f"arg{name}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
        f"arg{name}",
        partial(problem.extremum, f"arg{name}", f"Arg{kind}Ops"),
    )

_reduction(
    "aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)",
    "aminmax",
    partial(problem.extremum, "aminmax", "AMinMaxOps"),
    gradients.EXTREMA,
)

for name, trait, returns in (
    ("var", "VarOps", "Tensor"),
    ("std", "StdOps", "Tensor"),
    ("var_mean", "VarMeanOps", "(Tensor, Tensor)"),
    ("std_mean", "StdMeanOps", "(Tensor, Tensor)"),
):
    _reduction(
        f"{name}({MOMENTS}) -> {returns}",
        f"{name}.correction",
        partial(problem.moments, name, trait),
        gradients.moments(root=name.startswith("std")),
    )

_reduction(
    f"vector_norm(Tensor self, Scalar ord=2, {DIMS}, {DTYPE}) -> Tensor",
    "linalg_vector_norm",
    problem.vector_norm,
    gradients.VECTOR_NORM,
    float32_under_autocast,
)
_reduction(
    "logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
    "logsumexp",
    problem.logsumexp,
    gradients.LOGSUMEXP,
    _float32_input,
)

for name, trait in (("all", "AllOps"), ("any", "AnyOps")):
    schema = f"{name}(Tensor self, {DIMS}) -> Tensor"
    _reduction(schema, f"{name}.dims", partial(problem.truth, name, trait))

_reduction(
    "count_nonzero(Tensor self, int[1] dim=[]) -> Tensor",
    "count_nonzero.dim_IntList",
    problem.count_nonzero,
)
