"""Chooses a product's route, whether to repack its operands first, and whether to run at all."""

from typing import NamedTuple

import torch

from ..copies.planner import copy_launches
from ..runtime.geometry import Geometry, Gpu, Target
from ..runtime.layout import contiguous_strides
from ..runtime.plan import Buffer, Decline, Launch, Plan, PlanBuilder, Reference, buffer_address
from . import costs, launches, tiling
from .params import BOX, ITEMSIZE, VECTOR
from .problem import Matrix, Problem, round_up
from .tiling import Tiling

HOPPER = 90
MAX_SIDE = 2**31 - 2**16
"""Rows, columns and K are counted in 32 bits, and a pipeline looks a few tiles past the end."""
MARGIN, UNMEASURED_MARGIN = 0.9, 0.6
"""An odd product is served below this share of cuBLAS's best time: on Hopper, and elsewhere."""
DECODING_ROWS, DECODING_SIDE = 64, 512
"""Aligned products beat cuBLAS, mostly by 5 to 15%, up to these rows and from this N and K."""
DECODING_DEPTH = 128
"""Unless it divides K, the last stage is partly past the edge, and that can cost the lead."""

CUBLAS_WINS = Decline("cuBLAS is as fast on this shape")


class Choice(NamedTuple):
    microseconds: float
    route: str
    tiles: Tiling
    repacks: bool


def plan_products(target: Target, *problems: Problem) -> Plan | Decline:
    """One result for each. An operand that several read is repacked once."""
    gpu, route = target.gpu, target.route
    if route not in (None, "wmma") and gpu.arch != HOPPER:
        return Decline(f"the route {route} needs sm_{HOPPER}; name the route wmma")
    fresh = [p for p in problems if p.out is None]
    outputs = [Buffer(p.out_shape, contiguous_strides(p.out_shape), p.out_dtype) for p in fresh]
    builder, steps = PlanBuilder(outputs), list[Launch]()
    copies: dict[tuple[object, ...], Reference] = {}

    def aligned(x: Matrix, dtype: torch.dtype) -> Matrix:
        if x.is_aligned:
            return x
        y, key = _packed(x), (x.address.index, x.shape, x.strides)
        if key not in copies:
            copies[key] = builder.scratch(y.matrices * y.lines * y.line_stride * ITEMSIZE)
            source, copy = _views(x, y, dtype)
            steps.extend(copy_launches(gpu, source, x.address, copy, copies[key]))
        return y._replace(address=copies[key])

    for index, p in enumerate(problems):
        if 0 in p.out_shape:
            continue
        choice = _choose(target, p)
        if isinstance(choice, Decline):
            return choice
        if choice.repacks:
            p = p._replace(a=aligned(p.a, p.dtype), b=aligned(p.b, p.dtype))
        result = buffer_address(index) if p.out is None else p.out.address
        steps += launches.multiply(gpu, p, choice.route, choice.tiles, result, builder)
        route = choice.route
    return builder.plan(route or "wmma", len(outputs), steps)


def _choose(target: Target, p: Problem) -> Choice | Decline:
    gpu = target.gpu
    if max(p.m, p.n, p.k) > MAX_SIDE:
        return Decline("a dimension does not fit 31 bits")
    if target.force or (gpu.arch == HOPPER and _is_decoding(p)):
        return _fastest(gpu, target.route, p)
    # Eager copies scattered rows too, so only their length can make them odd.
    is_even = p.b.is_aligned and (p.k % VECTOR == 0 if p.a.scattered else p.a.is_aligned)
    # A product with a vector has kernels of its own in cuBLAS, which do not mind odd sizes.
    if (is_even and p.pitch % VECTOR == 0) or min(p.m, p.n) == 1:
        return CUBLAS_WINS
    choice = _fastest(gpu, target.route, p)
    margin = MARGIN if gpu.arch == HOPPER else UNMEASURED_MARGIN
    return choice if choice.microseconds <= margin * costs.cublas_at_best(p) else CUBLAS_WINS


def _is_decoding(p: Problem) -> bool:
    """A few rows against the weight of a linear layer."""
    return (
        p.batch == 1
        and p.m <= DECODING_ROWS
        and min(p.n, p.k) >= DECODING_SIDE
        and p.k % DECODING_DEPTH == p.b.line_stride % BOX == 0
        and p.is_aligned
        and p.a.k_major
        and p.b.k_major
    )


def _fastest(gpu: Gpu, route: str | None, p: Problem) -> Choice:
    """Operands that are not aligned are either repacked, or read in place by WMMA."""
    if p.is_aligned:
        route, tiles = _for_aligned(gpu, route, p)
        return Choice(tiles.microseconds, route, tiles, False)
    name, tiles = _for_aligned(gpu, route, p._replace(a=_packed(p.a), b=_packed(p.b)))
    best = Choice(costs.repack(p.a) + costs.repack(p.b) + tiles.microseconds, name, tiles, True)
    if route in (None, "wmma") and p.a.element_stride == p.b.element_stride == 1:
        tiles = min(tiling.wmma_options(gpu, p))
        best = min(best, Choice(tiles.microseconds, "wmma", tiles, False))
    return best


def _for_aligned(gpu: Gpu, route: str | None, p: Problem) -> tuple[str, Tiling]:
    if gpu.arch != HOPPER or route == "wmma" or not p.k:
        return "wmma", min(tiling.wmma_options(gpu, p))
    tiles = tiling.fastest_wgmma(gpu, p, may_split=route != "wgmma" and p.may_split)
    is_skinny = p.m <= tiling.SKINNY_ROWS or tiles.splits > 1
    return route or ("skinny" if is_skinny else "wgmma"), tiles


def _packed(x: Matrix) -> Matrix:
    """The layout of an aligned copy. Long lines start on whole lines of the cache."""
    if x.is_aligned:
        return x
    pitch = round_up(x.length, BOX if x.length > BOX else VECTOR)
    strides = x.lines * pitch if x.matrices > 1 else 0, pitch, 1
    return Matrix(x.address, 0, x.k_major, x.matrices, x.lines, x.length, *strides)


def _views(x: Matrix, packed: Matrix, dtype: torch.dtype) -> tuple[Geometry, Geometry]:
    """An operand and its copy, as tensors of one shape."""
    if x.scattered is None:
        source = Geometry(x.shape, x.strides, dtype, x.misalignment)
        return source, Geometry(x.shape, packed.strides, dtype)
    shape = x.scattered.shape
    return x.scattered, Geometry(
        shape, contiguous_strides((*shape[:-1], packed.line_stride)), dtype
    )
