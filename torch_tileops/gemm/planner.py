"""From a product to a route and its launches: repack operands, multiply, merge the splits of K."""

import struct

import torch

from ..runtime.geometry import Gpu, Target, contiguous_strides
from ..runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    Reference,
    TensorMap,
    buffer_address,
    ceil_div,
)
from . import tiling
from .contract import (
    BOX,
    ITEMSIZE,
    MERGE_COLUMNS,
    MERGE_THREADS,
    VECTOR,
    WARP_ROWS,
    Config,
    Epilogue,
    MergeParams,
    Operand,
    Ring,
    Sink,
    WgmmaParams,
    WmmaParams,
    Work,
    ring_offset,
    wgmma_threads,
    wmma_warps,
)
from .problem import Matrix, Problem, round_up
from .tiling import Tiling

ROUTES = ("wmma", "wgmma", "skinny")

HOPPER = 90
MAX_SIDE = 2**31 - 2**16
"""Rows, columns and K are counted in 32 bits, and a pipeline looks a few tiles past the end."""
ONE = struct.unpack("q", struct.pack("d", 1))[0]
"""As a `Float64` parameter."""
MAX_MERGE_SHIFT = 4
"""With 16 lanes on the splits, a warp still reads whole 32-byte sectors."""
SPLITS_PER_LANE = 8
"""One batch of the merge kernel's loads."""


def plan_product(target: Target, problem: Problem) -> Plan | Decline:
    gpu = target.gpu
    out = Buffer(problem.out_shape, contiguous_strides(problem.out_shape), problem.out_dtype)
    if 0 in problem.out_shape:
        return Plan(target.route or "wmma", (out,), ())
    if max(problem.m, problem.n, problem.k) > MAX_SIDE:
        return Decline("a dimension does not fit 31 bits")
    aligned = problem.a.is_aligned and problem.b.is_aligned
    if not target.force:
        return Decline("cuBLAS is as fast")
    use_wgmma = gpu.arch == HOPPER and target.route != "wmma" and problem.k > 0 and aligned
    variant = "vector" if aligned else "scalar"
    tiles = tiling.for_wgmma(gpu, problem) if use_wgmma else tiling.for_wmma(gpu, problem, variant)
    route = "wmma" if not use_wgmma else "wgmma"

    scratch: list[Buffer] = []
    work = _work(problem, tiles)
    final, final_epilogue = sink, epilogue = _sink(problem)
    merges = []
    if work.splits > 1:
        pitch = round_up(problem.n, MERGE_COLUMNS)
        parts = _allocate(scratch, problem.batch * work.splits * problem.m * pitch, torch.float32)
        sink, epilogue = (
            Sink(parts, problem.m, problem.n, pitch, 0, 0, 0, ONE, ONE),
            Epilogue(torch.float32),
        )
        merges = [_merge(problem, route, parts, work.splits, final, final_epilogue)]
    if use_wgmma:
        product = _wgmma(gpu, problem, route, tiles, work, sink, epilogue)
    else:
        product = _wmma(problem, route, tiles, variant, work, sink, epilogue)
    return Plan(route, (out,), (product, *merges), tuple(scratch))


def _allocate(scratch: list[Buffer], elements: int, dtype: torch.dtype) -> Reference:
    scratch.append(Buffer((elements,), (1,), dtype))
    return buffer_address(len(scratch))  # The result is buffer 0.


def _work(problem: Problem, tiles: Tiling) -> Work:
    rows, _, depth = tiles.tile
    tiles_m, tiles_n = ceil_div(problem.m, rows), ceil_div(problem.n, tiles.width)
    length = round_up(ceil_div(problem.k, tiles.splits), depth)
    splits = ceil_div(problem.k, length) if problem.k else 1
    items = problem.batch * splits * tiles_m * tiles_n
    band = min(tiles.band, tiles_m)
    return Work(items, tiles_m, tiles_n, band, tiles.width, splits, length, problem.k)


