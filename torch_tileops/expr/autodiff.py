"""Differentiates an elementwise expression into another, which rounds as eager's backward does."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..runtime.operands import HALVES
from .graph import Builder, Expression, Node
from .operations import OPERATIONS, carriers
from .types import Kind, Rank, types_of, with_named_casts

FROM_RESULT = ("exp", "sqrt", "rsqrt", "tanh", "sigmoid", "fast_exp", "fast_exp10", "fast_tan")
"""On their own these keep their result for the backward, as eager does, and not their input."""


class Backward(NamedTuple):
    expression: Expression
    """Its inputs are `reads`. An output may be one of them, unchanged."""
    reads: tuple[int, ...]
    """Positions among the forward's inputs, then its outputs, then those outputs' gradients."""
    targets: tuple[int, ...]
    """For each output, the forward's input whose gradient it is."""


@functools.lru_cache(maxsize=4096)
def backward_of(
    forward: Expression,
    kinds: tuple[Kind, ...],
    default: torch.dtype,
    wanted: tuple[int, ...],
    seeds: tuple[int, ...],
    reduced: tuple[int, ...] = (),
) -> Backward:
    """The gradients of the inputs `wanted`, from those of the outputs `seeds`, of one shape.

    Each has that shape. Those of the inputs `reduced` are yet to be summed, so they are not
    narrowed to their inputs' dtypes.
    """
    types = types_of(forward, kinds, default)
    forward = with_named_casts(forward, types)
    count, outputs = forward.inputs, len(forward.outputs)
    builder = Builder()
    inputs = [builder.input(kind.rank is Rank.NUMBER) for kind in kinds]
    inputs += [builder.input() for _ in range(2 * outputs)]
    values = builder.replay(forward, inputs[:count])
    if len(forward.nodes) == 1 and forward.nodes[0].op in FROM_RESULT:
        values[count] = inputs[count]

    active = differentiable_values(forward, kinds, default, wanted)
    # Eager sums the gradient of a value that comes from `reduced` inputs alone, and then goes on.
    # Here the sum comes last, so the steps in between must not round each of its terms.
    full = differentiable_values(forward, kinds, default, tuple(set(wanted) - set(reduced)))
    carried = [kind.dtype for kind in types]
    for value in active - full:
        if carried[value] in HALVES and value not in forward.outputs:
            carried[value] = torch.float32
    grads = {forward.outputs[seed]: inputs[count + outputs + seed] for seed in seeds}
    for value, node in reversed(list(enumerate(forward.nodes, count))):
        if value not in grads or value not in active:
            continue
        derivative = OPERATIONS[node.op].derivative
        assert derivative
        shares = derivative(
            builder.apply, grads[value], values[value], *[values[i] for i in node.args]
        )
        for arg, share in zip(node.args, shares, strict=False):
            if share is not None and arg in active:
                dtype, is_summed = (
                    carried[value],
                    arg in reduced or (arg >= count and arg not in full),
                )
                if is_summed and dtype in HALVES and not _may_round(forward, kinds, node, arg):
                    share, dtype = builder.apply("widen", share), torch.float32
                if carried[arg] != dtype and arg not in reduced:
                    share = share.to(carried[arg])
                grads[arg] = grads[arg] + share if arg in grads else share

    targets = tuple([i for i in wanted if i in grads])
    results = [grads[i] for i in targets]
    read = [term for term in builder.needed(results) if term in inputs]
    read.sort(key=lambda term: term.is_number)
    return Backward(builder.finish(results, read), tuple([term.value for term in read]), targets)


def _may_round(forward: Expression, kinds: Sequence[Kind], node: Node, arg: int) -> bool:
    """Whether the terms of a broadcast input's gradient stay 16-bit, which halves their traffic.

    Those of a lone sum, product or choice are eager's, bit for bit. A bias's are stored anyway,
    for what it is added to. Any others would err differently from eager's, and by chance more.
    """
    if len(forward.nodes) == 1:
        return node.op not in ("div", "pow") or (node.op == "div" and arg == node.args[0])
    return (
        node.op in ("add", "sub") and arg < forward.inputs and kinds[arg].rank is Rank.DIMENSIONED
    )


@functools.lru_cache(maxsize=4096)
def differentiable_values(
    forward: Expression, kinds: tuple[Kind, ...], default: torch.dtype, wanted: tuple[int, ...]
) -> frozenset[int]:
    """Those through which a gradient can reach one of the inputs `wanted`."""
    types, active = types_of(forward, kinds, default), set(wanted)
    for value, node in enumerate(forward.nodes, forward.inputs):
        if types[value].dtype.is_floating_point and active.intersection(carriers(node)):
            active.add(value)
    return frozenset(active)
