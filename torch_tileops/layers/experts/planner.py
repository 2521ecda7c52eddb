"""The forward is one plan: the routing, the tokens' spread, two products, and each token's sum."""

import functools
import math
from typing import Any

import torch

from ...elementwise import planner as elementwise
from ...elementwise import routes
from ...elementwise.problem import Site as Place
from ...expr.graph import parse
from ...expr.types import Formula, Kind, Rank, formula_for
from ...gemm.fused import Layer, with_biases
from ...gemm.grouped.planner import along_m
from ...gemm.params import VECTOR
from ...gemm.planner import product_launches
from ...gemm.problem import Matrix, Problem, Site, matrix_of
from ...primitives.hardware import MAX_THREADS, VECTOR_BYTES, WARP
from ...runtime.geometry import Geometry, Target
from ...runtime.operands import FLOATS, HALVES
from ...runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    PlanBuilder,
    Reference,
    ceil_div,
)
from .arguments import Arguments
from .params import LOADS, ROW_THREADS, RouteParams, SpreadParams, SumConfig, SumParams

NAME = "moe"
MAX_COUNT = 2**30
"""Of slots, and of the vectors of a matrix that has a row for each."""
TOO_LARGE = Decline("there are too many tokens; call it on slices of them")


def plan_forward(saves: bool, target: Target, *given: Any) -> Plan | Decline:
    """If it `saves`, further results are the gate's input and the routing's two vectors."""
    args = Arguments(*given)
    if fault := args.fault():
        return Decline(fault)
    x, index, weights, dtype = args.input, args.index, args.weights, args.input.dtype
    if dtype not in HALVES or weights.dtype not in FLOATS:
        return Decline("the input is not float16 or bfloat16, or the weights are float64")
    (tokens, hidden), (experts, inner), k = x.shape, args.sizes, index.shape[1]
    slots, builder = tokens * k, PlanBuilder()
    if not (hidden and inner and k):
        return Decline("a width, or the number of experts for each token, is 0")
    if slots * ceil_div(hidden, VECTOR) > MAX_COUNT:
        return TOO_LARGE

    def room(is_kept: bool, dtype: torch.dtype, *shape: int) -> Reference:
        if is_kept:
            return builder.add(Buffer(shape, (*shape[1:], 1), dtype))
        return builder.scratch(math.prod(shape) * dtype.itemsize)

    out = room(True, dtype, tokens, hidden)
    both = room(saves, dtype, slots, 2 * inner) if saves or args.interleaved else None
    ends, rows = (room(saves, torch.int32, size) for size in (experts, slots))
    # The gathered tokens have been read by the time that the experts' results take their place.
    wide, narrow = room(False, dtype, slots, hidden), room(False, dtype, slots, inner)
    results = 4 if saves else 1

    first = _gate(target, args, _dense(wide, dtype, slots, hidden), ends, narrow, both)
    if isinstance(first, Decline):
        return first
    down = _weight(args.down, args.transposed)
    second = along_m(
        NAME, _dense(narrow, dtype, slots, inner), down, experts, ends, args.down_bias, dtype
    )
    second = second._replace(results=(Site(wide, 0, dtype, hidden),))
    found = [product_launches(target, builder, problem) for problem in (first[0], second)]
    if isinstance(found[0], Decline) or isinstance(found[1], Decline):
        return next(each for each in found if isinstance(each, Decline))

    threads = min(WARP * ceil_div(max(slots, 1), WARP * LOADS), MAX_THREADS)
    params = RouteParams(index.address, _in_bytes(index), slots, k, ends, rows)
    route = Launch(
        KernelSpec(f"{NAME}_route", f"{__package__}.kernel_route", index.dtype),
        experts,
        threads,
        params,
    )
    gathered = Geometry((slots, hidden), (hidden, 1), dtype)
    launches = [
        route,
        *_spread_rows(x, rows, wide, k),
        *found[0][1],
        *first[1],
    ]
    launches += [*found[1][1], *_sum_rows(gathered, wide, rows, weights, out, tokens, k)]
    return builder.plan(found[1][0], results, launches)


def _dense(address: Reference, dtype: torch.dtype, rows: int, width: int) -> Matrix:
    x = Geometry((rows, width), (width, 1), dtype)
    return matrix_of(x, (1, rows, width), (0, width, 1), must_be_k_major=True)._replace(
        address=address
    )


