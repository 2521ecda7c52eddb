"""Turns a product and its tiling into launches: the multiplication, and a merge of its splits."""

import dataclasses
import math

import torch

from ..primitives.hardware import WARP
from ..runtime.geometry import Gpu
from ..runtime.plan import KernelSpec, Launch, PlanBuilder, TensorMap, ceil_div
from . import formulas
from .accesses import epilogue_of
from .params import (
    ALONG_K,
    ALONG_M,
    COVER_BYTES,
    ENTRY_BYTES,
    LINE_BYTES,
    MAX_STAGES,
    MERGE_COLUMNS,
    MERGE_LOADS,
    MERGE_THREADS,
    PHASES,
    VECTOR,
    Lines,
    MergeParams,
    Ring,
    Sink,
    Tiling,
    View,
    WgmmaConfig,
    WgmmaParams,
    WmmaConfig,
    WmmaParams,
    Work,
)
from .problem import Matrix, Problem, Site, round_up

BAND = 2048
"""Rows. A wave of large tiles then covers a square, and half as many measured up to 1% slower."""
MIN_STAGES, MIN_BYTES_IN_FLIGHT = 4, 64 * 1024
"""A ring that reaches both in half of shared memory stops there, so the next kernel can start."""
CTA_RESERVE = 512
"""A multiprocessor has 1 KiB more than one CTA may use, and reserves as much for each CTA."""
MAX_MERGE_SHIFT = 4
"""With 16 lanes on the splits, a warp still reads whole 32-byte sectors."""


def multiply(gpu: Gpu, p: Problem, route: str, tiles: Tiling, builder: PlanBuilder) -> list[Launch]:
    name, work, before, merges = f"{p.name}_{route}", _work(p, route, tiles), [], []
    if p.groups:
        entries = work.tiles_m if p.grouping == ALONG_M else p.batch
        work = work._replace(table=builder.scratch(entries * ENTRY_BYTES))
        length, rows = (p.m, tiles.tile.rows) if p.grouping == ALONG_M else (p.k, 0)
        spec = KernelSpec(f"{p.name}_table", f"{__package__}.grouped.kernel_table", None)
        params = p.groups.ends, work.table, p.groups.number, length, rows, entries
        before.append(Launch(spec, 1, WARP, params))
    if work.splits > 1:
        pitch = round_up(p.n, MERGE_COLUMNS)
        size = 4 * p.batch * work.splits * p.m * pitch
        parts = tuple([Site(builder.scratch(size), 0, torch.float32, pitch) for _ in p.bs])
        merges.append(_merge(name, p, parts, work.splits))
        formula = formulas.rounded(torch.float32, len(parts))
        p = p._replace(formula=formula, operands=(), results=parts)
    if route == "wmma":
        return [*before, _wmma(name, p, tiles, work), *merges]
    return [*before, _wgmma(name, gpu, p, tiles, work), *merges]


