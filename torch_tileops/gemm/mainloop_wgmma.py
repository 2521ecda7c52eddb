"""One item's way along K in the WGMMA kernel, for the producer and for a consumer."""

import itertools
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute
from cutlass.experimental import primitives as prims

from ..primitives import async_copy, wgmma
from ..primitives.arithmetic import divide_unsigned
from ..primitives.control import when
from ..primitives.convert import ELEMENT_TYPES, widen_pair
from ..primitives.hardware import VECTOR_BYTES, WARP
from ..primitives.memory import load_shared
from ..primitives.pipeline import Pipeline
from ..primitives.ptx import Value
from ..primitives.registers import update_in_place
from ..primitives.sync import arrive_at
from . import scheduler, shifting
from .params import ALONG_K, LINE_BYTES, STRIP_ROWS, WARP_ROWS, WgmmaConfig, WgmmaParams
from .scheduler import Item

Tiles = list[tuple[Value, Value]]


def _tiles(config: WgmmaConfig, p: WgmmaParams, pipeline: Pipeline) -> Tiles:
    """For each line of B in the current stage, the addresses of A's tile and of its own."""
    ring, widening = p.ring, config.widening
    stage = pipeline.full + config.ring_offset + pipeline.stage * ring.stage_bytes
    lines = [divmod(line, widening) for line in range(config.tile.depth // config.line)]
    starts = [(stage + i * (ring.a_bytes + widening * ring.b_bytes), j) for i, j in lines]
    return [(a, a + ring.a_bytes + j * ring.b_bytes) for a, j in starts]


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
        for i in range(0, len(tiles), 1 if operand else config.widening):
            depth = k + i * config.line
            if config.grouping == ALONG_K:  # See `launches._ragged_map`.
                wanted = cutlass.max(cutlass.min(item.k_stop - depth, config.line), 0)
                depth, batch = wanted - config.line, depth
            for product in range(config.epilogue.products if operand else 1):
                tile, view = (
                    tiles[i][operand] + (product * rows + line) * LINE_BYTES,
                    operand + product,
                )
                if operand and config.shifts:
                    shifting.load(config, p, maps[view], tile, (depth, first, batch), barrier)
                elif config.k_major[operand]:
                    copy(tile, maps[view], (depth, first + line, batch), barrier)
                else:
                    for offset in range(0, rows, config.line):
                        corner = first + offset, depth + line, batch
                        copy(tile + offset * LINE_BYTES, maps[view], corner, barrier)

    for x in range(2):
        if config.shifts:  # It has no pairs.
            load_operand(x, async_copy.load_box, 0)
            continue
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
    # Where one batch of products can stay in flight, it is the previous stage that becomes free.
    overlaps, previous = config.widening == 1 and not config.promotes, pipeline.stage
    for k in cutlass.range(item.k_start, item.k_stop, config.tile.depth, unroll=1):
        pipeline.wait_until_full()
        tiles = _tiles(config, p, pipeline)
        if const_expr(config.shifts):
            shifting.align(config, p, [tile[1] for tile in tiles], k)
        sums = _multiply_stage(config, sums, tiles, group)
        if const_expr(overlaps):
            pipeline.release(previous, rank, releases & (k > item.k_start))
            previous = pipeline.stage
        else:
            pipeline.release(pipeline.stage, rank, releases)
        pipeline = pipeline.advanced()
    if const_expr(config.turns > 1):
        arrive_at(next_turn[0], config.consumer_warps * WARP, next_turn[1])
    if const_expr(overlaps):
        sums = wgmma.wait(sums, 0)
        pipeline.release(previous, rank, releases & (item.k_stop > item.k_start))
    return pipeline, sums


def _multiply_stage(
    config: WgmmaConfig, sums: list[Value], tiles: Tiles, group: Value
) -> list[Value]:
    tiles = [(a + group * (config.strips * STRIP_ROWS * LINE_BYTES), b) for a, b in tiles]
    if config.widening > 1:
        return _widened(config, sums, tiles)
    return (_promoted if config.promotes else _plain)(config, sums, tiles)


def _strips(config: WgmmaConfig, sums: list[Value]) -> list[list[Value]]:
    return [sums[i : i + config.strip_sums] for i in range(0, len(sums), config.strip_sums)]


def _step(
    config: WgmmaConfig, sums: list[Value], a: Value, b: Value, step: int, adds: bool = True
) -> list[Value]:
    left, right = [
        wgmma.descriptor(x, step, k) for x, k in zip((a, b), config.k_major, strict=True)
    ]
    elements = [ELEMENT_TYPES[dtype] for dtype in config.dtypes]
    return wgmma.multiply_add(sums, left, right, elements, config.k_major, adds)


def _plain(config: WgmmaConfig, sums: list[Value], tiles: Tiles) -> list[Value]:
    strips = _strips(config, wgmma.fence(sums))
    for (a, b), step in itertools.product(tiles, range(wgmma.STEPS)):
        strips = [
            _step(config, own, a + i * wgmma.BOX_BYTES, b, step) for i, own in enumerate(strips)
        ]
    wgmma.commit()
    return wgmma.wait([total for own in strips for total in own], 1)


def _promoted(config: WgmmaConfig, sums: list[Value], tiles: Tiles) -> list[Value]:
    """While one warpgroup adds its part to the sums, the other has the tensor cores."""
    strips = _strips(config, sums)
    for (a, b), i in itertools.product(tiles, range(len(strips))):
        part = wgmma.fence(wgmma.unset(config.strip_sums))
        for step in range(wgmma.STEPS):
            part = _step(config, part, a + i * wgmma.BOX_BYTES, b, step, adds=step > 0)
        wgmma.commit()
        added = [x + y for x, y in zip(strips[i], wgmma.wait(part, 0), strict=True)]
        strips[i] = update_in_place(
            "", added, []
        )  # Ahead of the next part, which needs its registers.
    return [total for own in strips for total in own]


def _widened(config: WgmmaConfig, sums: list[Value], tiles: Tiles) -> list[Value]:
    """Each lane reads its elements of A and widens them, while the batch before is multiplied."""
    narrow, wide = [ELEMENT_TYPES[dtype] for dtype in config.dtypes]
    row, quarter = divide_unsigned(cute.arch.lane_idx(), 4)
    own = ((cute.arch.warp_idx() & 3) * WARP_ROWS + row) * LINE_BYTES + 2 * quarter
    corners = [down * LINE_BYTES + across for across in (0, 8) for down in (0, 8)]
    for i, (a, b) in enumerate(tiles):
        steps = [i % config.widening * wgmma.STEPS + step for step in range(wgmma.STEPS)]
        starts = [a + own + (row ^ step) * VECTOR_BYTES for step in steps]
        pairs = [[load_shared(start + at, 16)[0] for at in corners] for start in starts]
        fragments = [[widen_pair(pair, narrow, wide) for pair in four] for four in pairs]
        sums = wgmma.fence(sums, [word for fragment in fragments for word in fragment])
        for step, fragment in enumerate(fragments):
            right = wgmma.descriptor(b, step, True)
            sums = wgmma.multiply_add(sums, fragment, right, (wide, wide), config.k_major)
        wgmma.commit()
    return wgmma.wait(sums, 0)
