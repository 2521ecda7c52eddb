"""One item's way along K in the WGMMA kernel, for the producer and for a consumer."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute
from cutlass.experimental import primitives as prims

from ..primitives import async_copy, wgmma
from ..primitives.control import when
from ..primitives.convert import ELEMENT_TYPES
from ..primitives.hardware import WARP
from ..primitives.pipeline import Pipeline
from ..primitives.ptx import Value
from ..primitives.sync import arrive_at
from . import scheduler
from .params import LINE_BYTES, WgmmaConfig, WgmmaParams
from .scheduler import Item


def _tiles(config: WgmmaConfig, p: WgmmaParams, pipeline: Pipeline) -> list[tuple[Value, Value]]:
    """The addresses of A's and of B's in the current stage."""
    ring = p.ring
    stage = pipeline.full + config.ring_offset + pipeline.stage * ring.stage_bytes
    starts = [stage + i * (ring.a_bytes + ring.b_bytes) for i in range(_lines(config))]
    return [(a, a + ring.a_bytes) for a in starts]


def _lines(config: WgmmaConfig) -> int:
    return config.tile.depth // config.line


@cute.jit
def load(config: Constexpr, p: WgmmaParams, maps: Any, item: Item, pipeline: Pipeline) -> Pipeline:
    for k in cutlass.range(item.k_start, item.k_stop, config.tile.depth, unroll=1):
        pipeline.wait_until_empty()
        if prims.elect_sync():
            _load_stage(config, p, maps, item, pipeline, k)
        pipeline = pipeline.advanced()
    return pipeline


def _load_stage(
    config: WgmmaConfig, p: WgmmaParams, maps: Any, item: Item, pipeline: Pipeline, k: Value
) -> None:
    """Of an operand that a pair shares, each CTA loads half the lines of every box for both."""
    barrier, tiles = pipeline.barrier(), _tiles(config, p, pipeline)
    async_copy.expect_bytes(barrier, p.ring.loaded_bytes)

    def load_operand(operand: int, copy: Any, half: Value | int) -> None:
        rows, first = config.tile[operand], (item.row, item.column)[operand]
        batch = cutlass.min(item.batch, p.last_batch[operand])
        line = half * ((rows if config.k_major[operand] else config.line) // 2)
        for i, addresses in enumerate(tiles):
            depth = k + i * config.line
            for product in range(config.epilogue.products if operand else 1):
                tile, view = (
                    addresses[operand] + (product * rows + line) * LINE_BYTES,
                    operand + product,
                )
                if config.k_major[operand]:
                    copy(tile, maps[view], (depth, first + line, batch), barrier)
                    continue
                for offset in range(0, rows, config.line):
                    corner = first + offset, depth + line, batch
                    copy(tile + offset * LINE_BYTES, maps[view], corner, barrier)

    for x in range(2):
        is_shared, rank = p.work.pairs[1 - x] != 0, scheduler.rank(p.work)
        when(is_shared, lambda x=x, rank=rank: load_operand(x, async_copy.load_box_for_pair, rank))
        when(~is_shared, lambda x=x: load_operand(x, async_copy.load_box, 0))


@cute.jit
def multiply(
    config: Constexpr, p: WgmmaParams, item: Item, pipeline: Pipeline, group: Int32, next_turn: Any
) -> tuple[Pipeline, list[Value]]:
    """A warpgroup's sums, strip after strip. `next_turn` is the barrier at which the other
    warpgroup waits for the tensor cores, and whether it does."""
    lane, is_paired = cute.arch.lane_idx(), scheduler.is_paired(p.work)
    rank, releases = lane & is_paired, lane <= is_paired
    sums = [Float32(0) for _ in range(config.strips * config.strip_sums)]
    previous = pipeline.stage
    for k in cutlass.range(item.k_start, item.k_stop, config.tile.depth, unroll=1):
        pipeline.wait_until_full()
        sums = _multiply_stage(config, wgmma.fence(sums), _tiles(config, p, pipeline), group)
        wgmma.commit()
        # One batch stays in flight, so it is the previous stage that becomes free.
        sums = wgmma.wait(sums, 1)
        pipeline.release(previous, rank, releases & (k > item.k_start))
        previous = pipeline.stage
        pipeline = pipeline.advanced()
    if const_expr(config.turns > 1):
        arrive_at(next_turn[0], config.consumer_warps * WARP, next_turn[1])
    sums = wgmma.wait(sums, 0)
    pipeline.release(previous, rank, releases)
    return pipeline, sums


def _multiply_stage(
    config: WgmmaConfig, sums: list[Value], tiles: list[tuple[Value, Value]], group: Value
) -> list[Value]:
    count, element, k_major = config.strip_sums, ELEMENT_TYPES[config.dtype], config.k_major
    strips = [sums[i : i + count] for i in range(0, len(sums), count)]
    for a, b in tiles:
        a += group * (config.strips * wgmma.BOX_BYTES)
        for step in range(wgmma.STEPS):
            right = wgmma.descriptor(b, step, k_major[1])
            for i, own in enumerate(strips):
                left = wgmma.descriptor(a + i * wgmma.BOX_BYTES, step, k_major[0])
                strips[i] = wgmma.multiply_add(own, left, right, element, k_major)
    return [total for own in strips for total in own]
