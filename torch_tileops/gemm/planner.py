"""Chooses a product's route, whether to repack its operands first, and whether to run at all."""

from typing import NamedTuple

from ..copies.planner import copy_launches
from ..primitives.hardware import VECTOR_BYTES
from ..runtime.geometry import Geometry, Gpu, Target
from ..runtime.layout import contiguous_strides
from ..runtime.plan import Buffer, Decline, Launch, Plan, PlanBuilder, Reference
from . import costs, formulas, launches, tiling
from .params import LINE_BYTES, VECTOR, Tiling
from .problem import Matrix, Problem, Site, round_up

HOPPER = 90
MAX_SIDE = 2**31 - 2**16
"""Rows, columns and K are counted in 32 bits, and a pipeline looks a few tiles past the end."""
MARGIN, UNMEASURED_MARGIN = 0.9, 0.6
"""An odd product is served below this share of cuBLAS's best time: on Hopper, and elsewhere."""
CUBLAS_SHARE = 0.97
"""Of our own time for an aligned product, which stands in for cuBLAS's."""
DECODING_ROWS, DECODING_SIDE = 64, 512
"""Aligned products beat cuBLAS, mostly by 5 to 15%, up to these rows and from this N and K."""
DECODING_DEPTH = 128
"""Unless it divides K, the last stage is partly past the edge, and that can cost the lead."""

CUBLAS_WINS = Decline("cuBLAS is as fast on this shape")


class Choice(NamedTuple):
    microseconds: float
    route: str
    tiles: Tiling
    repacks: tuple[bool, bool] = (False, False)
    """A, and the Bs."""


def plan_products(target: Target, *problems: Problem) -> Plan | Decline:
    """The results of each, in order."""
    builder = PlanBuilder()
    placed = [with_results(p, builder) for p in problems]
    results, found = len(builder.buffers), product_launches(target, builder, *placed)
    return found if isinstance(found, Decline) else builder.plan(found[0], results, found[1])


def product_launches(
    target: Target, builder: PlanBuilder, *problems: Problem
) -> tuple[str, list[Launch]] | Decline:
    """With the last one's route. An operand that several read is repacked once."""
    gpu, route, steps = target.gpu, target.route, list[Launch]()
    if route not in (None, "wmma") and gpu.arch != HOPPER:
        return Decline(f"the route {route} needs sm_{HOPPER}; name the route wmma")
    copies: dict[tuple[object, ...], Reference] = {}

    def aligned(x: Matrix) -> Matrix:
        if x.is_aligned:
            return x
        y, key = _packed(x), (repr(x.address), x.shape, x.strides)
        if key not in copies:
            copies[key] = builder.scratch(y.matrices * y.lines * y.line_stride * y.itemsize)
            source, copy = _views(x, y)
            steps.extend(copy_launches(gpu, source, x.address, copy, copies[key]))
        return y._replace(address=copies[key])

    for p in problems:
        if 0 in p.shape:
            continue
        choice = _choose(target, p)
        if isinstance(choice, Decline):
            return choice
        if choice.repacks[0]:
            p = p._replace(a=aligned(p.a))
        if choice.repacks[1]:
            p = p._replace(bs=(*map(aligned, p.bs),))
        steps += launches.multiply(gpu, p, choice.route, choice.tiles, builder)
        route = choice.route
    return route or "wmma", steps


def with_results(p: Problem, builder: PlanBuilder) -> Problem:
    if p.results:
        return p
    buffers = [Buffer(p.shape, contiguous_strides(p.shape), y) for y in p.formula.output_dtypes]
    return p._replace(results=tuple([Site(builder.add(y), 0, y.dtype, p.n) for y in buffers]))


