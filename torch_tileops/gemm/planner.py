"""Chooses a product's route, whether to repack its operands first, and whether to run at all."""

from typing import NamedTuple

from ..copies.planner import copy_launches
from ..runtime.geometry import Geometry, Gpu, Target, contiguous_strides
from ..runtime.plan import Buffer, Decline, Launch, Plan
from . import costs, launches, tiling
from .contract import BOX, ITEMSIZE, VECTOR
from .launches import Scratch
from .problem import Matrix, Problem, round_up
from .tiling import Tiling

ROUTES = ("wmma", "wgmma", "skinny")

HOPPER = 90
MAX_SIDE = 2**31 - 2**16
"""Rows, columns and K are counted in 32 bits, and a pipeline looks a few tiles past the end."""
MARGIN, UNMEASURED_MARGIN = 0.95, 0.6
"""An odd product is served below this share of cuBLAS's best time: on Hopper, and elsewhere."""
DECODING_ROWS, DECODING_SIDE = 64, 512
"""Aligned products beat cuBLAS, by up to 15%, with at most so many rows and N and K from this."""

CUBLAS_WINS = Decline("cuBLAS is as fast on this shape")


class Choice(NamedTuple):
    microseconds: float
    route: str
    tiles: Tiling
    repacks: bool


def plan_product(target: Target, problem: Problem) -> Plan | Decline:
    gpu, route, shape = target.gpu, target.route, problem.out_shape
    result = Buffer(shape, contiguous_strides(shape), problem.out_dtype)
    outputs = (result,) if problem.out is None else ()
    if route not in (None, "wmma") and gpu.arch != HOPPER:
        return Decline(f"the route {route} needs sm_{HOPPER}; name the route wmma")
    if 0 in shape:
        return Plan(route or "wmma", outputs, ())
    if max(problem.m, problem.n, problem.k) > MAX_SIDE:
        return Decline("a dimension does not fit 31 bits")
    # A product with a vector has kernels of its own in cuBLAS, which do not mind odd sizes.
    is_odd = (not problem.is_aligned or problem.pitch % VECTOR) and min(problem.m, problem.n) > 1
    is_decoding = gpu.arch == HOPPER and _is_decoding(problem)
    if not (target.force or is_odd or is_decoding):
        return CUBLAS_WINS
    choice = min(_choices(gpu, route, problem))
    if not (target.force or is_decoding):
        margin = MARGIN if gpu.arch == HOPPER else UNMEASURED_MARGIN
        if choice.microseconds > margin * costs.cublas_at_best(problem):
            return CUBLAS_WINS

    scratch, steps = Scratch(len(outputs)), []
    if choice.repacks:
        (a, of_a), (b, of_b) = [_repack(gpu, problem, x, scratch) for x in (problem.a, problem.b)]
        problem, steps = problem._replace(a=a, b=b), [*of_a, *of_b]
    steps += launches.multiply(gpu, problem, choice.route, choice.tiles, scratch)
    return Plan(choice.route, outputs, tuple(steps), scratch.buffers)


def _is_decoding(p: Problem) -> bool:
    """A few rows against a weight whose lines start on whole lines of the cache."""
    return (
        p.batch == 1
        and p.m <= DECODING_ROWS
        and min(p.n, p.k) >= DECODING_SIDE
        and p.is_aligned
        and p.a.k_major
        and p.b.line_stride % BOX == 0
    )


def _choices(gpu: Gpu, route: str | None, p: Problem) -> list[Choice]:
    """The fastest way to read the operands in place, and the fastest with them aligned."""
    found, repacks = [], not p.is_aligned
    if repacks and route in (None, "wmma") and p.a.element_stride == p.b.element_stride == 1:
        tiles = min(tiling.wmma_options(gpu, p))
        found.append(Choice(tiles.microseconds, "wmma", tiles, False))
    copying = costs.repack(p.a) + costs.repack(p.b)
    if repacks:
        p = p._replace(a=_packed(p.a), b=_packed(p.b))
    if gpu.arch == HOPPER and route != "wmma" and p.k:
        tiles = min(tiling.wgmma_options(gpu, p, may_split=route != "wgmma"))
        is_skinny = p.m <= tiling.SKINNY_ROWS or tiles.splits > 1
        route = route or ("skinny" if is_skinny else "wgmma")
    else:
        route, tiles = "wmma", min(tiling.wmma_options(gpu, p))
    return [*found, Choice(copying + tiles.microseconds, route, tiles, repacks)]


def _packed(x: Matrix) -> Matrix:
    """The layout of an aligned copy. Long lines start on whole lines of the cache."""
    if x.is_aligned:
        return x
    pitch = round_up(x.length, BOX if x.length > BOX else VECTOR)
    strides = x.lines * pitch if x.matrices > 1 else 0, pitch, 1
    return Matrix(x.address, 0, x.k_major, x.matrices, x.lines, x.length, *strides)


def _repack(gpu: Gpu, p: Problem, x: Matrix, scratch: Scratch) -> tuple[Matrix, tuple[Launch, ...]]:
    if x.is_aligned:
        return x, ()
    y = _packed(x)
    address = scratch.reserve(y.matrices * y.lines * y.line_stride * ITEMSIZE)
    source, target = [Geometry(v.shape, v.strides, p.dtype, v.misalignment) for v in (x, y)]
    return y._replace(address=address), copy_launches(gpu, source, x.address, target, address)
