"""A tiled, pipelined product on `wmma` instructions, for sm_80 and later and for any alignment."""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from ..primitives import async_copy, wmma
from ..primitives.arithmetic import divide_unsigned, select
from ..primitives.convert import ELEMENT_TYPES
from ..primitives.hardware import WARP
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..primitives.wmma import SIDE, Fragment
from ..runtime.compiler import Program
from . import scheduler, wmma_streams
from .epilogue import Cell, finish_cells, sink_types
from .params import Lines, Sink, WmmaConfig, WmmaParams

SLAB_PADDING = 8
"""After each row of f32 sums, which lanes store two at a time: it keeps four rows apart."""
CELLS_IN_FLIGHT = 8
"""Results whose operands a lane loads before it stores the first."""


class Setup(NamedTuple):
    config: WmmaConfig
    arch: int


@cute.kernel
def wmma_kernel(p: WmmaParams, setup: Constexpr) -> None:
    """A CTA computes one item, and each warp a block of its tile, as a grid of fragments.

    Tiles are copied `stages - 1` steps ahead of their use, and fragments are loaded one ahead.
    """
    config = setup.config
    depth, slices, stages = config.tile.depth, config.tile.depth // SIDE, config.stages
    smem = cutlass.memory.SmemAllocator()
    ring = smem.allocate_array(
        ELEMENT_TYPES[config.dtype],
        stages * config.stage_elements,
        byte_alignment=128,
    )
    if const_expr(config.grouping):
        follow_previous_kernel(setup.arch)
    item = scheduler.locate(p.work, cute.arch.block_idx()[0], config)
    streams = _streams(config, p, item, ring)
    warp = cute.arch.warp_idx()
    down, across = divide_unsigned(warp, config.warps[1])
    corner = (down * _warp_extent(config, 0), across * _warp_extent(config, 1))

    follow_previous_kernel(setup.arch)
    for ahead in cutlass.range_constexpr(stages - 1):
        wmma_streams.fetch(
            config, streams, item.k_start + ahead * depth, item.k_stop, Int32(ahead), 0, 1
        )
    wmma_streams.await_stage(config, streams, Int32(0))
    fragments = _load_fragments(config, ring, corner, Int32(0), 0)

    sums = [wmma.zeros() for _ in range(len(fragments[0]) * len(fragments[1]))]
    stage, free = Int32(0), Int32(stages - 1)
    for k in range(item.k_start + (stages - 1) * depth, item.k_stop + (stages - 1) * depth, depth):
        for index in cutlass.range_constexpr(slices):
            if const_expr(index == slices - 1):
                stage, free = select(stage == stages - 1, Int32(0), stage + 1), stage
                wmma_streams.await_stage(config, streams, stage)
            following = _load_fragments(config, ring, corner, stage, (index + 1) % slices)
            if const_expr(index < slices - 1):
                wmma_streams.fetch(config, streams, k, item.k_stop, free, index, slices - 1)
            sums = _multiply(config, fragments, sums)
            fragments = following

    async_copy.wait_for_vectors(0)
    cute.arch.sync_threads()
    slab = cute.recast_ptr(ring, dtype=Float32) + warp * SIDE * _slab_pitch(config)
    row, column, count = item.row + corner[0], item.column + corner[1], len(fragments[1])
    for i in cutlass.range_constexpr(len(sums) // count):
        strip = sums[i * count : (i + 1) * count]
        _store_strip(config, p.sink, slab, strip, item, row + i * SIDE, column)


def _streams(config: WmmaConfig, p: WmmaParams, item: scheduler.Item, ring: Any) -> list[Any]:
    spans = (item.row, item.row_stop), (item.column, p.sink.n)
    return [
        wmma_streams.stream_of(config, i, p.operands[i], item, *spans[operand], ring)
        for i, operand in enumerate(config.operands)
    ]


def _warp_extent(config: WmmaConfig, operand: int) -> int:
    return config.tile[operand] // config.warps[operand]


def _slab_pitch(config: WmmaConfig) -> int:
    return config.epilogue.products * _warp_extent(config, 1) + SLAB_PADDING


def _layouts(config: WmmaConfig) -> tuple[str, str]:
    return "row" if config.k_major[0] else "col", "col" if config.k_major[1] else "row"


def _load_fragments(
    config: WmmaConfig, ring: Any, corner: tuple[Value, Value], stage: Value, index: int
) -> list[list[Fragment]]:
    """A warp's fragments of A and of each B, for the `index`-th 16 steps of K in a stage."""
    both: list[list[Fragment]] = [[], []]
    for position, operand in enumerate(config.operands):
        load, pitch = (wmma.load_a, wmma.load_b)[operand], config.pitch(operand)
        row_stride, k_stride = (pitch, 1) if config.k_major[operand] else (1, pitch)
        first = ring + (stage * config.stage_elements + corner[operand] * row_stride)
        first += config.start(position) + index * SIDE * k_stride
        rows, layout = range(0, _warp_extent(config, operand), SIDE), _layouts(config)[operand]
        both[operand] += [load(first + row * row_stride, pitch, layout) for row in rows]
    return both


def _multiply(
    config: WmmaConfig, fragments: list[list[Fragment]], sums: list[Fragment]
) -> list[Fragment]:
    pairs = [(a, b) for a in fragments[0] for b in fragments[1]]
    options = (*_layouts(config), ELEMENT_TYPES[config.dtype])
    return [wmma.mma(a, b, c, *options) for (a, b), c in zip(pairs, sums, strict=True)]


@cute.jit
def _store_strip(
    config: Constexpr,
    sink: Sink,
    slab: Any,
    strip: list[Fragment],
    item: scheduler.Item,
    row: Int32,
    column: Int32,
) -> None:
    """A row of fragments passes through shared memory, which tells where each element belongs."""
    width, pitch = _warp_extent(config, 1), _slab_pitch(config)
    for i in cutlass.range_constexpr(len(strip)):
        wmma.store_d(slab + i * SIDE, strip[i], pitch, "row")
    cute.arch.sync_warp()
    filled = cutlass.min(item.row_stop - row, SIDE) * width
    for start in range(cute.arch.lane_idx(), filled, CELLS_IN_FLIGHT * WARP):
        _finish(config, sink, slab, start, item, row, column)
    cute.arch.sync_warp()


def _finish(
    config: WmmaConfig, sink: Sink, slab: Any, start: Value, item: Any, row: Value, column: Value
) -> None:
    width, pitch = _warp_extent(config, 1), _slab_pitch(config)
    places = [divide_unsigned(start + i * WARP, width) for i in range(CELLS_IN_FLIGHT)]
    line, rows, columns = Int64(item.plane) * sink.m + row, item.row_stop - row, sink.n - column
    cells = [Cell(line + i, column + j, (i < rows) & (j < columns), item.group) for i, j in places]
    products = range(config.epilogue.products)
    sums = [[slab[i * pitch + product * width + j] for i, j in places] for product in products]
    finish_cells(config.epilogue, sink, cells, sums)


def program(config: WmmaConfig, arch: int) -> Program:
    lines = [Lines(Int64(0), Int64(0), Int64(0), Int64(0), Int32(0)) for _ in config.operands]
    params = WmmaParams(tuple(lines), scheduler.work_types(), sink_types(config.epilogue))
    return Program(wmma_kernel, params, Setup(config, arch), math.prod(config.warps) * WARP)
