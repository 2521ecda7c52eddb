"""A persistent, warp-specialised product on TMA and WGMMA, for sm_90."""

from typing import Any

import cutlass
from cutlass import Constexpr, GridConstant, Int32, Int64, const_expr, cute
from cutlass.experimental import primitives as prims
from cutlass.experimental.cuda import TensorMap

from ..primitives import async_copy
from ..primitives.hardware import WARP
from ..primitives.pipeline import Pipeline
from ..primitives.ptx import address_of
from ..primitives.sync import follow_previous_kernel, wait_at
from ..runtime.compiler import Program
from . import epilogue_wgmma, mainloop_wgmma, scheduler
from .epilogue import sink_types
from .params import BARRIER_BYTES, MAX_STAGES, Ring, WgmmaConfig, WgmmaParams

ARCH = 90
REGISTERS = {8: (24, 240), 12: (32, 160)}
"""Of a producer's thread and a consumer's, by the consumer warps. They fill the register file."""


@cute.kernel
def wgmma_kernel(
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    gate_map: GridConstant[TensorMap],
    p: WgmmaParams,
    config: Constexpr,
) -> None:
    """One warp streams tiles into a ring of stages, and consumer warpgroups multiply them.

    The consumers either share each tile's rows, or take whole tiles in turns, so that one's
    epilogue runs beside the other's products. The third map is a gate's second B.

    A stage may hold fewer rows of a K-major operand than WGMMA reads. The rest is whatever follows
    in the stage, which the planner makes long enough, and reaches only sums that are dropped.
    """
    thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
    # Unless it is passed through a shuffle, the assembler works the address out in every step.
    start = cute.arch.make_warp_uniform(address_of(cute.arch.get_dyn_smem(Int64, alignment=1024)))
    pipeline = Pipeline(start, start + BARRIER_BYTES // 2, p.ring.stages, Int32(0), Int32(0))
    maps = (a_map.get_ptr(), b_map.get_ptr(), gate_map.get_ptr())
    is_paired = scheduler.is_paired(p.work)
    if warp == 0:
        if prims.elect_sync():
            Pipeline.initialise(pipeline, MAX_STAGES, 1, Int32(4 * config.groups) << is_paired)
    if thread == config.consumer_warps * WARP:
        for i in cutlass.range_constexpr(1 + config.epilogue.products):
            async_copy.prefetch_map(maps[i])
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if is_paired != 0:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    if warp >= config.consumer_warps:
        if const_expr(config.trades_registers):
            prims.setmaxregister(REGISTERS[config.consumer_warps][0], "decrease")
        if warp == config.consumer_warps:
            _produce(config, p, maps, Pipeline.for_producer(pipeline))
    else:
        if const_expr(config.trades_registers):
            prims.setmaxregister(REGISTERS[config.consumer_warps][1], "increase")
        _consume(config, p, pipeline, warp)


def _begin(config: WgmmaConfig, p: WgmmaParams, index: Int32) -> scheduler.Item:
    if config.grouping:
        follow_previous_kernel(ARCH)
    item = scheduler.locate(p.work, index, config)
    follow_previous_kernel(ARCH)
    return item


@cute.jit
def _produce(config: Constexpr, p: WgmmaParams, maps: Any, pipeline: Pipeline) -> None:
    first, end, step = scheduler.own_items(p.work)
    for index in range(first, end, step):
        item = _begin(config, p, index)
        pipeline = mainloop_wgmma.load(config, p, maps, item, pipeline)
    if scheduler.is_paired(p.work) != 0:  # This CTA must outlive the other's last arrivals.
        for _ in cutlass.range(p.ring.stages, unroll=1):
            pipeline.wait_until_empty()
            pipeline = pipeline.advanced()


@cute.jit
def _consume(config: Constexpr, p: WgmmaParams, pipeline: Pipeline, warp: Int32) -> None:
    staging = pipeline.full + BARRIER_BYTES + warp * config.staging_bytes
    first, end, step = scheduler.own_items(p.work)
    group, turn = warp >> 2, Int32(0)
    if const_expr(config.turns > 1):
        group, turn = turn, group
    for index in range(first + turn * step, end, config.turns * step):
        item = _begin(config, p, index)
        blocks = epilogue_wgmma.blocks_of(config, p, item, group, warp & 3)
        early = epilogue_wgmma.prepare(config, p.sink, blocks, staging)
        if const_expr(config.turns > 1):
            before = scheduler.locate(p.work, cutlass.max(index - step, 0), config)
            others = cute.ceil_div(before.k_stop - before.k_start, config.tile.depth)
            pipeline = pipeline.skipped(others * Int32(index > first))
            wait_at(1 + turn, config.consumer_warps * WARP, index > first)
        next_turn = 2 - turn, index + step < end
        pipeline, sums = mainloop_wgmma.multiply(config, p, item, pipeline, group, next_turn)
        if blocks[0].rows > 0:
            epilogue_wgmma.finish(config, p.sink, blocks, sums, early, staging)


def program(config: WgmmaConfig, arch: int) -> Program:
    ring = Ring._make([Int32(0) for _ in Ring._fields])
    work, sink = scheduler.work_types(), sink_types(config.epilogue)
    params = WgmmaParams(ring, (Int32(0), Int32(0)), Int32(0), work, sink)
    return Program(wgmma_kernel, params, config, config.threads, tensor_maps=3)
