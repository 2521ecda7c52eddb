"""Chooses a product's route, whether to repack its operands first, and whether to run at all."""

from ..copies.planner import copy_launches
from ..runtime.geometry import Geometry, Gpu, Target, contiguous_strides
from ..runtime.plan import Buffer, Decline, Launch, Plan
from . import launches, tiling
from .contract import BOX, VECTOR
from .problem import Matrix, Problem, round_up

ROUTES = ("wmma", "wgmma", "skinny")

HOPPER = 90
MAX_SIDE = 2**31 - 2**16
"""Rows, columns and K are counted in 32 bits, and a pipeline looks a few tiles past the end."""
REPACK_FLOPS = 2**28


def plan_product(target: Target, problem: Problem) -> Plan | Decline:
    gpu, route = target.gpu, target.route
    out = Buffer(problem.out_shape, contiguous_strides(problem.out_shape), problem.out_dtype)
    outputs = (out,) if problem.out is None else ()
    if route not in (None, "wmma") and gpu.arch != HOPPER:
        return Decline(f"the route {route} needs sm_{HOPPER}; name the route wmma")
    if 0 in problem.out_shape:
        return Plan(route or "wmma", outputs, ())
    if max(problem.m, problem.n, problem.k) > MAX_SIDE:
        return Decline("a dimension does not fit 31 bits")
    if not target.force and (
        (problem.is_aligned and problem.n % VECTOR == 0)
        or problem.m < 128
        or problem.m * problem.n * problem.k < 2**30
    ):
        return Decline("cuBLAS is as fast")

    buffers: list[Buffer] = [*outputs]
    copies: list[Launch] = []
    pays = problem.batch * problem.m * problem.n * problem.k > REPACK_FLOPS
    if problem.k and (
        route in ("wgmma", "skinny")
        or pays
        or problem.a.element_stride != 1
        or problem.b.element_stride != 1
    ):
        a = _repacked(gpu, problem, problem.a, buffers, copies)
        b = _repacked(gpu, problem, problem.b, buffers, copies)
        problem = problem._replace(a=a, b=b)
    if gpu.arch == HOPPER and route != "wmma" and problem.k and problem.is_aligned:
        tiles = tiling.for_wgmma(gpu, problem)
        route = route or ("skinny" if problem.m <= 128 or tiles.splits > 1 else "wgmma")
    else:
        route, tiles = "wmma", tiling.for_wmma(gpu, problem)
    product = launches.multiply(gpu, problem, route, tiles, buffers)
    return Plan(route, outputs, (*copies, *product), tuple(buffers[len(outputs) :]))


def _repacked(
    gpu: Gpu, problem: Problem, x: Matrix, buffers: list[Buffer], copies: list[Launch]
) -> Matrix:
    """`x`, or a copy of it whose lines start on whole lines of the cache."""
    if x.is_aligned:
        return x
    shape, pitch = (
        (x.matrices, x.lines, x.length),
        round_up(x.length, BOX if x.length > BOX else VECTOR),
    )
    strides = x.lines * pitch if x.matrices > 1 else 0, pitch, 1
    address = launches.allocate(buffers, x.matrices * x.lines * pitch, problem.dtype)
    old_strides = x.batch_stride, x.line_stride, x.element_stride
    source = Geometry(shape, old_strides, problem.dtype, x.misalignment)
    copies += copy_launches(
        gpu, source, x.address, Geometry(shape, strides, problem.dtype), address
    )
    return Matrix(address, 0, x.k_major, *shape, *strides)