def _choose(target: Target, p: Problem) -> Choice | Decline:
    gpu = target.gpu
    if max(p.m, p.n, p.k) > MAX_SIDE:
        return Decline("a dimension is above 2^31 - 2^16")
    if p.a.itemsize == 1 and (gpu.arch != HOPPER or target.route == "wmma" or not p.k):
        return Decline(f"8-bit operands need sm_{HOPPER}, a route other than wmma, and a K above 0")
    if target.force or p.groups or p.a.itemsize == 1 or (gpu.arch == HOPPER and _is_decoding(p)):
        return _fastest(gpu, target.route, p)
    # Eager copies scattered rows too, so only their length can make them odd.
    is_even = p.b.is_aligned and (p.k % VECTOR == 0 if p.a.scattered else p.a.is_aligned)
    # A product with a vector has kernels of its own in cuBLAS, which do not mind odd sizes.
    is_usual = (is_even and p.results[0].row_stride % VECTOR == 0) or min(p.m, p.n) == 1
    if is_usual and not (p.is_fused and gpu.arch == HOPPER):
        return CUBLAS_WINS
    choice = _fastest(gpu, target.route, p)
    if is_usual:
        plain = p._replace(bs=p.bs[:1], formula=formulas.rounded(p.dtype), operands=(), results=())
        rival = _fastest(gpu, None, with_results(plain, PlanBuilder())).microseconds * CUBLAS_SHARE
    else:
        rival = (MARGIN if gpu.arch == HOPPER else UNMEASURED_MARGIN) * costs.cublas_at_best(p)
    rival = rival * len(p.bs) + p.is_fused * costs.second_pass(p)
    return choice if choice.microseconds <= rival else CUBLAS_WINS


def _is_decoding(p: Problem) -> bool:
    """A few rows against the weight of a linear layer."""
    return (
        p.batch == 1
        and p.m <= DECODING_ROWS
        and min(p.n, p.k) >= DECODING_SIDE
        and p.k % DECODING_DEPTH == p.b.line_stride * p.b.itemsize % LINE_BYTES == 0
        and p.is_aligned
        and p.a.k_major
        and p.b.k_major
    )


def _fastest(gpu: Gpu, route: str | None, p: Problem) -> Choice:
    """Operands that are not aligned are repacked, or read in place: by WMMA, or B by WGMMA."""
    if p.is_aligned:
        route, tiles = _for_aligned(gpu, route, p)
        return Choice(tiles.microseconds, route, tiles)
    with_a, of_a = p._replace(a=_packed(p.a)), costs.repack(p.a)
    name, tiles = _for_aligned(gpu, route, with_a._replace(bs=(*map(_packed, p.bs),)))
    time = of_a + sum(map(costs.repack, p.bs)) + tiles.microseconds
    best = Choice(time, name, tiles, (True, True))
    is_plain = len(p.bs) == 1 and not p.groups and p.a.itemsize == p.b.itemsize
    if name != "wmma" and is_plain and p.b.is_shiftable and not p.b.is_aligned:
        name, tiles = _for_aligned(gpu, route, with_a)
        best = min(best, Choice(of_a + tiles.microseconds, name, tiles, (True, False)))
    if route in (None, "wmma") and all(x.element_stride == 1 < x.itemsize for x in (p.a, *p.bs)):
        tiles = min(tiling.wmma_options(gpu, p))
        best = min(best, Choice(tiles.microseconds, "wmma", tiles))
    return best


def _for_aligned(gpu: Gpu, route: str | None, p: Problem) -> tuple[str, Tiling]:
    if gpu.arch != HOPPER or route == "wmma" or not p.k:
        return "wmma", min(tiling.wmma_options(gpu, p))
    tiles = min(tiling.wgmma_options(gpu, p, may_split=route != "wgmma" and p.may_split))
    is_skinny = (
        p.n if p.a.itemsize < p.b.itemsize else p.typical[1]
    ) <= tiling.SKINNY_ROWS or tiles.splits > 1
    return route or ("skinny" if is_skinny else "wgmma"), tiles


def _packed(x: Matrix) -> Matrix:
    """The layout of an aligned copy. Long lines start on whole lines of the cache."""
    if x.is_aligned:
        return x
    length = x.length * x.itemsize
    pitch = round_up(length, LINE_BYTES if length > LINE_BYTES else VECTOR_BYTES) // x.itemsize
    strides = x.lines * pitch if x.matrices > 1 else 0, pitch, 1
    return Matrix(x.address, 0, x.dtype, x.k_major, x.matrices, x.lines, x.length, *strides)


def _views(x: Matrix, packed: Matrix) -> tuple[Geometry, Geometry]:
    """An operand and its copy, as tensors of one shape."""
    dtype = x.dtype
    if x.scattered is None:
        source = Geometry(x.shape, x.strides, dtype, x.misalignment)
        return source, Geometry(x.shape, packed.strides, dtype)
    shape = x.scattered.shape
    return x.scattered, Geometry(
        shape, contiguous_strides((*shape[:-1], packed.line_stride)), dtype
    )
