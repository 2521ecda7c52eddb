"""Planners that take the arguments of ATen's elementwise overloads, in place and `out=` too."""

from collections.abc import Callable, Sequence
from typing import Any

from ..expr.functions import expression_of
from ..expr.graph import Expression
from ..runtime.dims import coalesce
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.layout import Layout, result_layout
from ..runtime.operands import FLOATS
from ..runtime.plan import Decline, Plan
from .ops import CALLS
from .planner import Input, kind_of, plan_expression

FOLLOW_THE_INPUT = ("relu_backward", "leaky_relu_backward")
"""In eager, their results' layout follows the input first, and the others' the gradient."""


def arithmetic(
    overload: str, target: Target, args: dict[str, Any], out: Geometry | None
) -> Plan | Decline:
    if not isinstance(args["self"], Geometry) or not isinstance(args["other"], Geometry):
        return Decline("eager is as fast with a scalar")
    return _plan(overload.partition(".")[0], target, *CALLS[overload](*args.values()), out)


def activation(
    name: str,
    function: Callable[..., Any],
    target: Target,
    args: dict[str, Any],
    out: Geometry | None,
) -> Plan | Decline:
    operands = {key: x for key, x in args.items() if isinstance(x, Geometry | Scalar)}
    kinds = {key: kind_of(x) for key, x in operands.items()}
    dtypes = {kind.dtype for kind in kinds.values() if kind.rank} | ({out.dtype} if out else set())
    on_host = any(kind.rank and kind.on_host for kind in kinds.values())
    if len(dtypes) > 1 or not dtypes <= set(FLOATS) or on_host:
        return Decline("the tensors are not all float16, all bfloat16 or all float32, on the GPU")
    options = tuple([(key, x) for key, x in args.items() if key not in operands])
    try:
        expression, _ = expression_of(function, tuple(kinds.items()), options)
    except (KeyError, ValueError):
        return Decline(f"no kernel computes {name} with {dict(options)}")
    layouts = [x[:2] for x in operands.values() if isinstance(x, Geometry)]
    layout = result_layout(layouts[::-1] if name in FOLLOW_THE_INPUT else layouts)
    return _plan(name, target, expression, list(operands.values()), out, layout)


def _plan(
    name: str,
    target: Target,
    expression: Expression,
    inputs: Sequence[Input],
    out: Geometry | None,
    layout: Layout | None = None,
) -> Plan | Decline:
    first, *others = [x for x in (*inputs, out) if isinstance(x, Geometry)]
    if not target.force and all((x.shape, x.dtype) == (first.shape, first.dtype) for x in others):
        dims = coalesce(first.shape, [x.strides for x in (first, *others)], reorder=True)
        if all(set(dim.strides) == {1} for dim in dims) and len(dims) <= 1:
            return Decline("eager is as fast on dense operands of one dtype and layout")
    return plan_expression(name, target, expression, inputs, out, layout)
