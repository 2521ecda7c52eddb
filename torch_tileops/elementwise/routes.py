"""Turns a problem into launches. Copies use this too."""

import functools
import math
from collections.abc import Sequence

from ..expr.graph import Expression
from ..primitives.hardware import VECTOR_BYTES, WIDE_ACCESS_ARCH
from ..runtime.dims import Dim
from ..runtime.geometry import Target
from ..runtime.plan import Decline, KernelSpec, Launch, ceil_div, ceil_power_of_two
from . import ROUTES, tiles
from .params import Access, Config
from .problem import BY_STEP, Problem, minor_axes

ROWS_KERNEL, FLAT_KERNEL = f"{__package__}.kernel_rows", f"{__package__}.kernel_flat"

MAX_ELEMENTS = 2**31 - 2**16
"""That a launch spans in any operand, so that kernels index with 32 bits. More are split."""

# Threads in a CTA, and units for each.
LIGHT = 256, 1
"""Closest to memory speed. CTAs of 128 threads start too slowly to keep up with it."""
HEAVY = 128, 2
"""Overlaps loads with long arithmetic: 5% faster there than `LIGHT`, and 1% slower elsewhere."""
MASKED_BYTES = 256, 2
"""A unit of bytes has so many flags to sort that it needs the overlap too: 13% faster."""
STRIDED = 256, 4
"""Single elements need several loads in flight. Eight are slower again."""
_SHORT = "exp exp2 log log2 log10 sqrt tanh sigmoid silu silu_backward div".split()
_LONG = (
    "sin cos tan erf expm1 log1p xlogy logaddexp softplus pow div_floor remainder "
    "gelu gelu_backward gelu_tanh gelu_tanh_backward"
).split()
COSTS = dict.fromkeys(_SHORT, 5) | dict.fromkeys(_LONG, 10)
"""The bytes that must move for each element to hide an operation under `LIGHT`."""
MIN_PEELED_UNITS = 8
"""Shorter rows spend more on their ends than gathering costs."""

Routed = tuple[str, tuple[Launch, ...]]


def route(target: Target, problem: Problem) -> Routed | Decline:
    """The first route that suits the problem, unless the target names one."""
    if max(problem.elements, *problem.extents) > MAX_ELEMENTS:
        return _in_halves(target, problem)
    # What one CTA covers is bound by its launch, and one strided kernel serves every layout.
    is_tiny = len(problem.dims) > 1 and problem.elements <= math.prod(STRIDED)
    for name in (target.route,) if target.route else ROUTES[-1:] if is_tiny else ROUTES:
        launch = _ROUTERS[name](target, problem)
        if launch is not None:
            return name, (launch,)
    return Decline(f"the route {target.route!r} does not suit these strides and addresses")


def _in_halves(target: Target, problem: Problem) -> Routed | Decline:
    spans = [(size - 1) * max(1, *strides) for size, strides in problem.dims]
    dim = spans.index(max(spans))
    size = problem.dims[dim].size
    half = ceil_power_of_two(size) // 2  # Keeps the second part as aligned as the first.
    launches: tuple[Launch, ...] = ()
    for start, count in ((half, size - half), (0, half)):
        routed = route(target, problem.part(dim, start, count))
        if isinstance(routed, Decline):
            return routed
        launches = routed[1] + launches
    return routed[0], launches


def _aligned(target: Target, problem: Problem) -> Launch | None:
    accesses = _along_rows(problem)
    if accesses is not None:
        has_wide = target.gpu.arch >= WIDE_ACCESS_ARCH
        for access_bytes in (2 * VECTOR_BYTES, VECTOR_BYTES) if has_wide else (VECTOR_BYTES,):
            vector = problem.vector(accesses, access_bytes)
            if problem.is_aligned(vector, access_bytes):
                return _by_rows("aligned", problem, accesses, vector, 0, access_bytes)
    return None


