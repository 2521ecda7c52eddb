"""Declares `cross_entropy`.

The private forward also returns four float32 statistics for each row, and for a mean the sum of
the rows' weights. The statistics are the loss, the target's weight (0 if it is ignored), the
largest logit, and the factor that turns `exp(logit - largest)` into a gradient.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.layout import dense_strides
from ..runtime.op import Gradient, Op
from ..runtime.operands import FLOATS, HALVES, float32_under_autocast
from ..runtime.plan import Decline, Plan
from ..runtime.registry import define
from . import ROUTES, library, references
from .gradients import eager_gradients, servable
from .problem import LibraryProblem

DType = torch.dtype | None

REDUCTIONS = ("none", "mean", "sum")
STATISTICS = ("loss", "own", "peak", "scale")


def class_dim(rank: int) -> int:
    return 1 if rank > 1 else 0


def _gradient_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Dense, with the classes innermost if they are so in the logits."""
    order = list(range(len(shape)))
    if len(shape) > 2 and strides[1] == 1:
        order.append(order.pop(1))
    return dense_strides(shape, order[::-1])


def objection(
    x: Any, target: Any, weight: Any, reduction: str, smoothing: float, softcap: float | None
) -> Decline | None:
    """Why no kernel takes these tensors, which may also be given as geometries."""
    dim = class_dim(len(x.shape))
    if x.dtype not in FLOATS or (weight is not None and weight.dtype not in FLOATS):
        return Decline("the logits or the weights are not float16, bfloat16 or float32")
    if target.dtype != torch.int64:
        return Decline("the targets are not int64 class indices")
    if not x.shape or x.shape[dim] == 0 or target.shape != x.shape[:dim] + x.shape[dim + 1 :]:
        return Decline("there is not one target for each row of logits")
    if reduction not in REDUCTIONS or not 0 <= smoothing <= 1:
        return Decline("reduction or label_smoothing is not valid")
    if softcap is not None and not 0 < softcap < torch.inf:
        return Decline("softcap is not a positive number")
    return None


def _problem(
    name: str,
    x: Geometry,
    target: Geometry,
    weight: Geometry | None,
    ignore_index: Scalar,
    smoothing: float,
    softcap: float | None,
) -> LibraryProblem:
    """What the forward and the backward share."""
    dim = class_dim(len(x.shape))
    problem = LibraryProblem(name, x.shape, dim, dim + 1)
    problem.read("x", x)
    problem.read_scalars("target", target.dtype, target.address, target.strides)
    problem.read_columns("weight", weight)
    problem.number("ignore_index", ignore_index.as_int64, torch.int64)
    if smoothing:
        problem.number("smoothing", smoothing)
    if softcap:
        problem.number("softcap", softcap)
    return problem


def _formula(function: Any, softcap: float | None, logits: torch.dtype, loss: torch.dtype) -> Any:
    return library.ROUGH[function] if softcap and logits == loss in HALVES else function


def plan_forward(
    results: int,
    target: Target,
    x: Geometry,
    classes: Geometry,
    weight: Geometry | None,
    size_average: bool | None,
    ignore_index: Scalar,
    reduce: bool | None,
    reduction: str,
    smoothing: float,
    softcap: float | None,
    out_dtype: DType,
) -> Plan | Decline:
    options = size_average, ignore_index, reduce, reduction, smoothing, softcap, out_dtype
    if decline := forward_objection(x, classes, weight, *options):
        return decline
    dtype = out_dtype or x.dtype
    problem = _problem("cross_entropy", x, classes, weight, ignore_index, smoothing, softcap)
    loss = problem.allocate(classes.shape if reduction == "none" else (), dtype)
    planes = problem.allocate((len(STATISTICS), *classes.shape), torch.float32)
    total = problem.allocate((), torch.float32) if reduction == "mean" else None
    if len(problem.builder.buffers) < results:
        problem.skip()
    for i, statistic in enumerate(STATISTICS):
        problem.write_statistic(statistic, planes + 4 * i * problem.rows)
    problem.write_statistic(reduction, loss, dtype)
    if total:
        problem.write_statistic("total", total)
    return problem.plan(target, _formula(library.cross_entropy, softcap, x.dtype, dtype), results)


def forward_objection(x: Any, target: Any, weight: Any, *options: Any) -> Decline | None:
    size_average, _, reduce, reduction, smoothing, softcap, out_dtype = options
    if size_average is not None or reduce is not None:
        return Decline("size_average and reduce are deprecated; pass reduction")
    if out_dtype is None and weight is not None and weight.dtype != x.dtype:
        return Decline("without out_dtype, the weights must have the dtype of the logits")
    if out_dtype is not None and out_dtype not in FLOATS:
        return Decline(f"out_dtype is {out_dtype}, not float16, bfloat16 or float32")
    return objection(x, target, weight, reduction, smoothing, softcap)


