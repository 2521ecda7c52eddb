"""From a tensor's geometry and the dimensions to reduce, to a route and its launches.

A kernel reduces one axis. If other axes are reduced too, or CTAs share that one, it writes
partial states to scratch and a merge combines them.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..primitives.hardware import VECTOR_BYTES
from ..runtime.geometry import Geometry, Gpu, Target
from ..runtime.layout import contiguous_strides
from ..runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    PlanBuilder,
    Reference,
    buffer_address,
    ceil_div,
    float32_bits,
)
from . import tiling
from .axes import SPARE_AXIS, TOO_MANY_AXES, as_outer, in_memory_order, split_axes
from .params import (
    MINOR_AXES,
    Axis,
    Config,
    MergeParams,
    Params,
    Sink,
    Source,
)

MIN_SCALAR_ROW = 12
"""Many unaligned rows that are shorter go to the column kernel, whose threads each take several."""
MIN_INNER_ROW = 64
"""A shorter contiguous axis would leave too many parts, so a longer reduced one is preferred."""
MIN_PEELED_VECTORS = 8
"""In a shorter row, the head and the tail cost more than scalar loads do."""
MAX_PARTS = 8192
"""Per result, for one merge: two batches for each thread of a full CTA."""
PARTS_PER_THREAD = 32
"""The factor by which an extra merge brings a larger number down."""


class Reduction(NamedTuple):
    """What to compute."""

    name: str
    config: Config
    state_bytes: int
    has_index: bool = False
    scalar: float = 0.0


def plan_reduction(
    target: Target, what: Reduction, x: Geometry, dims: Collection[int], keepdim: bool
) -> Plan | Decline:
    if keepdim:
        shape = tuple([1 if dim in dims else size for dim, size in enumerate(x.shape)])
    else:
        shape = tuple([size for dim, size in enumerate(x.shape) if dim not in dims])
    strides = contiguous_strides(shape)
    outputs = tuple([Buffer(shape, strides, dtype) for dtype in what.config.outputs])
    results = math.prod(shape)
    if results == 0:
        return Plan(target.route or "row", outputs, ())

    kept, reduced = split_axes(x, dims, what.has_index)
    count = math.prod([axis.size for axis in reduced])
    inner = _take_inner(reduced, count, what.has_index)
    if len(kept) + len(reduced) > MINOR_AXES + 1:
        return TOO_MANY_AXES
    route, config, tiles = _choose(target, what, x, inner, in_memory_order(kept + reduced))

    # Reduced axes that the kernel leaves become outer ones, whose positions are further parts.
    slots = results * tiles.splits // tiles.cluster
    for size, stride, _ in reduced:
        kept.append(Axis(size, stride, slots))
        slots *= size
    outer = in_memory_order(kept) if reduced else kept
    column_out_stride = 0
    if route == "column" and config.variant == "aligned":
        size, _, column_out_stride = outer[0]
        vector = config.column_vector
        outer[0] = Axis(size // vector, vector, column_out_stride * vector)

    addresses = tuple([buffer_address(i) for i in range(len(outputs))])
    builder = PlanBuilder(outputs)

    def allocate(states: int) -> Reference:
        return builder.scratch(states * what.state_bytes)

    bits = float32_bits(count), float32_bits(what.scalar)
    states = slots if slots > results else 0
    sink = Sink(addresses, allocate(states) if states else 0, states, results, *bits)
    later = merges(target.gpu, merge_kernel(what, route), sink, allocate) if states else []
    source = Source(x.address, inner.size, inner.stride, as_outer(outer))
    params = Params(source, sink, tiles.shift, tiles.splits, column_out_stride)
    kernel = KernelSpec(f"{what.name}_{route}", f"{__package__}.kernel_{route}", config)
    first = Launch(kernel, tiles.grid, tiles.block, params, tiles.cluster)
    return builder.plan(route, len(outputs), (first, *later))


def merge_kernel(what: Reduction, route: str) -> KernelSpec:
    return KernelSpec(f"{what.name}_{route}_merge", f"{__package__}.kernel_merge", what.config)


def _take_inner(reduced: list[Axis], count: int, keep_order: bool) -> Axis:
    """Remove and return the axis that the kernel reduces: a contiguous one, or the longest."""
    if count == 0 or not reduced:
        reduced.clear()
        return Axis(count, 1, 0)
    size, stride, _ = reduced[0]
    if keep_order or (stride == 1 and size >= MIN_INNER_ROW):
        return reduced.pop(0)
    return reduced.pop(reduced.index(max(reduced)))


def _choose(
    target: Target, what: Reduction, x: Geometry, inner: Axis, outer: list[Axis]
) -> tuple[str, Config, tiling.Tiling]:
    gpu, route, config = target.gpu, target.route, what.config
    positions = math.prod([axis.size for axis in outer])
    strides = math.gcd(*[axis.stride for axis in outer[1:]])
    fastest = outer[0] if outer else SPARE_AXIS

    def is_aligned(vector: int, *elements: int) -> bool:
        return math.gcd(x.start, strides, *elements) % vector == 0

    vector = VECTOR_BYTES // x.dtype.itemsize
    if inner.stride == 1 and is_aligned(vector, inner.size, fastest.stride):
        variant = "aligned"
    elif inner.stride == 1 and inner.size >= MIN_PEELED_VECTORS * vector:
        variant = "peeled"
    else:
        variant = "scalar"

    is_tiny = variant == "scalar" and inner.size < MIN_SCALAR_ROW and positions > gpu.threads
    if route == "column" or (route is None and (is_tiny or 0 < fastest.stride < inner.stride)):
        config = config.in_variant("aligned")
        step = inner.stride if inner.size > 1 else 0
        if fastest.stride != 1 or not is_aligned(config.column_vector, fastest.size, step):
            config = config.in_variant("scalar")
        units = positions // config.column_vector
        return "column", config, tiling.columns(gpu, config, what.state_bytes, units, inner.size)

    config = config.in_variant(variant)
    if route == "xcta" or (
        route is None and tiling.needs_split(gpu, config, positions, inner.size)
    ):
        return "xcta", config, tiling.rows_across_ctas(gpu, config, positions, inner.size)
    return "row", config, tiling.rows_within_ctas(gpu, config, positions, inner.size)


def merges(
    gpu: Gpu, kernel: KernelSpec, first: Sink, allocate: Callable[[int], Reference]
) -> list[Launch]:
    """The launches that turn the partial states in `first` into its results.

    `allocate(count)` gives room for that many further states.
    """
    launches, before, results = list[Launch](), first, first.results
    while before.slots or not launches:
        parts = before.slots // results
        slots = results * (parts // PARTS_PER_THREAD) if parts > MAX_PARTS else 0
        after = Sink(first.outputs, allocate(slots) if slots else 0, slots, *first[3:])
        width = slots or results
        tiles = tiling.merge(gpu, width, ceil_div(before.slots, width))
        params = MergeParams(before.scratch, before.slots, after, tiles.shift, width)
        launches.append(Launch(kernel, tiles.grid, tiles.block, params))
        before = after
    return launches
