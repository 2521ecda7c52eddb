"""From a tensor's geometry and a dimension, to a route and its one or two launches.

The thresholds are estimates. Only the benchmark's shapes have been timed.
"""

import math
from typing import NamedTuple

import torch

from ...primitives.hardware import VECTOR_BYTES, WARP
from ...runtime.geometry import Geometry, Gpu, Target
from ...runtime.layout import contiguous_strides
from ...runtime.operands import FLOATS, widened
from ...runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    PlanBuilder,
    buffer_address,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from ..axes import SPARE_AXIS, along, as_outer
from ..params import Axis, Source
from ..problem import unserved
from .params import MAX_LANES, MAX_VECTOR, Config, Params

NUMBERS = (*FLOATS, torch.float64, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
MIN_THREADS = 128
"""Of a CTA whose tiles are parts of warps."""
ROW_LANES = 256
"""Of a tile, where there are enough tiles to give every multiprocessor several."""
MIN_WIDTH = 8
"""Threads side by side on the column route. Their vectors fill a cache line."""
MIN_TILES_TO_SPLIT = 4
"""A CTA goes through fewer in the time that a second launch takes."""
PARTS_PER_SM = 8
"""A split scan's CTAs, at most. So many hide each other's barriers."""
CACHED_BYTES = 2**24
"""Of an input that the second launch still finds in the L2."""


class Tiling(NamedTuple):
    lanes: int
    width: int
    steps: int
    """The loads along the scan that cover it."""


def cumsum(
    target: Target,
    x: Geometry,
    dim: int,
    dtype: torch.dtype | None,
    reverse: bool = False,
    same_bits: bool = True,
) -> Plan | Decline:
    """With `same_bits`, floats are served where eager is faster, since its last bits vary there."""
    result = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    results = NUMBERS[: len(FLOATS) + 1] if x.dtype.is_floating_point else NUMBERS
    if x.dtype not in (*NUMBERS, torch.bool):
        return unserved(x.dtype, (*NUMBERS, torch.bool))
    if result not in results:
        return unserved(result, results, "the result")
    output = Buffer(x.shape, contiguous_strides(x.shape), result)
    axes = along(x, dim, output.strides)
    if isinstance(axes, Decline):
        return axes
    if 0 in x.shape:
        return Plan(target.route or "row", (output,), ())

    gpu, (inner, others) = target.gpu, axes
    may_decline = not (target.force or (same_bits and result.is_floating_point))
    if may_decline and not others and inner.size * x.dtype.itemsize > CACHED_BYTES:
        return Decline("eager reads one long vector once, and the kernels would read it twice")
    vector = min(VECTOR_BYTES // max(x.dtype.itemsize, result.itemsize), MAX_VECTOR)
    config = Config(x.dtype, result, vector, reverse)
    is_row = inner.out_stride == 1 and target.route != "column"
    if is_row:
        tiling = _rows(gpu, config, inner.size, as_outer(others).count)
    elif target.route in (None, "column"):
        config, others = _as_vectors(config, x, inner, others)
        tiling = _columns(gpu, config, inner.size, as_outer(others).count)
    else:
        return Decline(f"the route {target.route!r} scans only the last dimension")

    lanes, width, steps = tiling
    outer, threads = as_outer(others), lanes if lanes > WARP else MIN_THREADS
    groups = ceil_div(outer.count, width * threads // lanes)
    tiles, most = ceil_div(steps, lanes // width * config.pieces), 1
    is_idle = 2 * groups <= gpu.sms and tiles >= MIN_TILES_TO_SPLIT
    if target.route == "xcta" or (is_idle and target.route != "row"):
        most = min(max(PARTS_PER_SM * gpu.sms // groups, 2), lanes // width)
    each = ceil_div(tiles, most)
    parts = ceil_div(tiles, each)

    builder = PlanBuilder([output])
    sums = parts * outer.count * (1 if is_row else config.vector)
    totals = builder.scratch(sums * widened(result).itemsize) if parts > 1 else 0
    source = Source(x.address, inner.size, inner.stride, outer)
    shifts = lanes.bit_length() - 1, width.bit_length() - 1
    params = Params(source, buffer_address(0), inner.out_stride, totals, each, parts, *shifts)
    file = "row" if is_row else "column"
    kernel = KernelSpec(f"cumsum_{file}", f"{__package__}.kernel_{file}", config)
    passes = [params._replace(y=0), params] if parts > 1 else [params]
    route = "xcta" if is_row and (parts > 1 or target.route == "xcta") else file
    return builder.plan(route, 1, [Launch(kernel, groups * parts, threads, p) for p in passes])


def _rows(gpu: Gpu, config: Config, length: int, rows: int) -> Tiling:
    """A row that is not whole vectors may start anywhere in one."""
    vector = config.vector
    vectors = ceil_div(length + (vector - 1 if length % vector and rows > 1 else 0), vector)
    is_alone = gpu.sms < 2 * rows <= 4 * gpu.sms  # Such a row's CTA is not split, nor has company.
    lanes = ceil_power_of_two(max(ceil_div(vectors, config.pieces), min(vectors, 2)))
    return Tiling(min(lanes, MAX_LANES if is_alone else ROW_LANES), 1, vectors)


def _columns(gpu: Gpu, config: Config, length: int, positions: int) -> Tiling:
    """Threads share a column only as far as the columns alone leave the GPU idle."""
    wanted = min(ceil_div(length, config.pieces), gpu.threads // (2 * positions))
    depth = floor_power_of_two(wanted)
    width = min(max(MAX_LANES // depth, MIN_WIDTH), WARP, ceil_power_of_two(positions))
    return Tiling(min(width * depth, MAX_LANES), width, length)


def _as_vectors(
    config: Config, x: Geometry, inner: Axis, others: list[Axis]
) -> tuple[Config, list[Axis]]:
    """The outer axes in units of vectors, if every vector is aligned."""
    (size, *steps), *rest = others or [SPARE_AXIS]
    strides = [stride for axis in (inner, *rest) for stride in axis[1:]]
    vector = config.vector
    if steps != [1, 1] or math.gcd(x.start, size, *strides) % vector:
        return config._replace(vector=1), others
    return config, [Axis(size // vector, vector, vector), *rest]
