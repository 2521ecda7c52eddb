"""Plans any expression: its dtypes, its results' layouts, and a launch for each layout."""

import functools
from collections.abc import Sequence

import torch

from ..expr.graph import Expression, Node, data_args, needed_for, restricted
from ..expr.types import Formula, Kind, Rank, checked_numbers, formula_for, number_kind
from ..runtime.dims import coalesce
from ..runtime.geometry import Geometry, Scalar, Target
from ..runtime.layout import Layout, expanded_strides, is_row_major, result_layout
from ..runtime.plan import Bound, Buffer, Decline, Launch, Plan, Reference, buffer_address
from . import routes
from .problem import Problem, Site

Input = Geometry | Scalar


def plan_expression(
    name: str,
    target: Target,
    expression: Expression,
    inputs: Sequence[Input],
    out: Geometry | None = None,
    own_layout: Layout | None = None,
) -> Plan | Decline:
    """With `out`, the one result goes there. It is one of the inputs, or overlaps none of them.

    Otherwise it has `own_layout`, which is for an expression that stands for one op of eager's.
    """
    formula = formula_for(expression, tuple(map(kind_of, inputs)), target.gpu.arch)
    if isinstance(formula, Decline):
        return formula
    layouts = [own_layout] if own_layout else _output_layouts(expression, inputs)
    if layouts is None:
        return Decline("the shapes do not broadcast")
    if out:
        (dtype,) = formula.output_dtypes
        if layouts[0][0] != out.shape or not torch.can_cast(dtype, out.dtype):
            return Decline("the result's shape or dtype does not suit the destination")
        if dtype != out.dtype:
            return plan_expression(name, target, _cast(expression, out.dtype), inputs, out)
        layouts = [out[:2]]
    groups: dict[Layout, list[int]] = {}
    buffers = []
    for i, layout in enumerate(layouts):
        dtype, _, on_host = formula.types[expression.outputs[i]]
        if on_host:
            return Decline("a result is computed from scalars alone, so it belongs on the CPU")
        groups.setdefault(layout, []).append(i)
        buffers.append(Buffer(*layout, dtype))

    route = "empty"
    launches: tuple[Launch, ...] = ()
    for layout, members in groups.items():
        if 0 in layout[0]:
            continue
        typed, used = _part(formula, *members)
        outputs = [Site(buffer_address(i), buffers[i].dtype.itemsize, 0) for i in members]
        if out:
            outputs = [Site(out.address, out.dtype.itemsize, out.misalignment)]
        problem = problem_for(name, typed, layout, outputs, [inputs[i] for i in used])
        routed = routes.route(target, problem)
        if isinstance(routed, Decline):
            return routed
        route = routed[0]
        launches += routed[1]
    bounds: tuple[Bound, ...] = ()
    for i, *ends in _checked_inputs(formula):
        bounds += number.within(*ends) if isinstance(number := inputs[i], Scalar) else ()
    return Plan(route, () if out else tuple(buffers), launches, bounds=bounds)


def _cast(expression: Expression, dtype: torch.dtype) -> Expression:
    nodes = (*expression.nodes, Node("cast", expression.outputs, str(dtype)))
    return Expression(expression.inputs, nodes, (expression.inputs + len(nodes) - 1,))


@functools.lru_cache(maxsize=1024)
def _checked_inputs(formula: Formula) -> list[tuple[int, float, float]]:
    checked = checked_numbers(formula.expression, formula.types)
    return [each for each in checked if each[0] < formula.expression.inputs]


def kind_of(value: Input) -> Kind:
    if isinstance(value, Geometry):
        return _tensor_kind(value.dtype, bool(value.shape))
    return _scalar_kind(value.kind)


@functools.cache
def _tensor_kind(dtype: torch.dtype, has_dims: bool) -> Kind:
    return Kind(dtype, Rank.DIMENSIONED if has_dims else Rank.ZERO_DIM)


@functools.cache
def _scalar_kind(kind: type | torch.dtype) -> Kind:
    return Kind(kind, Rank.ZERO_DIM, True) if isinstance(kind, torch.dtype) else number_kind(kind)


def _output_layouts(expression: Expression, inputs: Sequence[Input]) -> list[Layout] | None:
    """Node by node, since that is how eager arrives at them, unless all will be row-major."""
    layouts = [x[:2] if isinstance(x, Geometry) else ((), ()) for x in inputs]
    if len(expression.nodes) == 1 or all(map(is_row_major, layouts)):
        found = []
        for sources in _sources(expression):
            layout = result_layout([layouts[i] for i in sources] or [((), ())])
            if layout is None:
                return None
            found.append(layout)
        return found
    known: dict[tuple[Layout, ...], Layout | None] = {(): ((), ())}
    for node in expression.nodes:
        operands = tuple(dict.fromkeys([layouts[i] for i in data_args(node)]))
        if operands not in known:
            known[operands] = result_layout(operands)
        layout = known[operands]
        if layout is None:
            return None
        layouts.append(layout)
    return [layouts[output] for output in expression.outputs]


@functools.lru_cache(maxsize=1024)
def _sources(expression: Expression) -> list[tuple[int, ...]]:
    """For each output, the inputs that give it its shape."""
    sources: list[tuple[int, ...]] = [(i,) for i in range(expression.inputs)]
    for node in expression.nodes:
        sources.append(tuple(dict.fromkeys([i for arg in data_args(node) for i in sources[arg]])))
    return [sources[output] for output in expression.outputs]


@functools.lru_cache(maxsize=1024)
def _part(formula: Formula, *members: int) -> tuple[Formula, list[int]]:
    """What computes some of the outputs, and the inputs that it reads."""
    expression = formula.expression
    outputs = [expression.outputs[i] for i in members]
    needed = sorted(needed_for(expression, outputs))
    used = [value for value in needed if value < expression.inputs]
    types = tuple([formula.types[value] for value in needed])
    return formula._replace(expression=restricted(expression, outputs, used), types=types), used


def problem_for(
    name: str,
    formula: Formula,
    layout: Layout,
    outputs: Sequence[Site],
    inputs: Sequence[Input],
    addresses: Sequence[Reference] = (),
) -> Problem:
    """`addresses` replaces those of the first inputs, which are otherwise the call's arguments."""
    shape, strides = layout[0], [layout[1]]
    operands: list[Site | Reference] = []
    for i, x in enumerate(inputs):
        if isinstance(x, Geometry):
            strides.append(expanded_strides(x.shape, x.strides, shape))
            address = addresses[i] if i < len(addresses) else x.address
            operands.append(Site(address, x.dtype.itemsize, x.misalignment))
        else:
            is_float = formula.types[i].dtype.is_floating_point
            operands.append(x.as_float64 if is_float else x.as_int64)
    return Problem(name, formula, coalesce(shape, strides, reorder=True), outputs, operands)
