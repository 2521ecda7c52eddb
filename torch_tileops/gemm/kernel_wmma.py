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
from . import items, wmma_streams
from .params import (
    Config,
    Lines,
    Sink,
    WmmaParams,
    wmma_pitch,
    wmma_warps,
)

SLAB_PADDING = 8
"""After each row of f32 sums, which lanes store two at a time: it keeps four rows apart."""
CELLS_IN_FLIGHT = 8
"""Results whose addends a lane loads before it stores the first."""


class Setup(NamedTuple):
    config: Config
    arch: int


@cute.kernel
def wmma_kernel(p: WmmaParams, setup: Constexpr) -> None:
    """A CTA computes one item, and each warp a block of its tile, as a grid of fragments.

    Tiles are copied `stages - 1` steps ahead of their use, and fragments are loaded one ahead.
    """
    config = setup.config
    depth, slices, stages = config.tile[2], config.tile[2] // SIDE, config.stages
    smem = cutlass.memory.SmemAllocator()
    ring = smem.allocate_array(
        ELEMENT_TYPES[config.dtype],
        stages * wmma_streams.stage_elements(config),
        byte_alignment=128,
    )
    item = items.locate(p.work, cute.arch.block_idx()[0], config)
    streams = [
        wmma_streams.stream_of(config, 0, p.a, item.batch, item.row, p.sink.m, ring),
        wmma_streams.stream_of(config, 1, p.b, item.batch, item.column, p.sink.n, ring),
    ]
    warp = cute.arch.warp_idx()
    down, across = divide_unsigned(warp, wmma_warps(config)[1])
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
    row, column = item.row + corner[0], item.column + corner[1]
    count = _warp_extent(config, 1) // SIDE
    for i in cutlass.range_constexpr(len(sums) // count):
        strip = sums[i * count : (i + 1) * count]
        _store_strip(config, p.sink, slab, strip, item.plane, row + i * SIDE, column)


def _warp_extent(config: Config, operand: int) -> int:
    return config.tile[operand] // wmma_warps(config)[operand]


def _slab_pitch(config: Config) -> int:
    return _warp_extent(config, 1) + SLAB_PADDING


def _layouts(config: Config) -> tuple[str, str]:
    return "row" if config.k_major[0] else "col", "col" if config.k_major[1] else "row"


def _load_fragments(
    config: Config, ring: Any, corner: tuple[Value, Value], stage: Value, index: int
) -> list[list[Fragment]]:
    """A warp's fragments of A and of B, for the `index`-th 16 steps of K in a stage."""
    both = []
    for operand, load in enumerate((wmma.load_a, wmma.load_b)):
        pitch = wmma_pitch(config, operand)
        row_stride, k_stride = (pitch, 1) if config.k_major[operand] else (1, pitch)
        first = ring + (stage * wmma_streams.stage_elements(config) + corner[operand] * row_stride)
        first += operand * wmma_streams.tile_elements(config, 0) + index * SIDE * k_stride
        rows, layout = range(0, _warp_extent(config, operand), SIDE), _layouts(config)[operand]
        both.append([load(first + row * row_stride, pitch, layout) for row in rows])
    return both


def _multiply(
    config: Config, fragments: list[list[Fragment]], sums: list[Fragment]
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
    plane: Int32,
    row: Int32,
    column: Int32,
) -> None:
    """A row of fragments passes through shared memory, which tells where each element belongs."""
    width, pitch = _warp_extent(config, 1), _slab_pitch(config)
    for i in cutlass.range_constexpr(len(strip)):
        wmma.store_d(slab + i * SIDE, strip[i], pitch, "row")
    cute.arch.sync_warp()
    filled = cutlass.min(sink.m - row, SIDE) * width
    for start in range(cute.arch.lane_idx(), filled, CELLS_IN_FLIGHT * WARP):
        cells, sums = [], []
        for i in cutlass.range_constexpr(CELLS_IN_FLIGHT):
            down, across = divide_unsigned(start + i * WARP, width)
            inside = (row + down < sink.m) & (column + across < sink.n)
            cells.append(items.Cell(row + down, column + across, inside))
            sums.append(slab[down * pitch + across])
        items.emit(sink, config.epilogue, plane, cells, sums)
    cute.arch.sync_warp()


def program(config: Config, arch: int) -> Program:
    a, b = (Lines(Int64(0), Int64(0), Int64(0), Int64(0), Int32(0)) for _ in range(2))
    params = WmmaParams(a, b, items.work_types(), items.sink_types())
    return Program(wmma_kernel, params, Setup(config, arch), math.prod(wmma_warps(config)) * WARP)
