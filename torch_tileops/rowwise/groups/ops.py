"""Declares `group_norm`. Its private forward also returns each group's mean and rstd."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.op import Deferred, Gradient, Op
from ...runtime.operands import FLOATS, float32_under_autocast
from ...runtime.registry import define
from .. import library, references
from ..gradients import eager_gradients
from . import ROUTES

ARGUMENTS = (
    "Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, "
    "ScalarType? out_dtype=None"
)
problem = Deferred(__package__, "problem")


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """As `library` takes it."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, x.shape[2:].numel())


def _eager_forward(x: Tensor, groups: int, *args: Any) -> tuple[Tensor, ...]:
    y = references.group_norm(x, groups, *args)
    found = library.group_norm(_in_groups(x, groups), args[2])
    return y, *[found[key][..., 0, 0].contiguous() for key in ("mean", "rstd")]


def _eager_backward(
    dy: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *dtypes: Any
) -> tuple[Tensor | None, ...]:
    groups = mean.shape[1]
    found = library.group_norm_backward(
        _in_groups(dy, groups),
        _in_groups(x, groups),
        mean[..., None, None],
        rstd[..., None, None],
        None if weight is None else weight.reshape(groups, -1, 1),
    )
    dx = references.in_layout_of(x, found["dx"].reshape(x.shape))
    results = dx, *[found[key].sum((0, 3)).reshape(-1) for key in ("dweight", "dbias")]
    return tuple([dtype and y.to(dtype) for y, dtype in zip(results, dtypes, strict=True)])


_forward = define(
    Op(
        f"_group_norm_forward({ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
        lambda *args: problem.forward(*args, torch.float32),
        ROUTES,
        reference=_eager_forward,
        run_time=("eps",),
        part_of="group_norm",
    )
)
_gradients = define(
    Op(
        "_group_norm_backward(Tensor grad_output, Tensor input, Tensor mean, Tensor rstd, "
        "Tensor? weight, ScalarType? input_dtype, ScalarType? weight_dtype, "
        "ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)",
        problem.backward,
        ROUTES,
        reference=_eager_backward,
        part_of="group_norm",
    )
)


def _save(ctx: Any, results: tuple[Tensor, ...], x: Tensor, *args: Any) -> None:
    ctx.groups, weight, bias, ctx.eps, _ = args
    ctx.save_for_backward(x, weight, bias, *results[1:])


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, mean, rstd = ctx.saved_tensors
    if torch.is_grad_enabled():

        def again(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return references.group_norm(x, ctx.groups, weight, bias, ctx.eps, dy.dtype)

        dx, *others = eager_gradients(again, inputs, (dy,))
    else:
        wants = zip(inputs, [ctx.needs_input_grad[i] for i in (0, 2, 3)], strict=True)
        dtypes = [x.dtype if is_wanted else None for x, is_wanted in wants]
        dx, *others = _gradients(dy, inputs[0], mean, rstd, inputs[1], *dtypes)
    return dx, None, *others


def _applies(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, dtype: Any) -> bool:
    dtypes = [y.dtype for y in (x, weight, bias) if y is not None]
    return 0 not in x.shape and all(own in FLOATS for own in (*dtypes, dtype or x.dtype))


define(
    Op(
        f"group_norm({ARGUMENTS}) -> Tensor",
        problem.forward,
        ROUTES,
        reference=references.group_norm,
        gradient=Gradient(_save, _backward, _forward, _applies, is_pure=True),
        run_time=("eps",),
        autocast=float32_under_autocast,
    )
)
