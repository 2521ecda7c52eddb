"""Turns a formula and its operands' places in memory into launches. Copies use this too."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runtime.geometry import Gpu, Target
from ..runtime.plan import Decline, KernelSpec, Launch, Reference, ceil_div, ceil_power_of_two
from .contract import CHUNK_BYTES, MAX_THREADS, Access, Axis, Config, Formula, Params, Tile
from .layout import Dim

ROUTES = ("transpose", "aligned", "peeled", "strided")
ROWS_KERNEL, TRANSPOSE_KERNEL = f"{__package__}.kernel_rows", f"{__package__}.kernel_transpose"

MAX_ELEMENTS = 2**31 - 2**16
"""In one launch, so that the numbers of units and elements fit 32 bits. Offsets have 64."""
THREADS = MAX_THREADS
HEAVY_THREADS = 128
MIN_THREADS = 128
CTAS_PER_SM = 4
LIGHT_UNITS, HEAVY_UNITS = 1, 2
HEAVY = ("sin", "cos", "gelu", "gelu_backward", "pow", "div_floor", "remainder")
STRIDED_UNITS = 4
NARROWEST_BYTES = 8
MIN_PEELED_UNITS = 2
TILE_UNITS = 16
TILE_ROW_BYTES = 256
TILE_BYTES = 32 * 1024
TILE_THREADS = 256
TILE_PEEL = 2
TILE_RESIDENT = 1536
MIN_TILE_FILL = 0.2


class Operand(NamedTuple):
    address: Reference
    itemsize: int
    misalignment: int

    def advanced(self, elements: int) -> "Operand":
        offset = elements * self.itemsize
        return Operand(self.address + offset, self.itemsize, (self.misalignment + offset) % 32)


class Job(NamedTuple):
    """A formula over a space that is not empty."""

    name: str
    formula: Formula
    dims: list[Dim]
    outputs: Sequence[Operand]
    inputs: Sequence[Operand | Reference]
    """A bare `Reference` is a scalar."""

    @property
    def tensors(self) -> list[Operand]:
        return [operand for operand in self.inputs if isinstance(operand, Operand)]


Routed = tuple[str, tuple[Launch, ...]]


def route(target: Target, job: Job) -> Routed | Decline:
    """The first route that suits the job, unless the target names one."""
    if math.prod([dim.size for dim in job.dims]) > MAX_ELEMENTS:
        return _in_halves(target, job)
    for name in (target.route,) if target.route else ROUTES:
        launch = _ROUTERS[name](target, job)
        if launch is not None:
            return name, (launch,)
    return Decline(f"the route {target.route!r} does not suit these strides and addresses")


def _in_halves(target: Target, job: Job) -> Routed | Decline:
    longest = max(range(len(job.dims)), key=lambda i: (job.dims[i].size, i))
    size, strides = job.dims[longest]
    half = ceil_power_of_two(size) // 2  # Keeps the second part as aligned as the first.
    launches: tuple[Launch, ...] = ()
    for start, count in ((0, half), (half, size - half)):
        dims = [*job.dims[:longest], Dim(count, strides), *job.dims[longest + 1 :]]
        steps = iter(strides[1:])
        outputs = [output.advanced(start * strides[0]) for output in job.outputs]
        inputs = [x.advanced(start * next(steps)) if type(x) is Operand else x for x in job.inputs]
        routed = route(target, job._replace(dims=dims, outputs=outputs, inputs=inputs))
        if isinstance(routed, Decline):
            return routed
        launches += routed[1]
    return routed[0], launches


def _aligned(target: Target, job: Job) -> Launch | None:
    if _is_along_rows(job):
        for access_bytes in (32, CHUNK_BYTES) if target.gpu.arch >= 100 else (CHUNK_BYTES,):
            vector = _vector(job, access_bytes)
            if job.dims[0].size % vector == 0 and _is_aligned(job, vector, access_bytes):
                return _along_rows(target.gpu, "aligned", job, vector, access_bytes, 0)
    return None


def _peeled(target: Target, job: Job) -> Launch | None:
    vector = _vector(job, CHUNK_BYTES)
    is_short = len(job.dims) > 1 and job.dims[0].size < MIN_PEELED_UNITS * vector
    if not _is_along_rows(job) or (is_short and not target.route):
        return None
    return _along_rows(target.gpu, "peeled", job, vector, CHUNK_BYTES, vector)


def _strided(target: Target, job: Job) -> Launch:
    return _along_rows(target.gpu, "strided", job, 1, CHUNK_BYTES, 0)


def _is_along_rows(job: Job) -> bool:
    steps = job.dims[0].strides
    return steps[0] == 1 and max(steps) == 1


def _vector(job: Job, access_bytes: int) -> int:
    """One access of the widest operand. Inputs may take two, to spare outputs narrow stores."""
    stored = max([output.itemsize for output in job.outputs])
    steps = job.dims[0].strides[1:]
    loaded = [x.itemsize for x, step in zip(job.tensors, steps, strict=True) if step == 1]
    vector = access_bytes // max([stored, *loaded])
    return 2 * vector if vector * stored < NARROWEST_BYTES else vector


def _is_aligned(job: Job, vector: int, access_bytes: int) -> bool:
    """Whether every row of every operand that is read along rows starts at a whole access."""
    for operand, column in _columns(job):
        width = min(vector * operand.itemsize, access_bytes)
        if job.dims[0].strides[column] == 1 and _row_alignment(job, operand, column, 0) % width:
            return False
    return True


def _columns(job: Job) -> list[tuple[Operand, int]]:
    """Each tensor, with its place in a dimension's strides."""
    return [(x, 0) for x in job.outputs] + [(x, i) for i, x in enumerate(job.tensors, 1)]