def _work(p: Problem, route: str, tiles: Tiling) -> Work:
    rows, _, depth = tiles.tile
    tiles_m = ceil_div(p.m, rows << tiles.pairs[0])
    tiles_n = ceil_div(p.n, tiles.width << tiles.pairs[1])
    if p.groups and p.grouping == ALONG_M:  # At most. The rows that no group owns are one more.
        tiles_m = min(p.m // rows + p.groups.number + 1, p.m)
    length = round_up(ceil_div(p.k, tiles.splits), depth)
    splits = ceil_div(p.k, length) if p.k else 1
    last = round_up(p.m, VECTOR), round_up(p.n, VECTOR)
    # TMA is slower to fill lines past an edge than to load them, so ragged tiles move
    # back. What they share is stored twice, with the same bits, which an in-place sum cannot bear.
    if route != "wmma" and not p.is_in_place:
        last = (
            round_up(max(p.m - rows, 0), 1 if p.a.k_major else VECTOR),
            round_up(max(p.n - tiles.width, 0), 2 if p.b.k_major else VECTOR),
        )
    items = p.batch * splits * tiles_m * tiles_n
    band = min(BAND // max(rows, 128) >> tiles.pairs[0], tiles_m)
    band = 1 if p.groups and p.row_tiles(rows) == 1 else band  # Empty tiles then come last.
    along_k = splits, length, p.k
    return Work(items, tiles_m, tiles_n, tiles.pairs, band, tiles.width, *last, *along_k, p.m)


def _sink(p: Problem) -> Sink:
    def view(x: Site) -> View:
        return View(x.address, x.row_stride * x.dtype.itemsize, x.column_stride * x.dtype.itemsize)

    operands = tuple([view(x) if isinstance(x, Site) else x for x in p.operands])
    return Sink(p.m, p.n, operands, tuple(map(view, p.results)))


def _merge(name: str, p: Problem, parts: tuple[Site, ...], splits: int) -> Launch:
    rows = p.batch * p.m
    shift = min(((splits - 1) // MERGE_LOADS).bit_length(), MAX_MERGE_SHIFT)
    grid = ceil_div(rows * ceil_div(p.n, MERGE_COLUMNS) << shift, MERGE_THREADS)
    spec = KernelSpec(f"{name}_merge", f"{__package__}.kernel_merge", epilogue_of(p).singly())
    params = MergeParams(tuple([part.address for part in parts]), splits, rows, shift, _sink(p))
    return Launch(spec, grid, MERGE_THREADS, params)


def _wmma(name: str, p: Problem, tiles: Tiling, work: Work) -> Launch:
    k_major, epilogue = (p.a.k_major, p.b.k_major), epilogue_of(p).singly()
    config = WmmaConfig(
        p.dtype, k_major, tiles.tile, epilogue, not p.is_aligned, tiles.stages, p.grouping
    )
    operands = [
        Lines(x.address, x.end, x.batch_stride, x.line_stride, int(not x.is_aligned))
        for x in (p.a, *p.bs)
    ]
    spec = KernelSpec(name, f"{__package__}.kernel_wmma", config)
    params = WmmaParams(tuple(operands), work, _sink(p))
    return Launch(spec, work.items, WARP * math.prod(config.warps), params)


def _wgmma(name: str, gpu: Gpu, p: Problem, tiles: Tiling, work: Work) -> Launch:
    a, b, (rows, columns, depth), shape = p.a, p.b, tiles.tile, tiles.shape
    # Partial sums have padded rows, so their pairs may run past an odd edge.
    epilogue = epilogue_of(p._replace(n=p.results[0].row_stride) if work.splits > 1 else p)
    config = WgmmaConfig(
        (a.dtype, b.dtype),
        (a.k_major, b.k_major),
        tiles.tile,
        epilogue,
        *shape[3:],
        p.grouping,
        p.promotes,
        not b.is_aligned,
    )

    a_rows = min(rows, p.m) if a.k_major else rows
    b_rows = tiles.width if b.k_major else round_up(columns, config.line)
    # A gate's first B keeps its whole width, since WGMMA reads the two as one.
    b_reach = shape.columns - columns + b_rows
    a_bytes, b_bytes = [round_up(count, 8) * LINE_BYTES for count in (a_rows, b_reach)]
    b_line = COVER_BYTES if config.shifts else LINE_BYTES
    b_bytes = round_up(b_bytes // LINE_BYTES * b_line, 8 * LINE_BYTES)
    overhang = max(rows * LINE_BYTES - a_bytes, shape.columns * LINE_BYTES, b_bytes) - b_bytes
    stage_bytes, fixed = (
        (a_bytes + b_bytes * config.widening) * shape.lines + overhang,
        config.ring_offset,
    )
    b_loaded = b_rows * b_line * len(p.bs) * config.widening
    loaded_bytes = (a_rows * LINE_BYTES + b_loaded) * shape.lines
    stages = (gpu.shared_bytes // 2 - CTA_RESERVE - fixed) // stage_bytes
    is_few = stages < MIN_STAGES or stages * loaded_bytes < MIN_BYTES_IN_FLIGHT
    if is_few or config.trades_registers:
        stages = (gpu.shared_bytes - fixed) // stage_bytes
    cluster = 1 << sum(tiles.pairs)
    clusters = min(work.items, gpu.sms // cluster)
    steps = ceil_div(work.items, clusters) * work.split_length // depth
    stages = min(stages, MAX_STAGES, max(steps, 2))
    ring = Ring(stages, stage_bytes, loaded_bytes, a_bytes, b_bytes)

    map_of = _ragged_map if p.grouping == ALONG_K else _operand_map
    maps = [map_of(a, a_rows, tiles.pairs[1])]
    map_of = _phased_map if config.shifts else map_of
    maps += [map_of(x, b_rows, tiles.pairs[0]) for x in p.bs]
    last_batch, b_stride = (a.matrices - 1, b.matrices - 1), b.line_stride * config.shifts
    params = *maps[:2], maps[-1], WgmmaParams(ring, last_batch, b_stride, work, _sink(p))
    spec = KernelSpec(name, f"{__package__}.kernel_wgmma", config)
    shared_bytes = fixed + stages * stage_bytes
    return Launch(spec, clusters * cluster, config.threads, params, cluster, shared_bytes)


def _operand_map(x: Matrix, rows: int, is_shared: int) -> TensorMap:
    strides = x.line_stride * x.itemsize, (x.batch_stride or x.line_stride) * x.itemsize
    line = LINE_BYTES // x.itemsize
    box = line, (rows if x.k_major else line) >> is_shared, 1
    sizes = x.length, x.lines, x.matrices
    return TensorMap(x.address, x.itemsize, sizes, strides, box, LINE_BYTES)


def _phased_map(x: Matrix, rows: int, is_shared: int) -> TensorMap:
    """See `shifting`."""
    pitch = PHASES * x.line_stride * x.itemsize
    sizes = (PHASES - 1) * x.line_stride + x.length, x.lines // PHASES, x.matrices
    strides, box = (pitch, x.batch_stride * x.itemsize or pitch), COVER_BYTES // x.itemsize
    return TensorMap(x.address, x.itemsize, sizes, strides, (box, rows // PHASES, 1), 0)


def _ragged_map(x: Matrix, rows: int, is_shared: int) -> TensorMap:
    """An MN-major operand, of which a box may be cut short at any line.

    Both outer dimensions step by one line, and the first is only one box long. To get zeros and
    then the `count` lines from `start`, let the box end at `count` in the first, at `start`.
    """
    view, pitch = _operand_map(x, rows, is_shared), x.line_stride * x.itemsize
    sizes = x.length, LINE_BYTES // x.itemsize, x.lines
    return dataclasses.replace(view, sizes=sizes, strides=(pitch, pitch))