def _sink(problem: Problem) -> tuple[Sink, Epilogue]:
    plane, addend = (buffer_address(0), problem.m, problem.n, problem.n), problem.addend
    if addend is None:
        return Sink(*plane, 0, 0, 0, ONE, ONE), Epilogue(problem.out_dtype)
    c, row_stride, column_stride, alpha, beta = addend
    factors = [ONE if factor is None else factor.as_float64 for factor in (alpha, beta)]
    is_even = (c.misalignment // c.dtype.itemsize | row_stride | problem.n) % 2 == 0
    access = "bias" if row_stride == 0 else "pairs" if is_even and column_stride == 1 else "scalar"
    sink = Sink(*plane, c.address, row_stride, column_stride, *factors)
    return sink, Epilogue(problem.out_dtype, c.dtype, access)


def _spec(problem: Problem, route: str, kernel: str, config: Config | Epilogue) -> KernelSpec:
    name = f"{problem.name}_{route}" + ("_merge" if kernel == "merge" else "")
    return KernelSpec(name, f"{__package__}.kernel_{kernel}", config)


def _merge(
    problem: Problem, route: str, parts: Reference, splits: int, sink: Sink, epilogue: Epilogue
) -> Launch:
    rows = problem.batch * problem.m
    shift = min(((splits - 1) // SPLITS_PER_LANE).bit_length(), MAX_MERGE_SHIFT)
    grid = ceil_div(rows * ceil_div(problem.n, MERGE_COLUMNS) << shift, MERGE_THREADS)
    spec = _spec(problem, route, "merge", Epilogue(epilogue.out, epilogue.addend))
    return Launch(spec, grid, MERGE_THREADS, MergeParams(parts, splits, rows, shift, sink))


def _wmma(
    problem: Problem,
    route: str,
    tiles: Tiling,
    variant: str,
    work: Work,
    sink: Sink,
    epilogue: Epilogue,
) -> Launch:
    k_major = problem.a.k_major, problem.b.k_major
    epilogue = Epilogue(epilogue.out, epilogue.addend)
    config = Config(problem.dtype, k_major, tiles.tile, epilogue, variant, tiles.stages)
    a, b = [
        Operand(x.address, x.batch_stride, x.line_stride, x.element_stride)
        for x in (problem.a, problem.b)
    ]
    down, across = wmma_warps(config)
    spec = _spec(problem, route, "wmma", config)
    return Launch(spec, work.items, 32 * down * across, WmmaParams(a, b, work, sink))


def _wgmma(
    gpu: Gpu,
    problem: Problem,
    route: str,
    tiles: Tiling,
    work: Work,
    sink: Sink,
    epilogue: Epilogue,
) -> Launch:
    a, b, (rows, columns, depth) = problem.a, problem.b, tiles.tile
    if epilogue.out == torch.float32:
        variant = "scalar" if sink.pitch % 2 else "pairs"
    else:
        is_whole = tiles.width == columns and columns % BOX == 0
        variant = "boxes" if is_whole and sink.pitch % VECTOR == 0 else "shifted"
    variant = tiles.variant or variant
    config = Config(problem.dtype, (a.k_major, b.k_major), tiles.tile, epilogue, variant)

    a_rows = min(rows, round_up(problem.m, 8)) if a.k_major else rows
    b_rows = tiles.width if b.k_major else round_up(columns, BOX)
    line_bytes = BOX * ITEMSIZE
    overhang = max(rows - a_rows - b_rows, columns - b_rows, 0) * line_bytes
    stage_bytes = (a_rows + b_rows) * depth * ITEMSIZE + overhang
    fixed = ring_offset(config)
    stages = min((gpu.shared_bytes - fixed) // stage_bytes, tiles.stages)
    ring = Ring(stages, stage_bytes, a_rows * line_bytes, b_rows * line_bytes)

    maps = [_operand_map(a, a_rows), _operand_map(b, b_rows)]
    if variant == "boxes":
        sizes, pitch = (problem.n, problem.m, problem.batch), sink.pitch * ITEMSIZE
        strides, box = (pitch, problem.m * pitch), (BOX, WARP_ROWS, 1)
        maps.append(TensorMap(sink.out, ITEMSIZE, sizes, strides, box, line_bytes))
    else:
        maps.append(maps[0])
    params = (*maps, WgmmaParams(ring, (a.matrices - 1, b.matrices - 1), work, sink))
    spec, grid = _spec(problem, route, "wgmma", config), min(work.items, gpu.sms)
    return Launch(spec, grid, wgmma_threads(config), params, 1, fixed + stages * stage_bytes)


def _operand_map(x: Matrix, rows: int) -> TensorMap:
    strides = x.line_stride * ITEMSIZE, (x.batch_stride or x.line_stride) * ITEMSIZE
    box = BOX, rows if x.k_major else BOX, 1
    return TensorMap(
        x.address, ITEMSIZE, (x.length, x.lines, x.matrices), strides, box, BOX * ITEMSIZE
    )
