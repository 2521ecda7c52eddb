"""Declares `rms_norm`, `add_rms_norm` and `layer_norm`.

The private forward ops also return the statistics, in ATen's shape and dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.compat import autocast_covers
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.op import Gradient, Op
from ..runtime.operands import FLOATS, autocasts
from ..runtime.plan import Decline, Plan
from ..runtime.registry import define
from . import ROUTES, library, references
from .gradients import eager_gradients, servable
from .problem import LibraryProblem

DType = torch.dtype | None
Shape = Sequence[int]

DEFAULT_EPS_BITS = (1023 - 23) << 52
"""The epsilon of float32, as a float64. PyTorch takes it for the 16-bit dtypes too."""
BAD_SHAPE = Decline("normalized_shape is not the end of the input's shape")


def plan_forward(
    name: str,
    target: Target,
    x: Geometry,
    shape: Shape,
    eps: Scalar | None,
    weight: Geometry | None,
    bias: Geometry | None,
    residual: Geometry | None,
    weight_offset: float,
    out_dtype: DType,
    statistics: bool,
) -> Plan | Decline:
    """The results are y, with a residual the sum, and with `statistics` a mean and rstd."""
    rank, centred = len(x.shape), name == "layer_norm"
    first = rank - len(shape)
    if not shape or first < 0 or x.shape[first:] != tuple(shape):
        return BAD_SHAPE
    if statistics and 0 in shape:
        return Decline("the rows are empty")
    if out_dtype is not None and out_dtype not in FLOATS:
        return Decline(f"out_dtype is {out_dtype}, not float16, bfloat16 or float32")
    if name == "rms_norm" and references.is_channels_last(x.strides):
        return Decline("the input is channels-last, a layout that eager keeps")
    problem = LibraryProblem(name, x.shape, first, rank)
    problem.number("eps", eps.as_float64 if eps else DEFAULT_EPS_BITS, torch.float64)
    problem.read("x", x)
    problem.read("residual", residual)
    _read_weight(problem, weight, weight_offset)
    problem.read_columns("bias", bias)
    dtype = torch.promote_types(x.dtype, residual.dtype) if residual else x.dtype
    problem.write("y", out_dtype or dtype)
    if residual:
        problem.write("sum", dtype)
    per_row = x.shape[:first] + (1,) * len(shape)
    for statistic in ("mean", "rstd")[not centred :]:
        problem.write_statistic(
            statistic, problem.allocate(per_row, torch.float32) if statistics else 0
        )
    return problem.plan(
        target, library.layer_norm if centred else library.rms_norm, len(problem.builder.buffers)
    )


def plan_backward(
    target: Target,
    dy: Geometry,
    x: Geometry,
    row_dims: int,
    mean: Geometry | None,
    rstd: Geometry,
    weight: Geometry | None,
    weight_offset: float,
    dsum: Geometry | None,
    dweight_dtype: DType,
    dbias_dtype: DType,
) -> Plan | Decline:
    rank = len(x.shape)
    name = "layer_norm_backward" if mean else "rms_norm_backward"
    if not 0 < row_dims <= rank:
        return BAD_SHAPE
    problem = LibraryProblem(name, x.shape, rank - row_dims, rank)
    problem.read("dy", dy)
    problem.read("x", x)
    problem.read("dsum", dsum)
    _read_weight(problem, weight, weight_offset)
    for label, statistic in (("mean", mean), ("rstd", rstd)):
        if statistic:
            if (
                statistic.dtype != torch.float32
                or statistic.shape != problem.outer_shape + (1,) * row_dims
            ):
                return Decline(f"{label} is not one float32 for each row")
            problem.read_scalars(
                label, torch.float32, statistic.address, statistic.strides[:-row_dims]
            )
    if not {dweight_dtype, dbias_dtype} <= {None, *FLOATS}:
        return Decline("the weight or the bias is not float16, bfloat16 or float32")
    problem.write("dx", x.dtype)
    problem.sum_columns("dweight", dweight_dtype)
    problem.sum_columns("dbias", dbias_dtype)
    return problem.plan(target, library.norm_backward, 3)


def _read_weight(problem: LibraryProblem, weight: Geometry | None, offset: float) -> None:
    problem.read_columns("weight", weight)
    if weight and offset:
        problem.number("weight_offset", offset)


def _plan_rms(statistics: bool, target: Target, x: Geometry, *args: Any) -> Plan | Decline:
    shape, weight, eps, bias, offset, out_dtype = args
    return plan_forward(
        "rms_norm", target, x, shape, eps, weight, bias, None, offset, out_dtype, statistics
    )


def _plan_add_rms(statistics: bool, target: Target, x: Geometry, *args: Any) -> Plan | Decline:
    residual, weight, eps, offset, out_dtype = args
    shape = x.shape[-1:]
    return plan_forward(
        "add_rms_norm", target, x, shape, eps, weight, None, residual, offset, out_dtype, statistics
    )


def _plan_layer(statistics: bool, target: Target, x: Geometry, *args: Any) -> Plan | Decline:
    shape, weight, bias, eps, _, out_dtype = args
    return plan_forward(
        "layer_norm", target, x, shape, eps, weight, bias, None, 0.0, out_dtype, statistics
    )


def _eager_forward(name: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    results = getattr(references, name)(x, *args)
    if name == "add_rms_norm":
        x, dims, eps = results[1], 1, args[2]
    else:
        results, dims, eps = (results,), len(args[0]), args[3 if name == "layer_norm" else 2]
    function = library.layer_norm if name == "layer_norm" else library.rms_norm
    found = function(
        x.float().flatten(-dims), torch.finfo(torch.float32).eps if eps is None else eps
    )
    statistics = [found[key] for key in ("mean", "rstd") if key in found]
    return *results, *[y.reshape(*x.shape[:-dims], *[1] * dims).contiguous() for y in statistics]


def _eager_backward(dy: Tensor, x: Tensor, dims: int, *args: Any) -> tuple[Tensor | None, ...]:
    mean, rstd, weight, offset, dsum, *dtypes = args
    given = dy, x, rstd, mean, weight, dsum
    operands: Any = [
        y if y is None else y.reshape(*y.shape[:-dims], y.shape[-dims:].numel()) for y in given
    ]
    operands.insert(-1, offset or None)
    found = library.norm_backward(*operands)

    def summed(terms: Tensor, dtype: DType) -> Tensor | None:
        total = terms.sum_to_size(terms.shape[-1:]) if dtype else None
        return None if total is None else total.reshape(x.shape[-dims:]).to(dtype).contiguous()

    dx = found["dx"].reshape(x.shape).to(x.dtype).contiguous()
    return dx, *map(summed, (found["dweight"], found["dbias"]), dtypes)


def _declare(
    name: str,
    arguments: str,
    results: int,
    statistics: int,
    planner: Callable[..., Plan | Decline],
    gradient: Gradient,
    namesake: str,
) -> None:
    """The public op and its private forward. The last argument of both is `out_dtype`."""

    def schema(name: str, count: int) -> str:
        return f"{name}({arguments}) -> ({', '.join(['Tensor'] * count)})"

    def under_autocast(x: Tensor, *args: Any) -> tuple[Any, ...]:
        widens = args[-1] is None and autocasts(x) and autocast_covers(namesake)
        return x, *args[:-1], torch.float32 if widens else args[-1]

    forward = Op(
        schema(f"_{name}_forward", results + statistics),
        partial(planner, True),
        ROUTES,
        reference=partial(_eager_forward, name),
        run_time=("eps",),
        part_of=name,
    )
    define(forward)
    public = Op(
        schema(name, results),
        partial(planner, False),
        ROUTES,
        reference=getattr(references, name),
        gradient=gradient._replace(forward=forward.call, applies=_all_served, is_pure=True),
        run_time=("eps",),
        autocast=under_autocast,
    )
    define(public)


def _all_served(*args: Any) -> bool:
    dtypes = [arg.dtype if isinstance(arg, Tensor) else arg for arg in args]
    return all(dtype in FLOATS for dtype in dtypes if isinstance(dtype, torch.dtype))


_backward = define(
    Op(
        "_norm_backward(Tensor grad_output, Tensor input, int row_dims, Tensor? mean, Tensor rstd, "
        "Tensor? weight, float weight_offset, Tensor? grad_sum, ScalarType? weight_dtype, "
        "ScalarType? bias_dtype, str op='rms_norm') -> (Tensor, Tensor, Tensor)",
        lambda target, *args: plan_backward(target, *args[:-1]),
        ROUTES,
        reference=lambda *args: _eager_backward(*args[:-1]),
        part_of=lambda *args: args[-1],
    )
)


def _gradients(
    ctx: Any, dy: Tensor, dsum: Tensor | None, wants_weight: bool, wants_bias: bool
) -> Sequence[Tensor | None]:
    """Of the normalised tensor, the weight and the bias."""
    x, weight, bias, mean, rstd = ctx.saved_tensors
    shape = x.shape[x.dim() - ctx.row_dims :]
    if torch.is_grad_enabled():

        def again(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
            if mean is None:
                return references.rms_norm(x, shape, weight, ctx.eps, bias, ctx.offset, dy.dtype), x
            return references.layer_norm(x, shape, weight, bias, ctx.eps, False, dy.dtype), x

        return eager_gradients(again, (x, weight, bias), (dy, dsum))
    return _backward(
        servable(dy, ctx.row_dims),
        x,
        ctx.row_dims,
        mean,
        rstd,
        weight,
        ctx.offset,
        None if dsum is None else servable(dsum),
        weight.dtype if wants_weight else None,
        bias.dtype if wants_bias else None,
        ctx.op,
    )


def _save_rms(ctx: Any, results: tuple[Tensor, ...], x: Tensor, *args: Any) -> None:
    shape, weight, ctx.eps, bias, ctx.offset, _ = args
    ctx.op, ctx.row_dims = "rms_norm", len(shape)
    ctx.save_for_backward(x, weight, bias, None, results[1])


def _rms_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    wants = ctx.needs_input_grad
    dx, dweight, dbias = _gradients(ctx, dy, None, wants[2], wants[4])
    return dx, None, dweight, None, dbias


def _save_add_rms(ctx: Any, results: tuple[Tensor, ...], *args: Any) -> None:
    _, _, weight, ctx.eps, ctx.offset, _ = args
    ctx.op, ctx.row_dims = "add_rms_norm", 1
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(results[1], weight, None, None, results[2])


def _add_rms_backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None) -> tuple[Any, ...]:
    if dy is None:
        return dsum, dsum
    dx, dweight, _ = _gradients(ctx, dy, dsum, ctx.needs_input_grad[2], False)
    return dx, dx, dweight


def _save_layer(ctx: Any, results: tuple[Tensor, ...], x: Tensor, *args: Any) -> None:
    shape, weight, bias, ctx.eps, _, _ = args
    ctx.op, ctx.row_dims, ctx.offset = "layer_norm", len(shape), 0.0
    ctx.save_for_backward(x, weight, bias, *results[1:])


def _layer_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, dweight, dbias = _gradients(ctx, dy, None, *ctx.needs_input_grad[2:4])
    return dx, None, dweight, dbias


_OFFSET_AND_DTYPE = "float weight_offset=0., ScalarType? out_dtype=None"
_declare(
    "rms_norm",
    "Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None, "
    f"Tensor? bias=None, {_OFFSET_AND_DTYPE}",
    results=1,
    statistics=1,
    planner=_plan_rms,
    gradient=Gradient(_save_rms, _rms_backward),
    namesake="rms_norm",
)
_declare(
    "add_rms_norm",
    f"Tensor input, Tensor residual, Tensor? weight=None, float? eps=None, {_OFFSET_AND_DTYPE}",
    results=2,
    statistics=1,
    planner=_plan_add_rms,
    gradient=Gradient(_save_add_rms, _add_rms_backward),
    namesake="rms_norm",
)
_declare(
    "layer_norm",
    "Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-05, bool cudnn_enable=True, ScalarType? out_dtype=None",
    results=1,
    statistics=2,
    planner=_plan_layer,
    gradient=Gradient(_save_layer, _layer_backward),
    namesake="layer_norm",
)