def _weight(x: Geometry, transposed: bool, part: int = 0, parts: int = 1) -> Matrix:
    """One of equal runs of each expert's output features."""
    order = (0, 2, 1) if transposed else (0, 1, 2)
    (experts, n, k), (step, across, along) = ([own[i] for i in order] for own in x[:2])
    offset = part * (n // parts) * across * x.dtype.itemsize
    x = x._replace(misalignment=(x.misalignment + offset) % 32)
    found = matrix_of(x, (experts, n // parts, k), (step, across, along), along <= across)
    return found._replace(address=x.address + offset)


def _gate(
    target: Target,
    args: Arguments,
    a: Matrix,
    ends: Reference,
    out: Reference,
    both: Reference | None,
) -> tuple[Problem, tuple[Launch, ...]] | Decline:
    """The first product, and what follows it. `both` is where the gate's two inputs go."""
    (experts, inner), bias, dtype, slots = args.sizes, args.gate_up_bias, a.dtype, a.lines
    formula = _formula(
        args.gate,
        dtype,
        bool(bias) and not args.interleaved,
        bool(both) and not args.interleaved,
        target.gpu.arch,
    )
    if isinstance(formula, Decline):
        return formula
    if args.interleaved:
        assert both
        problem = along_m(
            NAME, a, _weight(args.gate_up, args.transposed), experts, ends, bias, dtype
        )
        halves = [
            Geometry((slots, inner), (2 * inner, 2), dtype, i * dtype.itemsize) for i in range(2)
        ]
        layout, places = ((slots, inner), (inner, 1)), [Place(out, dtype.itemsize, 0)]
        addresses = both, both + dtype.itemsize
        mapping = elementwise.problem_for(
            f"{NAME}_gate", formula, layout, places, halves, addresses
        )
        routed = (
            routes.route(target._replace(force=True, route=None), mapping) if slots else ("", ())
        )
        problem = problem._replace(results=(Site(both, 0, dtype, 2 * inner),))
        return routed if isinstance(routed, Decline) else (problem, routed[1])

    bs = tuple([_weight(args.gate_up, args.transposed, i, 2) for i in range(2)])
    problem = along_m(NAME, a, bs[0], experts, ends, bias, dtype)
    sites = (
        [Site(out, 0, dtype, inner), *[Site(both, 0, dtype, 2 * inner)] * 2]
        if both
        else [Site(out, 0, dtype, inner)]
    )
    biases: list[Any] = [*problem.operands] * 2
    for pair in filter(None, (sites[1:] and sites, biases)):
        offset = inner * pair[-1].column_stride * dtype.itemsize
        pair[-1] = pair[-1]._replace(address=pair[-1].address + offset, misalignment=offset % 32)
    return problem._replace(
        bs=bs, formula=formula, operands=tuple(biases), results=tuple(sites)
    ), ()


@functools.lru_cache(maxsize=256)
def _formula(
    gate: str, dtype: torch.dtype, has_bias: bool, saves: bool, arch: int
) -> Formula | Decline:
    expression = parse(gate)
    expression = expression._replace(outputs=expression.outputs + (0, 1) * saves)
    expression = with_biases(Layer((has_bias,) * 2, expression, ()))
    return formula_for(expression, (Kind(dtype, Rank.DIMENSIONED),) * expression.inputs, arch)


def _in_bytes(x: Geometry) -> tuple[int, int]:
    return x.strides[0] * x.dtype.itemsize, x.strides[1] * x.dtype.itemsize


def _vector(x: Geometry) -> int:
    rows = math.gcd(x.strides[0], x.shape[1]) * x.dtype.itemsize
    is_aligned = math.gcd(x.misalignment, rows) % VECTOR_BYTES == 0
    return VECTOR if is_aligned and x.strides[1] == 1 else 1


def _spread_rows(x: Geometry, rows: Reference, out: Reference, k: int) -> list[Launch]:
    (tokens, width), (down, along), vector = x.shape, _in_bytes(x), _vector(x)
    spec = KernelSpec(f"{NAME}_spread", f"{__package__}.kernel_spread", vector * x.dtype.itemsize)
    vectors, launches = width // vector, []
    most = max(MAX_COUNT // max(vectors, 1), 1)
    for first in range(0, tokens if vectors and k else 0, most):
        count, source = min(most, tokens - first), x.address + first * down
        params = SpreadParams(
            source, (down, along * vector), rows + first * k * 4, out, count, vectors, k
        )
        launches.append(Launch(spec, ceil_div(count * vectors, ROW_THREADS), ROW_THREADS, params))
    return launches


def _sum_rows(
    x: Geometry,
    address: Reference,
    index: Reference,
    weights: Geometry | None,
    out: Reference,
    rows: int,
    k: int,
) -> list[Launch]:
    width, strides = x.shape[1], _in_bytes(x)
    vector = _vector(x)
    loads, runs = (LOADS, 1) if k > 2 else (k or 1, 4 // (k or 1))
    config = SumConfig(x.dtype, vector, loads, runs, weights and weights.dtype)
    spec = KernelSpec(f"{NAME}_sum", f"{__package__}.kernel_sum", config)
    vectors, steps, launches = width // vector, _in_bytes(weights) if weights else (0, 0), []
    threads = ceil_div(vectors, runs)
    most = max(MAX_COUNT // max(threads, 1), 1)
    for first in range(0, rows if vectors else 0, most):
        count, factors = (
            min(most, rows - first),
            weights.address + first * steps[0] if weights else 0,
        )
        chosen, sums = index + first * k * 4, out + first * width * x.dtype.itemsize
        params = SumParams(
            address, strides, chosen, factors, steps, sums, count, vectors, threads, k
        )
        launches.append(Launch(spec, ceil_div(count * threads, ROW_THREADS), ROW_THREADS, params))
    return launches


def plan_spread_rows(target: Target, x: Geometry, rows: Geometry) -> Plan | Decline:
    (tokens, k), width, builder = rows.shape, x.shape[1], PlanBuilder()
    out = builder.add(Buffer((tokens * k, width), (width, 1), x.dtype))
    return builder.plan("rows", 1, _spread_rows(x, rows.address, out, k))


def plan_sum_rows(target: Target, x: Geometry, index: Geometry) -> Plan | Decline:
    (rows, k), width, builder = index.shape, x.shape[1], PlanBuilder()
    out = builder.add(Buffer((rows, width), (width, 1), x.dtype))
    return builder.plan("rows", 1, _sum_rows(x, x.address, index.address, None, out, rows, k))
