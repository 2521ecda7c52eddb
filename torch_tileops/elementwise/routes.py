"""Turns a job into launches. Copies use this too."""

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
from .problem import BY_STEP, Job, minor_axes

ROWS_KERNEL, FLAT_KERNEL = f"{__package__}.kernel_rows", f"{__package__}.kernel_flat"

MAX_ELEMENTS = 2**31 - 2**16
"""That a launch spans in any operand, so that kernels index with 32 bits. More are split."""

# Threads in a CTA, and units for each.
LIGHT = 256, 1
"""Closest to memory speed. CTAs of 128 threads start too slowly to keep up with it."""
HEAVY = 128, 2
"""Overlaps loads with long arithmetic: 5% faster there than `LIGHT`, and 1% slower elsewhere."""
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


def route(target: Target, job: Job) -> Routed | Decline:
    """The first route that suits the job, unless the target names one."""
    if max(job.elements, *job.extents) > MAX_ELEMENTS:
        return _in_halves(target, job)
    # What one CTA covers is bound by its launch, and one strided kernel serves every layout.
    is_tiny = len(job.dims) > 1 and job.elements <= math.prod(STRIDED)
    for name in (target.route,) if target.route else ROUTES[-1:] if is_tiny else ROUTES:
        launch = _ROUTERS[name](target, job)
        if launch is not None:
            return name, (launch,)
    return Decline(f"the route {target.route!r} does not suit these strides and addresses")


def _in_halves(target: Target, job: Job) -> Routed | Decline:
    spans = [(size - 1) * max(1, *strides) for size, strides in job.dims]
    dim = spans.index(max(spans))
    size = job.dims[dim].size
    half = ceil_power_of_two(size) // 2  # Keeps the second part as aligned as the first.
    launches: tuple[Launch, ...] = ()
    for start, count in ((half, size - half), (0, half)):
        routed = route(target, job.part(dim, start, count))
        if isinstance(routed, Decline):
            return routed
        launches = routed[1] + launches
    return routed[0], launches


def _aligned(target: Target, job: Job) -> Launch | None:
    accesses = _along_rows(job)
    if accesses is not None:
        has_wide = target.gpu.arch >= WIDE_ACCESS_ARCH
        for access_bytes in (2 * VECTOR_BYTES, VECTOR_BYTES) if has_wide else (VECTOR_BYTES,):
            vector = job.vector(accesses, access_bytes)
            if job.is_aligned(vector, access_bytes):
                return _by_rows("aligned", job, accesses, vector, 0, access_bytes)
    return None


def _peeled(target: Target, job: Job) -> Launch | None:
    accesses = _along_rows(job)
    if accesses is None:
        return None
    vector = job.vector(accesses, VECTOR_BYTES)
    if len(job.dims) == 1:
        return _as_one_row("peeled", job, accesses, 0, _cta_for(job))
    if job.length < (MIN_PEELED_UNITS if _is_dense(job) else 2) * vector and not target.route:
        return None
    return _by_rows("peeled", job, accesses, vector, vector)


def _strided(target: Target, job: Job) -> Launch:
    return _by_rows("strided", job, [Access.ELEMENT] * len(job.tensors), 1, 0)


def _gathered(target: Target, job: Job) -> Launch | None:
    """The outputs are one long row, and so is each input that is laid out like them."""
    if not _is_dense(job):
        return None
    own, *columns = zip(*[dim.strides for dim in job.dims], strict=True)
    accesses = [
        Access.VECTOR if strides == own else Access.GATHERED if any(strides) else Access.ELEMENT
        for strides in columns
    ]
    if Access.GATHERED not in accesses:
        return None
    return _as_one_row("gathered", job, accesses, minor_axes(len(job.dims)), LIGHT)


_ROUTERS = dict(zip(ROUTES, (tiles.launch, _aligned, _peeled, _gathered, _strided), strict=True))


def _along_rows(job: Job) -> list[Access] | None:
    """How each tensor is read, if none has a step."""
    if job.steps[0] != 1 or max(job.steps) != 1:
        return None
    return [BY_STEP[step] for step in job.steps[1:]]


def _is_dense(job: Job) -> bool:
    """Of the outputs."""
    stride = 1
    for size, strides in job.dims:
        if strides[0] != stride:
            return False
        stride *= size
    return True


def _by_rows(
    name: str,
    job: Job,
    accesses: Sequence[Access],
    vector: int,
    peel: int,
    access_bytes: int = VECTOR_BYTES,
) -> Launch:
    units = ceil_div(job.padded_length(peel), vector)
    axes = [Dim(units, tuple([step * vector for step in job.steps])), *job.dims[1:]]
    if name == "strided":
        minor, shape = minor_axes(len(axes)), STRIDED
    else:
        minor = minor_axes(len(axes)) if len(axes) > 1 else 0
        # Two units of several shifted inputs take so many registers that they lose 7%.
        shape = LIGHT if peel and accesses.count(Access.VECTOR) > 1 else _cta_for(job)
    config = Config(
        job.formula, job.with_scalars(accesses), vector, access_bytes, peel, minor, *shape
    )
    count = math.prod([dim.size for dim in axes])
    spec = KernelSpec(f"{job.name}_{name}", ROWS_KERNEL, config)
    grid = ceil_div(count, config.threads * config.units_per_thread)
    return Launch(spec, grid, config.threads, job.params(config, axes, job.length, count))


def _as_one_row(
    name: str, job: Job, accesses: Sequence[Access], minor: int, shape: tuple[int, int]
) -> Launch:
    vector = job.vector(accesses, VECTOR_BYTES)
    config = Config(job.formula, job.with_scalars(accesses), vector, VECTOR_BYTES, 0, minor, *shape)
    count = job.elements // vector if job.elements >= 3 * vector else 0  # Covers the body.
    spec = KernelSpec(f"{job.name}_{name}", FLAT_KERNEL, config)
    grid = 1 + ceil_div(count, config.threads * config.units_per_thread)
    return Launch(spec, grid, config.threads, job.params(config, job.dims, job.elements, count))


def _cta_for(job: Job) -> tuple[int, int]:
    moved = sum([x.itemsize for x in (*job.outputs, *job.tensors)])
    return HEAVY if _cost(job.formula.expression) > moved else LIGHT


@functools.lru_cache(maxsize=1024)
def _cost(expression: Expression) -> int:
    return sum(COSTS.get(node.op, 0) for node in expression.nodes)
