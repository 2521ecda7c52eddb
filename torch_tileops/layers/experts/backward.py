"""The backward of `moe`: four grouped products around one pass over the gate's input."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...expr import row_autodiff
from ...expr.framing import frame
from ...expr.fusion import Fusion, Port
from ...expr.graph import Builder, parse
from ...expr.recording import Recording
from ...expr.trace import Tracer, apart
from ...gemm.grouped.ops import grouped_mm, like, sum_rows
from ..heads import row_op
from .arguments import Arguments

GATE, UP, WEIGHT, GRAD, GATE_GRAD, UP_GRAD = range(6)
"""The arguments of `_through_gate`'s kernel."""
OVERWRITES, IN_PLACE = ((0, GATE_GRAD), (1, UP_GRAD), (3, GRAD)), ((0, GATE), (1, UP), (3, GRAD))

_ops = torch.ops.tileops


def halves(both: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return both.unflatten(1, (-1, 2)).unbind(2) if interleaved else both.chunk(2, 1)


def is_flipped(weight: Tensor, transposed: bool) -> bool:
    """Whether its gradient has the last two dimensions the other way round in memory, as it has."""
    own = weight.mT if transposed else weight
    return bool(own.stride(1) == 1 and own.stride(2) != 1) != transposed


@functools.lru_cache(maxsize=256)
def _through_gate(gate: str, dtype: torch.dtype, weight_dtype: torch.dtype) -> Fusion:
    """From the gradient of `weight * gate(...)`: those of its three inputs, and then its value."""

    def record() -> Fusion:
        r = Recording(torch.device("meta"), None)
        given = [torch.empty_strided((2, 3), (4, 1), dtype=dtype, device="meta") for _ in range(2)]
        given.append(torch.empty(2, 1, dtype=weight_dtype, device="meta"))
        values: list[Any] = given[:2]
        for x in given:
            r.symbol(x.requires_grad_())
        for op, args, detail in parse(gate).nodes:
            operands = [values[arg] for arg in args]
            values.append(
                r.node(op, detail=detail)
                if op == "constant"
                else r.apply(op, *operands, detail=detail)
            )
        with Tracer(r):
            y = (values[parse(gate).outputs[0]].float() * given[WEIGHT].float()).to(dtype)
        fusion, arguments, _ = frame(r, [r.symbol(y)])
        positions = [list(map(id, given)).index(id(x)) for x in arguments]
        ports = [
            x._replace(position=positions[x.position]) for x in fusion.inputs if isinstance(x, Port)
        ]
        return fusion._replace(inputs=tuple(ports))

    with torch.enable_grad():
        forward = apart(record)
    backward = row_autodiff.backward_of(forward, (GATE, UP, WEIGHT), (0,), False)
    builder, matrix, rows = Builder(), ((0,), (1,)), ((0,), ())
    inputs = [builder.input() for _ in range(GRAD + 1)]

    def results(fusion: Fusion, positions: list[int]) -> list:
        given = [inputs[positions[x.position]] for x in fusion.inputs if isinstance(x, Port)]
        values = builder.replay(fusion.expression, given)
        return [values[output] for output in fusion.expression.outputs]

    reads = [GRAD if source == "grad" else i for source, i in backward.reads]
    found = dict(
        zip(
            [share.position for share in backward.shares],
            results(backward.fusion, reads),
            strict=True,
        )
    )
    outputs = [found.get(i) or builder.apply("cast", 0, detail=dtype) for i in (GATE, UP, WEIGHT)]
    return Fusion(
        builder.finish(outputs + results(forward, [GATE, UP, WEIGHT]), inputs),
        (dtype, dtype, weight_dtype, dtype),
        tuple([Port(i, rows if i == WEIGHT else matrix) for i in range(GRAD + 1)]),
        tuple([Port(i, rows if i == WEIGHT else matrix) for i in range(4)]),
        ((1, 0),) * 4,
        rank=2,
        row_axes=1,
    )


def gradients(
    grad: Tensor,
    both: Tensor,
    ends: Tensor,
    rows: Tensor,
    wanted: list[bool],
    *given: object,
    consumes: bool = False,
) -> list[Tensor]:
    """Those `wanted` of the leading arguments, in an order that frees large matrices early.

    If it `consumes`, the gradient of `both` takes its place.
    """
    args = Arguments(*given)  # type: ignore[arg-type]
    gate_up, down = (x.mT if args.transposed else x for x in (args.gate_up, args.down))
    found: dict[int, Tensor] = {}
    # The bias's share of a weight's gradient can cancel the rest, so their sum is rounded once.
    by_slot = (args.weights if args.down_bias is None else args.weights.float()).reshape(-1)
    weights = by_slot.new_empty(rows.shape).index_put_((rows,), by_slot)
    by_token = rows.view(args.index.shape)
    gathered = _ops._spread_rows.default(grad, by_token)
    inner, of_both = grouped_mm(gathered, down, ends), both if consumes else torch.empty_like(both)
    operands = *halves(both, args.interleaved), weights[:, None], inner
    operands += () if consumes else halves(of_both, args.interleaved)
    fusion = _through_gate(args.gate, both.dtype, weights.dtype)
    op = row_op(
        "moe", fusion, (True,) * len(operands), "_backward", IN_PLACE if consumes else OVERWRITES
    )
    of_weights = op.overload(*operands, list(inner.shape))
    if wanted[2]:
        found[2] = like(down, gathered.mT, inner, ends)
    if wanted[4]:
        found[4] = of_weights.view(-1).index_select(0, rows).view(args.weights.shape)
        if args.down_bias is not None:
            of_bias = _ops.mm.dtype(grad, args.down_bias.T, torch.float32)
            found[4] = (found[4] + of_bias.gather(1, args.index.long())).to(args.weights.dtype)
    if wanted[6]:
        found[6] = sum_rows(gathered, ends, weights)
    del gathered, inner, operands

    if wanted[0]:
        found[0] = _ops._sum_rows.default(grouped_mm(of_both, gate_up, ends), by_token)
    if wanted[1]:
        found[1] = like(gate_up, of_both.mT, _ops._spread_rows.default(args.input, by_token), ends)
    if wanted[5]:
        found[5] = sum_rows(of_both, ends)
    return [
        y.mT if args.transposed and i in (1, 2) else y.contiguous() if i > 2 else y
        for i, y in sorted(found.items())
    ]
