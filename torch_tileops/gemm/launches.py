"""Turns a product and its tiling into launches: the multiplication, and a merge of its splits."""

import math
import struct

import torch

from ..primitives.hardware import WARP
from ..runtime.geometry import Gpu
from ..runtime.plan import (
    KernelSpec,
    Launch,
    PlanBuilder,
    Reference,
    TensorMap,
    ceil_div,
)
from .params import (
    BOX,
    ITEMSIZE,
    MAX_STAGES,
    MERGE_COLUMNS,
    MERGE_LOADS,
    MERGE_THREADS,
    VECTOR,
    WARP_ROWS,
    Config,
    Epilogue,
    Lines,
    MergeParams,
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

ONE = struct.unpack("q", struct.pack("d", 1))[0]
"""As a `Float64` parameter."""
LINE_BYTES = BOX * ITEMSIZE
BAND = 16
"""Tile rows. A wave of large tiles then covers a square, and 8 measured up to 1% slower."""
MIN_STAGES, MIN_BYTES_IN_FLIGHT = 4, 64 * 1024
"""A ring that reaches both in half of shared memory stops there, so the next kernel can start."""
CTA_RESERVE = 512
"""A multiprocessor has 1 KiB more than one CTA may use, and reserves as much for each CTA."""
MAX_MERGE_SHIFT = 4
"""With 16 lanes on the splits, a warp still reads whole 32-byte sectors."""


def multiply(
    gpu: Gpu, problem: Problem, route: str, tiles: Tiling, result: Reference, builder: PlanBuilder
) -> list[Launch]:
    name, work = f"{problem.name}_{route}", _work(problem, route, tiles)
    sink, epilogue = _sink(problem, result)
    merges = []
    if work.splits > 1:
        pitch = round_up(problem.n, MERGE_COLUMNS)
        parts = builder.scratch(4 * problem.batch * work.splits * problem.m * pitch)
        merges.append(_merge(name, problem, parts, work.splits, sink, epilogue))
        sink = Sink(parts, problem.m, problem.n, pitch, 0, 0, 0, ONE, ONE)
        epilogue = Epilogue(torch.float32)
    if route == "wmma":
        return [_wmma(name, problem, tiles, work, sink, epilogue), *merges]
    return [_wgmma(name, gpu, problem, tiles, work, sink, epilogue), *merges]


def _work(p: Problem, route: str, tiles: Tiling) -> Work:
    rows, _, depth = tiles.tile
    tiles_m, tiles_n = ceil_div(p.m, rows), ceil_div(p.n, tiles.width)
    length = round_up(ceil_div(p.k, tiles.splits), depth)
    splits = ceil_div(p.k, length) if p.k else 1
    last = p.m, p.n
    # TMA is slower to fill lines past an edge than to load them, so ragged tiles move
    # back. What they share is stored twice, with the same bits, which an in-place sum cannot bear.
    if route != "wmma" and (p.out is None or p.addend is None):
        last = (
            round_up(max(p.m - rows, 0), 1 if p.a.k_major else VECTOR),
            round_up(max(p.n - tiles.width, 0), 2 if p.b.k_major else VECTOR),
        )
    items, band = p.batch * splits * tiles_m * tiles_n, min(BAND, tiles_m)
    return Work(items, tiles_m, tiles_n, band, tiles.width, *last, splits, length, p.k)


def _sink(problem: Problem, result: Reference) -> tuple[Sink, Epilogue]:
    plane, addend = (result, problem.m, problem.n, problem.pitch), problem.addend
    if addend is None:
        return Sink(*plane, 0, 0, 0, ONE, ONE), Epilogue(problem.out_dtype)
    c, row_stride, column_stride, alpha, beta = addend
    factors = [ONE if factor is None else factor.as_float64 for factor in (alpha, beta)]
    if problem.k == 0:
        factors[0] = 0  # Eager ignores alpha here, even an infinite one.
    is_even = (c.misalignment // c.dtype.itemsize | row_stride | problem.n) % 2 == 0
    access = "bias" if row_stride == 0 else "pairs" if is_even and column_stride == 1 else "scalar"
    sink = Sink(*plane, c.address, row_stride, column_stride, *factors)
    return sink, Epilogue(problem.out_dtype, c.dtype, access)


def _merge(
    name: str, problem: Problem, parts: Reference, splits: int, sink: Sink, epilogue: Epilogue
) -> Launch:
    rows = problem.batch * problem.m
    shift = min(((splits - 1) // MERGE_LOADS).bit_length(), MAX_MERGE_SHIFT)
    grid = ceil_div(rows * ceil_div(problem.n, MERGE_COLUMNS) << shift, MERGE_THREADS)
    config = Epilogue(epilogue.out, epilogue.addend)
    spec = KernelSpec(f"{name}_merge", f"{__package__}.kernel_merge", config)
    return Launch(spec, grid, MERGE_THREADS, MergeParams(parts, splits, rows, shift, sink))


def _wmma(
    name: str, problem: Problem, tiles: Tiling, work: Work, sink: Sink, epilogue: Epilogue
) -> Launch:
    k_major, epilogue = (problem.a.k_major, problem.b.k_major), Epilogue(*epilogue[:2])
    variant = "aligned" if problem.is_aligned else "shifted"
    config = Config(problem.dtype, k_major, tiles.tile, epilogue, variant, tiles.stages)
    a, b = [
        Lines(x.address, x.end, x.batch_stride, x.line_stride, int(not x.is_aligned))
        for x in (problem.a, problem.b)
    ]
    down, across = wmma_warps(config)
    spec = KernelSpec(name, f"{__package__}.kernel_wmma", config)
    return Launch(spec, work.items, WARP * down * across, WmmaParams(a, b, work, sink))


def _wgmma(
    name: str, gpu: Gpu, problem: Problem, tiles: Tiling, work: Work, sink: Sink, epilogue: Epilogue
) -> Launch:
    a, b, (rows, columns, depth) = problem.a, problem.b, tiles.tile
    start = problem.out.misalignment // epilogue.out.itemsize if problem.out else 0
    alignment = math.gcd(start, sink.pitch, sink.n)
    if epilogue.out == torch.float32:
        variant = "pairs" if work.splits > 1 or alignment % 2 == 0 else "scalar"
    else:
        is_whole = tiles.width == columns and columns % BOX == 0
        variant = "boxes" if is_whole and alignment % VECTOR == 0 else "shifted"
    k_major = a.k_major, b.k_major
    config = Config(problem.dtype, k_major, tiles.tile, epilogue, variant)

    a_rows = min(rows, problem.m) if a.k_major else rows
    b_rows = tiles.width if b.k_major else columns
    a_bytes, b_bytes = [round_up(count, 8) * LINE_BYTES for count in (a_rows, b_rows)]
    overhang = max(rows * LINE_BYTES - a_bytes, columns * LINE_BYTES, b_bytes) - b_bytes
    stage_bytes, fixed = (a_bytes + b_bytes) * (depth // BOX) + overhang, ring_offset(config)
    loaded_bytes = (a_rows + b_rows) * depth * ITEMSIZE
    stages = (gpu.shared_bytes // 2 - CTA_RESERVE - fixed) // stage_bytes
    if stages < MIN_STAGES or stages * loaded_bytes < MIN_BYTES_IN_FLIGHT:
        stages = (gpu.shared_bytes - fixed) // stage_bytes
    grid = min(work.items, gpu.sms)
    steps = ceil_div(work.items, grid) * work.split_length // depth
    stages = min(stages, MAX_STAGES, max(steps, 2))
    ring = Ring(stages, stage_bytes, loaded_bytes, a_bytes, b_bytes)

    maps = [_operand_map(a, a_rows), _operand_map(b, b_rows)]
    maps.append(_result_map(sink, problem.batch) if variant == "boxes" else maps[0])
    params = (*maps, WgmmaParams(ring, (a.matrices - 1, b.matrices - 1), work, sink))
    spec = KernelSpec(name, f"{__package__}.kernel_wgmma", config)
    shared_bytes = fixed + stages * stage_bytes
    return Launch(spec, grid, wgmma_threads(config), params, shared_bytes=shared_bytes)


def _operand_map(x: Matrix, rows: int) -> TensorMap:
    strides = x.line_stride * ITEMSIZE, (x.batch_stride or x.line_stride) * ITEMSIZE
    sizes, box = (x.length, x.lines, x.matrices), (BOX, rows if x.k_major else BOX, 1)
    return TensorMap(x.address, ITEMSIZE, sizes, strides, box, LINE_BYTES)


def _result_map(sink: Sink, batch: int) -> TensorMap:
    sizes, strides = (
        (sink.n, sink.m, batch),
        (sink.pitch * ITEMSIZE, sink.m * sink.pitch * ITEMSIZE),
    )
    return TensorMap(sink.out, ITEMSIZE, sizes, strides, (BOX, WARP_ROWS, 1), LINE_BYTES)