def _peeled(target: Target, problem: Problem) -> Launch | None:
    accesses = _along_rows(problem)
    if accesses is None:
        return None
    vector = problem.vector(accesses, VECTOR_BYTES)
    if len(problem.dims) == 1:
        return _as_one_row("peeled", problem, accesses, 0, _cta_for(problem))
    if (
        problem.length < (MIN_PEELED_UNITS if _is_dense(problem) else 2) * vector
        and not target.route
    ):
        return None
    return _by_rows("peeled", problem, accesses, vector, vector)


def _strided(target: Target, problem: Problem) -> Launch:
    return _by_rows("strided", problem, [Access.ELEMENT] * len(problem.tensors), 1, 0)


def _gathered(target: Target, problem: Problem) -> Launch | None:
    """The outputs are one long row, and so is each input that is laid out like them."""
    if not _is_dense(problem):
        return None
    own, *columns = zip(*[dim.strides for dim in problem.dims], strict=True)
    accesses = [
        Access.VECTOR if strides == own else Access.GATHERED if any(strides) else Access.ELEMENT
        for strides in columns
    ]
    if Access.GATHERED not in accesses:
        return None
    return _as_one_row("gathered", problem, accesses, minor_axes(len(problem.dims)), LIGHT)


_ROUTERS = dict(zip(ROUTES, (tiles.launch, _aligned, _peeled, _gathered, _strided), strict=True))


def _along_rows(problem: Problem) -> list[Access] | None:
    """How each tensor is read, if none has a step."""
    if problem.steps[0] != 1 or max(problem.steps) != 1:
        return None
    return [BY_STEP[step] for step in problem.steps[1:]]


def _is_dense(problem: Problem) -> bool:
    """Of the outputs."""
    stride = 1
    for size, strides in problem.dims:
        if strides[0] != stride:
            return False
        stride *= size
    return True


def _by_rows(
    name: str,
    problem: Problem,
    accesses: Sequence[Access],
    vector: int,
    peel: int,
    access_bytes: int = VECTOR_BYTES,
) -> Launch:
    units = ceil_div(problem.padded_length(peel), vector)
    axes = [Dim(units, tuple([step * vector for step in problem.steps])), *problem.dims[1:]]
    if name == "strided":
        minor, shape = minor_axes(len(axes)), STRIDED
    else:
        minor = minor_axes(len(axes)) if len(axes) > 1 else 0
        # Two units of several shifted inputs take so many registers that they lose 7%.
        shape = LIGHT if peel and accesses.count(Access.VECTOR) > 1 else _cta_for(problem)
    config = Config(
        problem.formula, problem.with_scalars(accesses), vector, access_bytes, peel, minor, *shape
    )
    count = math.prod([dim.size for dim in axes])
    spec = KernelSpec(f"{problem.name}_{name}", ROWS_KERNEL, config)
    grid = ceil_div(count, config.threads * config.units_per_thread)
    return Launch(spec, grid, config.threads, problem.params(config, axes, problem.length, count))


def _as_one_row(
    name: str, problem: Problem, accesses: Sequence[Access], minor: int, shape: tuple[int, int]
) -> Launch:
    vector = problem.vector(accesses, VECTOR_BYTES)
    config = Config(
        problem.formula, problem.with_scalars(accesses), vector, VECTOR_BYTES, 0, minor, *shape
    )
    count = problem.elements // vector if problem.elements >= 3 * vector else 0  # Covers the body.
    spec = KernelSpec(f"{problem.name}_{name}", FLAT_KERNEL, config)
    grid = 1 + ceil_div(count, config.threads * config.units_per_thread)
    return Launch(
        spec, grid, config.threads, problem.params(config, problem.dims, problem.elements, count)
    )


def _cta_for(problem: Problem) -> tuple[int, int]:
    if problem.formula.masked and problem.outputs[0].itemsize == 1:
        return MASKED_BYTES
    moved = sum([x.itemsize for x in (*problem.outputs, *problem.tensors)])
    return HEAVY if _cost(problem.formula.expression) > moved else LIGHT


@functools.lru_cache(maxsize=1024)
def _cost(expression: Expression) -> int:
    return sum(COSTS.get(node.op, 0) for node in expression.nodes)
