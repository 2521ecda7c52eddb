"""Declares `moe`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...expr.evaluate import evaluate
from ...expr.graph import parse
from ...gemm import ROUTES
from ...gemm.grouped.ops import grouped_mm
from ...rowwise.gradients import eager_gradients
from ...runtime.compat import without_autocast
from ...runtime.op import Deferred, Gradient, Op
from ...runtime.operands import HALVES, narrowed, widened
from ...runtime.plan import Decline
from ...runtime.registry import define
from ..head_ops import is_plain_backward, may_consume
from . import backward
from .arguments import SCHEMA, Arguments

TENSORS = 7

_planner = Deferred(__package__, "planner")


def formula(gate: Callable[[Tensor, Tensor], Tensor], *given: Any) -> tuple[Tensor, ...]:
    """On `grouped_mm` and PyTorch's ops: the result, and what the kernels' forward saves."""
    args = _checked(*given)
    x, index, (experts, _) = args.input, args.index, args.sizes
    gate_up, down = (y if args.transposed else y.mT for y in (args.gate_up, args.down))
    chosen, order = index.flatten().long().sort(stable=True)
    counts = chosen.new_zeros(experts).index_add(0, chosen, torch.ones_like(chosen))
    ends, rows = counts.cumsum(0).int(), order.argsort()
    # Through the slots, a token's gradient is a sum in a fixed order.
    slots = x[:, None].expand(*index.shape, x.shape[1]).flatten(0, 1)
    both = grouped_mm(slots[order], gate_up, ends, args.gate_up_bias)
    inner = gate(*backward.halves(both, args.interleaved)).to(x.dtype)
    y = grouped_mm(inner, down, ends, args.down_bias)[rows].view(*index.shape, x.shape[1])
    y = (y * args.weights.to(widened(x.dtype))[..., None]).sum(1).to(y.dtype)
    return y, both, ends, rows.int()


def _checked(*given: Any) -> Arguments:
    args = Arguments(*given)
    if fault := args.fault():
        raise RuntimeError(f"moe: {fault}")
    return args


def _eager(*args: Any) -> tuple[Tensor, ...]:
    return formula(lambda *halves: evaluate(parse(args[-1]), halves)[0], *args)


def _fake(*given: Any) -> tuple[Tensor, ...]:
    args = _checked(*given)
    x, (experts, inner), slots = args.input, args.sizes, args.index.numel()
    routing = [x.new_empty(size, dtype=torch.int32) for size in (experts, slots)]
    return x.new_empty(x.shape), x.new_empty(slots, 2 * inner), *routing


def _flops(x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, *_: Any) -> int:
    return 2 * index.numel() * (gate_up[0].numel() + down[0].numel())


def _backward_flops(*args: Any) -> int:
    wanted, (_, gate_up, down, index) = args[4], args[5:9]
    sizes = gate_up[0].numel() * (wanted[0] + wanted[1]), down[0].numel() * (1 + wanted[2])
    return int(2 * index.numel() * sum(sizes))


def _backward_steps(*args: Any, consumes: bool = False) -> list[Tensor]:
    with without_autocast():
        return backward.gradients(*args, consumes=consumes)


def _backward_fake(*args: Any) -> list[Tensor]:
    def like(i: int, x: Tensor) -> Tensor:
        is_flipped = i in (1, 2) and backward.is_flipped(x, args[-3])
        return x.new_empty(x.mT.shape).mT if is_flipped else x.new_empty(x.shape)

    return [like(i, x) for i, x in enumerate(args[5 : 5 + TENSORS]) if args[4][i]]


_forward = define(
    Op(
        f"_moe_forward({SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
        functools.partial(_planner.plan_forward, True),
        ROUTES,
        reference=_eager,
        fake=_fake,
        part_of="moe",
        flops=_flops,
    )
)
_backward = define(
    Op(
        "_moe_backward(Tensor grad, Tensor both, Tensor ends, Tensor rows, "
        f"bool[] wanted, {SCHEMA}) -> Tensor[]",
        lambda *_: Decline("each of its steps has a plan of its own"),
        ROUTES,
        reference=_backward_steps,
        fake=_backward_fake,
        steps=_backward_steps,
        part_of="moe",
        flops=_backward_flops,
    )
)
define(
    Op(
        "_spread_rows(Tensor input, Tensor rows) -> Tensor",
        _planner.plan_spread_rows,
        (),
        reference=lambda x, rows: x[rows.flatten().argsort() // max(rows.shape[1], 1)].contiguous(),
        part_of="moe",
    )
)
define(
    Op(
        "_sum_rows(Tensor input, Tensor index) -> Tensor",
        _planner.plan_sum_rows,
        (),
        reference=lambda x, index: x[index].sum(1).contiguous(),
        part_of="moe",
    )
)


def _save(ctx: Any, results: tuple[Tensor, ...], *args: Any) -> None:
    ctx.options = args[TENSORS:]
    ctx.save_for_backward(*args[:TENSORS], *results[1:])


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:TENSORS])
    tensors, kept = saved[:TENSORS], saved[TENSORS:]
    if not is_plain_backward(grad):
        return eager_gradients(lambda *own: _eager(*own, *ctx.options)[0], tensors, [grad])
    is_last = may_consume(kept[0], grad)
    function = functools.partial(_backward_steps, consumes=True) if is_last else _backward
    found = iter(function(grad, *kept, wanted, *tensors, *ctx.options))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def under_autocast(*args: Any) -> list[Any]:
    """The routing's weights keep their dtype."""
    return [x if i == 4 else narrowed(x) for i, x in enumerate(args)]


define(
    Op(
        f"moe({SCHEMA}) -> Tensor",
        functools.partial(_planner.plan_forward, False),
        ROUTES,
        reference=lambda *args: _eager(*args)[0],
        fake=lambda *args: _fake(*args)[0],
        gradient=Gradient(_save, _gradients, _forward, lambda x, *_: x.dtype in HALVES),
        autocast=under_autocast,
        flops=_flops,
    )
)