def plan_backward(
    target: Target,
    x: Geometry,
    grad: Geometry,
    classes: Geometry,
    weight: Geometry | None,
    statistics: Geometry,
    total: Geometry | None,
    ignore_index: Scalar,
    smoothing: float,
    softcap: float | None,
) -> Plan | Decline:
    if decline := objection(x, classes, weight, "sum", smoothing, softcap):
        return decline
    fits = statistics.shape == (len(STATISTICS), *classes.shape) and grad.shape in (
        (),
        classes.shape,
    )
    if not fits or statistics.dtype != torch.float32 or grad.dtype not in FLOATS:
        return Decline("the gradient or the statistics are not those of this loss")
    name, weight = "cross_entropy_backward", weight if smoothing else None
    problem = _problem(name, x, classes, weight, ignore_index, smoothing, softcap)
    problem.read_scalars("grad", grad.dtype, grad.address, grad.strides)
    for i, statistic in list(enumerate(STATISTICS))[1:]:
        address = statistics.address + 4 * i * statistics.strides[0]
        problem.read_scalars(statistic, torch.float32, address, statistics.strides[1:])
    if total:
        problem.read_scalars("total", total.dtype, total.address, ())
    problem.write("dx", x.dtype, _gradient_strides(x.shape, x.strides))
    function = _formula(library.cross_entropy_backward, softcap, x.dtype, grad.dtype)
    return problem.plan(target, function, len(problem.builder.buffers))


def _eager_forward(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Any:
    _, ignore_index, _, reduction, smoothing, softcap, _ = options
    loss = references.cross_entropy(x, target, weight, *options)
    rows = x.movedim(class_dim(x.dim()), -1), target.unsqueeze(-1)
    found = library.cross_entropy(*rows, ignore_index, weight, smoothing or None, softcap)
    statistics = torch.stack([found[name].squeeze(-1) for name in STATISTICS]).contiguous()
    return loss, statistics, found["total"] if reduction == "mean" else None


def _fake_forward(x: Tensor, target: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    *_, reduction, _, _, out_dtype = args
    return (
        x.new_empty(target.shape if reduction == "none" else (), dtype=out_dtype or x.dtype),
        x.new_empty((len(STATISTICS), *target.shape), dtype=torch.float32),
        x.new_empty((), dtype=torch.float32) if reduction == "mean" else None,
    )


def _eager_backward(x: Tensor, grad: Tensor, target: Tensor, *args: Any) -> Tensor:
    (weight, statistics, total, ignore_index, smoothing, softcap), dim = args, class_dim(x.dim())
    rows = x.movedim(dim, -1), target.unsqueeze(-1), ignore_index, grad.unsqueeze(-1)
    options: Any = weight, smoothing or None, softcap, total
    dx = library.cross_entropy_backward(*rows, *statistics[1:].unsqueeze(-1), *options)["dx"]
    strides = _gradient_strides(x.shape, x.stride())
    return dx.new_empty_strided(x.shape, strides, dtype=x.dtype).copy_(dx.movedim(-1, dim))


_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor? weight=None, bool? size_average=None, "
    "int ignore_index=-100, bool? reduce=None, str reduction='mean', float label_smoothing=0., "
    "float? softcap=None, ScalarType? out_dtype=None"
)
_BACKWARD_ARGUMENTS = (
    "Tensor grad_output, Tensor target, Tensor? weight, Tensor statistics, Tensor? total, "
    "int ignore_index, float label_smoothing, float? softcap"
)
_declare = partial(Op, routes=ROUTES, run_time=("ignore_index",), part_of="cross_entropy")

forward = _declare(
    f"_cross_entropy_forward({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    partial(plan_forward, 3),
    reference=_eager_forward,
    fake=_fake_forward,
)
define(forward)
backward = define(
    _declare(
        f"_cross_entropy_backward(Tensor input, {_BACKWARD_ARGUMENTS}) -> Tensor",
        plan_backward,
        reference=_eager_backward,
        fake=lambda x, *_: x.new_empty_strided(x.shape, _gradient_strides(x.shape, x.stride())),
    )
)


def _save(ctx: Any, results: tuple[Tensor, ...], x: Tensor, target: Tensor, *args: Any) -> None:
    weight, *ctx.options = args
    ctx.save_for_backward(x, target, weight, *results[1:])


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    x, target, weight, statistics, total = ctx.saved_tensors
    if torch.is_grad_enabled():
        return eager_gradients(
            lambda x: references.cross_entropy(x, target, weight, *ctx.options), [x], [grad]
        )
    _, ignore_index, _, _, smoothing, softcap, _ = ctx.options
    options = ignore_index, smoothing, softcap
    return [backward(x, servable(grad), target, weight, statistics, total, *options)]


def _applies(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> bool:
    is_constant = weight is None or not weight.requires_grad
    return is_constant and forward_objection(x, target, weight, *options) is None


define(
    _declare(
        f"cross_entropy({_ARGUMENTS}) -> Tensor",
        partial(plan_forward, 1),
        reference=references.cross_entropy,
        gradient=Gradient(_save, _backward, forward.call, _applies, is_pure=True),
        autocast=float32_under_autocast,
    )
)
