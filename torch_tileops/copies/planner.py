"""Plans a copy as an elementwise expression: a cast, or no operation at all."""

import functools
import math
from collections.abc import Sequence

import torch

from ..elementwise import routes
from ..elementwise.planner import Input, kind_of, problem_for
from ..elementwise.problem import Problem, Site
from ..elementwise.routes import Routed
from ..expr.graph import Expression, Node
from ..expr.types import Formula, Type, formula_for
from ..primitives.hardware import VECTOR_BYTES
from ..runtime.dims import Dim, coalesce
from ..runtime.geometry import Geometry, Gpu, Target
from ..runtime.layout import (
    Layout,
    broadcast_shape,
    contiguous_strides,
    dense_strides,
    result_layout,
)
from ..runtime.plan import Buffer, Decline, Launch, Plan, Reference, buffer_address

CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""By width, the dtype that stands for all others in a move, so that they share a kernel."""
CHANNELS_LAST = {torch.channels_last: (1, 3, 2, 0), torch.channels_last_3d: (1, 4, 3, 2, 0)}
"""The order of dimensions, innermost first."""


def copy_launches(
    gpu: Gpu,
    source: Geometry,
    source_address: Reference,
    destination: Geometry,
    destination_address: Reference,
) -> tuple[Launch, ...]:
    """For other planners: copy one strided view to another. Gaps in the latter are not written.

    Raises ValueError if the dtypes differ and no kernel casts between them.
    """
    routed = route_copy(
        "repack", Target(gpu), destination, destination_address, [source], source_address
    )
    if isinstance(routed, Decline):
        raise ValueError(routed.reason)
    return routed[1]


def plan_clone(
    target: Target, x: Geometry, memory_format: torch.memory_format | None
) -> Plan | Decline:
    if memory_format == torch.contiguous_format:
        layout = x.shape, contiguous_strides(x.shape)
    elif memory_format in CHANNELS_LAST:
        if len(x.shape) != len(CHANNELS_LAST[memory_format]):
            return Decline(f"{memory_format} does not suit {len(x.shape)} dimensions")
        layout = x.shape, dense_strides(x.shape, CHANNELS_LAST[memory_format])
    else:
        layout = _preserved(x)
    return _into_new("clone", target, x, Buffer(*layout, x.dtype))


def plan_cast(target: Target, x: Geometry, dtype: torch.dtype) -> Plan | Decline:
    return _into_new("cast", target, x, Buffer(*_preserved(x), dtype))


def plan_copy(target: Target, dst: Input, src: Input, mask: Input | None) -> Plan | Decline:
    if not isinstance(dst, Geometry):
        return Decline("the destination is on the CPU")
    inputs = [src] if mask is None else [src, mask]
    if mask is not None and kind_of(mask).dtype != torch.bool:
        return Decline("the mask is not a bool tensor")
    shapes = [x.shape for x in inputs if isinstance(x, Geometry)]
    if broadcast_shape([dst.shape, *shapes]) != dst.shape:
        return Decline("the source or the mask does not broadcast to the destination")
    routed = route_copy("copy", target, dst, dst.address, inputs)
    return routed if isinstance(routed, Decline) else Plan(routed[0], (), routed[1])


def _preserved(x: Geometry) -> Layout:
    """A dense tensor keeps its strides, even those of dimensions of size 1."""
    dims = coalesce(x.shape, [x.strides], reorder=True)
    if 0 in x.shape or not dims or (len(dims) == 1 and dims[0].strides == (1,)):
        return x.shape, x.strides
    layout = result_layout([(x.shape, x.strides)])
    assert layout is not None
    return layout


def _into_new(name: str, target: Target, x: Geometry, output: Buffer) -> Plan | Decline:
    routed = route_copy(name, target, Geometry(*output), buffer_address(0), [x])
    return routed if isinstance(routed, Decline) else Plan(routed[0], (output,), routed[1])


def route_copy(
    name: str,
    target: Target,
    destination: Geometry,
    address: Reference,
    inputs: Sequence[Input],
    *addresses: Reference,
) -> Routed | Decline:
    """`inputs` is the source, and perhaps a mask."""
    source, dtype = inputs[0], destination.dtype
    kinds = tuple(map(kind_of, inputs))
    is_move = isinstance(source, Geometry) and source.dtype == dtype
    if is_move:
        formula = _move(dtype.itemsize, *[Type(k.dtype, k.dtype, k.on_host) for k in kinds[1:]])
    else:
        cast = Expression(len(inputs), (Node("cast", (0,), str(dtype)),), (len(inputs),))
        typed = formula_for(cast, kinds, target.gpu.arch)
        if isinstance(typed, Decline):
            return typed
        formula = typed._replace(masked=len(inputs) > 1)
    if 0 in destination.shape:
        return "empty", ()

    output = Site(address, dtype.itemsize, destination.misalignment)
    problem = problem_for(name, formula, destination[:2], [output], inputs, addresses)
    return routes.route(
        target, _with_rows_as_elements(problem) if is_move and len(inputs) == 1 else problem
    )


@functools.cache
def _move(itemsize: int, *mask: Type) -> Formula:
    moved = Type(CARRIERS[itemsize], CARRIERS[itemsize], False)
    return Formula(Expression(1 + len(mask), (), (0,)), (moved, *mask), masked=bool(mask))


def _with_rows_as_elements(problem: Problem) -> Problem:
    """Rows that fit one aligned access move as single elements, and so can be transposed."""
    (length, steps), *outer = problem.dims
    (output,), (source,) = problem.outputs, problem.tensors
    width = length * output.itemsize
    if not outer or steps != (1, 1) or VECTOR_BYTES % width:
        return problem
    strides = [stride * output.itemsize for dim in outer for stride in dim.strides]
    if math.gcd(output.misalignment, source.misalignment, *strides) % width:
        return problem
    dims = [Dim(size, (to // length, of // length)) for size, (to, of) in outer]
    operands = [[x._replace(itemsize=width)] for x in (output, source)]
    return Problem(problem.name, _move(width), dims, *operands)
