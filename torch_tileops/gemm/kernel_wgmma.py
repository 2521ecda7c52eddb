"""A persistent, warp-specialised product on TMA and WGMMA, for sm_90."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.experimental import primitives as prims
from cutlass.experimental.cuda import TensorMap

from ..primitives import async_copy, wgmma
from ..primitives.arithmetic import select
from ..primitives.convert import ELEMENT_TYPES
from ..primitives.hardware import WARP
from ..primitives.ptx import Value, address_of
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from . import items, wgmma_epilogue
from .params import (
    BARRIER_BYTES,
    BOX,
    MAX_STAGES,
    WARP_ROWS,
    Config,
    Ring,
    WgmmaParams,
    ring_offset,
    staging_bytes,
    trades_registers,
    wgmma_threads,
)

ARCH = 90
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""Per thread. One producer warpgroup and two consumers fill the register file."""


@cute.kernel
def wgmma_kernel(
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
    p: WgmmaParams,
    config: Constexpr,
) -> None:
    """CTAs take turns at the items. One warp streams tiles into a ring of stages, and each
    consumer warpgroup accumulates 64 rows of the result's tile.

    A stage may hold fewer rows of a K-major operand than WGMMA reads. The rest is whatever follows
    in the stage, which the planner makes long enough, and reaches only sums that are dropped.
    """
    thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
    consumer_warps = config.tile[0] // WARP_ROWS
    full = cute.arch.get_dyn_smem(Int64, alignment=1024)
    empty = full + MAX_STAGES
    maps = (a_map.get_ptr(), b_map.get_ptr())
    if warp == 0:
        if prims.elect_sync():
            # One instruction for each: compute-sanitizer sizes its table by counting them.
            for stage in cutlass.range_constexpr(MAX_STAGES):
                cute.arch.mbarrier_init(full + stage, 1)
                cute.arch.mbarrier_init(empty + stage, consumer_warps)
    if thread == consumer_warps * WARP:
        async_copy.prefetch_map(maps[0])
        async_copy.prefetch_map(maps[1])
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()

    out = out_map.get_ptr()
    if warp >= consumer_warps:
        if const_expr(trades_registers(config)):
            prims.setmaxregister(PRODUCER_REGISTERS, "decrease")
        if warp == consumer_warps:
            _produce(config, p, maps, full, empty)
    else:
        if const_expr(trades_registers(config)):
            prims.setmaxregister(CONSUMER_REGISTERS, "increase")
        _consume(config, p, out, full, empty, warp)


@cute.jit
def _produce(config: Constexpr, p: WgmmaParams, maps: Any, full: Any, empty: Any) -> None:
    ring, tiles = p.ring, address_of(full) + ring_offset(config)
    box_bytes = ring.a_bytes + ring.b_bytes
    stage, phase = Int32(0), Int32(1)  # A new barrier counts as having finished phase 1.
    for index in range(cute.arch.block_idx()[0], p.work.items, cute.arch.grid_dim()[0]):
        item = items.locate(p.work, index, config)
        batches = [cutlass.min(item.batch, last) for last in p.last_batch]
        follow_previous_kernel(ARCH)
        for k in cutlass.range(item.k_start, item.k_stop, config.tile[2], unroll=1):
            cute.arch.mbarrier_wait(empty + stage, phase)
            if prims.elect_sync():
                barrier = address_of(full + stage)
                async_copy.expect_bytes(barrier, ring.loaded_bytes)
                for i in cutlass.range_constexpr(config.tile[2] // BOX):
                    a = tiles + stage * ring.stage_bytes + i * box_bytes
                    at_a, at_b = (item.row, batches[0]), (item.column, batches[1])
                    _load_tile(config, 0, a, maps[0], k + i * BOX, at_a, barrier)
                    _load_tile(config, 1, a + ring.a_bytes, maps[1], k + i * BOX, at_b, barrier)
            stage, phase = _advance(ring, stage, phase)


@cute.jit
def _consume(
    config: Constexpr, p: WgmmaParams, out_map: Any, full: Any, empty: Any, warp: Int32
) -> None:
    ring, tiles = p.ring, address_of(full) + ring_offset(config)
    staging = address_of(full) + BARRIER_BYTES + warp * staging_bytes(config)
    box_bytes = ring.a_bytes + ring.b_bytes
    is_leader = cute.arch.lane_idx() == 0
    stage, phase = Int32(0), Int32(0)
    for index in range(cute.arch.block_idx()[0], p.work.items, cute.arch.grid_dim()[0]):
        item = items.locate(p.work, index, config)
        follow_previous_kernel(ARCH)
        bias = wgmma_epilogue.load_bias(config, p.sink, item.column)
        sums = [Float32(0) for _ in range(config.tile[1] // 2)]
        previous = stage
        for k in cutlass.range(item.k_start, item.k_stop, config.tile[2], unroll=1):
            cute.arch.mbarrier_wait(full + stage, phase)
            sums = wgmma.fence(sums)
            for i in cutlass.range_constexpr(config.tile[2] // BOX):
                a = tiles + stage * ring.stage_bytes + i * box_bytes
                sums = _multiply(config, sums, a + (warp >> 2) * wgmma.BOX_BYTES, a + ring.a_bytes)
            wgmma.commit()
            # One batch stays in flight, so it is the previous stage that becomes free.
            sums = wgmma.wait(sums, 1)
            async_copy.arrive(address_of(empty + previous), is_leader & (k > item.k_start))
            previous = stage
            stage, phase = _advance(ring, stage, phase)
        sums = wgmma.wait(sums, 0)
        async_copy.arrive(address_of(empty + previous), is_leader)

        row = item.row + warp * WARP_ROWS
        columns = cutlass.min(p.sink.n - item.column, p.work.width)
        if row < p.sink.m:
            block = wgmma_epilogue.Block(item.plane, row, item.column, columns)
            wgmma_epilogue.store(config, p.sink, block, sums, bias, staging, out_map)
    async_copy.wait_for_stores(0)  # Shared memory must outlive the stores that read it.


def _advance(ring: Ring, stage: Value, phase: Value) -> tuple[Value, Value]:
    wraps = stage + 1 == ring.stages
    return select(wraps, Int32(0), stage + 1), select(wraps, phase ^ 1, phase)


def _load_tile(
    config: Config,
    operand: int,
    tile: Value,
    tensor_map: Any,
    k: Value,
    at: tuple[Value, Value],
    barrier: Value,
) -> None:
    row, batch = at
    if config.k_major[operand]:
        async_copy.load_box(tile, tensor_map, (k, row, batch), barrier)
        return
    for i, offset in enumerate(range(0, config.tile[operand], BOX)):
        corner = (row + offset, k, batch)
        async_copy.load_box(tile + i * wgmma.BOX_BYTES, tensor_map, corner, barrier)


def _multiply(config: Config, sums: list[Value], a: Value, b: Value) -> list[Value]:
    for step in range(BOX // wgmma.DEPTH):
        left = wgmma.descriptor(a, step, config.k_major[0])
        right = wgmma.descriptor(b, step, config.k_major[1])
        sums = wgmma.multiply_add(sums, left, right, ELEMENT_TYPES[config.dtype], config.k_major)
    return sums


def program(config: Config, arch: int) -> Program:
    ring = Ring._make([Int32(0) for _ in Ring._fields])
    params = WgmmaParams(ring, (Int32(0), Int32(0)), items.work_types(), items.sink_types())
    return Program(wgmma_kernel, params, config, wgmma_threads(config), tensor_maps=3)