def _row_alignment(job: Job, operand: Operand, column: int, along: int) -> int:
    """The bytes that divide the address of every row, where rows run along dimension `along`."""
    strides = [dim.strides[column] for i, dim in enumerate(job.dims) if i != along]
    return math.gcd(32, operand.misalignment, operand.itemsize * math.gcd(*strides))


def _padded_length(job: Job, peel: int) -> int:
    """A row's length, plus the most by which its first unit starts ahead of it."""
    output = job.outputs[0]
    step = _row_alignment(job, output, 0, 0) // output.itemsize
    return job.dims[0].size + max(peel - step, 0)


def _along_rows(gpu: Gpu, name: str, job: Job, vector: int, access_bytes: int, peel: int) -> Launch:
    steps = job.dims[0].strides
    kinds = [Access.VECTOR if step and vector > 1 else Access.ELEMENT for step in steps[1:]]
    row = Dim(ceil_div(_padded_length(job, peel), vector), tuple([s * vector for s in steps]))
    axes = [row, *job.dims[1:]]
    count = math.prod([axis.size for axis in axes])

    is_heavy = any(node.op in HEAVY for node in job.formula.expression.nodes)
    units = STRIDED_UNITS if name == "strided" else HEAVY_UNITS if is_heavy else LIGHT_UNITS
    minor_axes = _minor_axes(axes) if len(axes) > 1 or name == "strided" else 0
    config = Config(
        job.formula, _accesses(job, kinds), vector, access_bytes, peel, minor_axes, units
    )
    spec = KernelSpec(f"{job.name}_{name}", ROWS_KERNEL, config)
    share = ceil_power_of_two(count // (units * CTAS_PER_SM * gpu.sms))
    threads = min(max(share, MIN_THREADS), HEAVY_THREADS if is_heavy else THREADS)
    params = _params(job, config, axes, (), count)
    return Launch(spec, ceil_div(count, threads * units), threads, params)


def _transpose(target: Target, job: Job) -> Launch | None:
    length, steps = job.dims[0]
    staged = [column for column, step in enumerate(steps) if step > 1]
    if steps[0] != 1 or not staged:
        return None
    for across, (rows, strides) in enumerate(job.dims):  # noqa: B007
        if all(strides[column] == 1 for column in staged):
            break
    else:
        return None

    tensors = job.tensors
    sizes = [tensors[column - 1].itemsize for column in staged]
    vector = min(_vector(job, CHUNK_BYTES), CHUNK_BYTES // max(sizes))
    tile = _tile(vector, sizes, len(job.formula.types) <= 2)
    width = tile.units * vector
    is_aligned = (
        length % vector == 0
        and _is_aligned(job, vector, CHUNK_BYTES)
        and all(
            math.gcd(rows * size, _row_alignment(job, tensors[column - 1], column, across))
            >= CHUNK_BYTES
            for column, size in zip(staged, sizes, strict=True)
        )
    )
    peel = 0 if is_aligned else TILE_PEEL * vector
    along, down = ceil_div(_padded_length(job, peel), width), ceil_div(rows, tile.rows)
    is_sparse = length * rows < MIN_TILE_FILL * along * width * down * tile.rows
    shared_bytes = (width + peel) * (tile.rows + CHUNK_BYTES) * sum(sizes)
    if (is_sparse and not target.route) or shared_bytes > target.gpu.shared_bytes:
        return None

    axes = [
        Dim(along, tuple([step * width for step in steps])),
        Dim(down, tuple([stride * tile.rows for stride in strides])),
        *[dim for i, dim in enumerate(job.dims) if i not in (0, across)],
    ]
    kinds = [(Access.ELEMENT, Access.VECTOR, Access.STAGED)[min(step, 2)] for step in steps[1:]]
    units = tile.units * tile.rows // tile.threads
    accesses = _accesses(job, kinds)
    config = Config(
        job.formula, accesses, vector, CHUNK_BYTES, peel, _minor_axes(axes), units, tile
    )
    cross = [step if step > 1 else stride for step, stride in zip(steps, strides, strict=True)]
    params = _params(job, config, axes, tuple(cross), rows)
    spec = KernelSpec(f"{job.name}_transpose", TRANSPOSE_KERNEL, config)
    return Launch(spec, math.prod([axis.size for axis in axes]), tile.threads, params)


def _tile(vector: int, itemsizes: Sequence[int], is_copy: bool) -> Tile:
    """Neither side goes below eight chunks, which is what spreads a warp over all banks."""
    units, rows = TILE_UNITS, TILE_ROW_BYTES // min(itemsizes)
    if units * vector * rows * sum(itemsizes) > TILE_BYTES:
        rows = max(rows // 2, 8 * CHUNK_BYTES // min(itemsizes))
    if units * vector * rows * sum(itemsizes) > TILE_BYTES:
        units = max(units // 2, 8)
    threads = min(TILE_THREADS, units * rows)
    return Tile(units, rows, threads, TILE_RESIDENT // threads if is_copy else 1)


_ROUTERS = dict(zip(ROUTES, (_transpose, _aligned, _peeled, _strided), strict=True))


def _minor_axes(axes: Sequence[Dim]) -> int:
    """Few counts, so that few kernels serve every rank."""
    return max(ceil_power_of_two(len(axes)), 4) - 1


def _accesses(job: Job, of_tensors: Sequence[Access]) -> tuple[Access, ...]:
    kinds = iter(of_tensors)
    return tuple([next(kinds) if type(x) is Operand else Access.SCALAR for x in job.inputs])


def _params(
    job: Job, config: Config, axes: Sequence[Dim], cross: tuple[int, ...], count: int
) -> Params:
    still = (0,) * len(axes[0].strides)
    major = axes[config.minor_axes].strides if len(axes) > config.minor_axes else still
    minor = [_axis(*axis) for axis in axes[: config.minor_axes]]
    minor += [_axis(1, still)] * (config.minor_axes - len(minor))
    extents: list[Any] = []
    if config.peel:
        for column, tensor in enumerate(job.tensors, 1):
            last = sum([(dim.size - 1) * dim.strides[column] for dim in job.dims])
            extents.append((last + 1) * tensor.itemsize)
    return Params(
        tuple([output.address for output in job.outputs]),
        tuple([x.address if isinstance(x, Operand) else x for x in job.inputs]),
        tuple(extents),
        tuple(minor),
        major,
        cross,
        job.dims[0].size,
        count,
    )


def _axis(size: int, strides: tuple[int, ...]) -> Axis:
    """The multiplier is exact for numbers below 2^31. It has 32 bits, and is passed as signed."""
    shift = 31 + (size - 1).bit_length()
    return Axis(size, ceil_div(1 << shift, size) - 2**32, shift, strides)
