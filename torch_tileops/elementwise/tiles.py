"""Plans the transposing route: which inputs are staged, and the size of a tile."""

import math
from collections.abc import Sequence

from ..primitives.hardware import VECTOR_BYTES
from ..runtime.dims import Dim
from ..runtime.geometry import Target
from ..runtime.plan import KernelSpec, Launch, ceil_div
from .params import Access, Config, Tile
from .problem import BY_STEP, Problem, minor_axes

KERNEL = f"{__package__}.kernel_transpose"

# Units along a row, chunks along a staged line, and threads. Neither of the first two may go below
# eight, which is what spreads a warp over all banks.
LARGE = 16, 16, 512
"""256 bytes in both directions: 2 to 4% faster on an H100 than 128, and 512 gain nothing."""
SMALL = 8, 8, 128
"""For matrices that would leave most of a large tile empty, or shared memory too full."""
MAX_LARGE_BYTES = 64 * 1024
"""Leaves room for three CTAs on a multiprocessor of an H100."""
MIN_LARGE_FILL, MIN_SMALL_FILL = 0.5, 0.125
"""The share of the tiles that holds elements. Below the second, gathering is faster."""
MIN_LENGTH = 16
"""Shorter rows of the outputs are gathered faster: three times so for rows of 8."""
SECTOR_UNITS = 2
"""Tiles meet at whole 32-byte sectors of the outputs. Writing halves of one costs up to 20%."""
RESIDENT_THREADS = 1536
"""For each multiprocessor. A copy or a cast fits the 40 registers that this leaves."""


def launch(target: Target, problem: Problem) -> Launch | None:
    """Suits inputs with a step along the outputs' rows, if all run along one other dimension."""
    staged = [column for column, step in enumerate(problem.steps) if step > 1]
    if problem.steps[0] != 1 or not staged or (problem.length < MIN_LENGTH and not target.route):
        return None
    across = _crossing(problem, staged)
    if across is None:
        return None

    rows, strides = problem.dims[across]
    accesses = [BY_STEP.get(step, Access.STAGED) for step in problem.steps[1:]]
    sizes = [problem.tensors[column - 1].itemsize for column in staged]
    vector = min(problem.vector(accesses, VECTOR_BYTES), VECTOR_BYTES // max(sizes))
    peel = 0 if _is_aligned(problem, vector, staged, across) else SECTOR_UNITS * vector
    length = problem.padded_length(peel)

    for (units, chunks, threads), fill, room in (
        (LARGE, MIN_LARGE_FILL, MAX_LARGE_BYTES),
        (SMALL, 0 if target.route else MIN_SMALL_FILL, target.gpu.shared_bytes),
    ):
        width, height = units * vector, chunks * VECTOR_BYTES // min(sizes)
        along, down = ceil_div(length, width), ceil_div(rows, height)
        is_full = problem.length * rows >= fill * along * width * down * height
        if is_full and _shared_bytes(width + peel, height, sizes) <= room:
            threads = min(threads, units * height)
            break
    else:
        return None

    axes = [
        # The last tile may start past the end of a staged input, so the kernel adds that offset.
        Dim(along, tuple([width if step == 1 else 0 for step in problem.steps])),
        Dim(down, tuple([stride * min(height, rows - 1) for stride in strides])),
        *problem.dims[1:across],
        *problem.dims[across + 1 :],
    ]
    if len(axes) == 2:  # The kernel reads both digits, and the outermost axis gives none.
        axes.append(Dim(1, strides))
    is_copy = len(problem.formula.types) <= 2
    config = Config(
        problem.formula,
        problem.with_scalars(accesses),
        vector,
        VECTOR_BYTES,
        peel,
        minor_axes(len(axes)),
        threads,
        units * height // threads,
        RESIDENT_THREADS // threads if is_copy else 1,
        Tile(units, height),
    )
    cross = [
        step if step > 1 else stride for step, stride in zip(problem.steps, strides, strict=True)
    ]
    spec = KernelSpec(f"{problem.name}_transpose", KERNEL, config)
    grid = math.prod([axis.size for axis in axes])
    return Launch(
        spec, grid, threads, problem.params(config, axes, problem.length, rows, tuple(cross))
    )


def _crossing(problem: Problem, staged: Sequence[int]) -> int | None:
    for i, (_, strides) in enumerate(problem.dims):
        if strides[staged[0]] == 1 and all(strides[column] == 1 for column in staged):
            return i
    return None


def _is_aligned(problem: Problem, vector: int, staged: Sequence[int], across: int) -> bool:
    for column in staged:
        line = problem.dims[across].size * problem.tensors[column - 1].itemsize
        if math.gcd(line, problem.row_alignment(column, across)) < VECTOR_BYTES:
            return False
    sector = SECTOR_UNITS * vector * problem.outputs[0].itemsize
    return problem.row_alignment(0) >= min(sector, 32) and problem.is_aligned(vector, VECTOR_BYTES)


def _shared_bytes(lines: int, height: int, itemsizes: Sequence[int]) -> int:
    """At most: a line has up to two chunks of padding."""
    return lines * (height * sum(itemsizes) + 2 * VECTOR_BYTES * len(itemsizes))
