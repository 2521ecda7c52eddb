"""How many threads and CTAs each route gets. `benchmarks/sweep.py` checks these thresholds."""

from typing import NamedTuple

from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div, ceil_power_of_two
from .contract import COLUMN_THREADS, MAX_THREADS, VECTORS_IN_FLIGHT, Config

WARP = 32
BLOCK = 256
ROW_BATCHES = 2
CLUSTER_BATCHES = 2
XCTA_BLOCK = 512
XCTA_WAVES = 1
COLUMN_ACROSS = 16
COLUMN_FILL = 2
COLUMN_BATCHES = 4


class Tiling(NamedTuple):
    grid: int
    block: int
    lanes: int
    """Threads of a CTA along a row of the input."""
    splits: int = 1
    cluster: int = 1

    @property
    def shift(self) -> int:
        return self.lanes.bit_length() - 1


def floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


def needs_split(gpu: Gpu, config: Config, rows: int, length: int) -> bool:
    """Whether a CTA per row would leave the GPU idle while each thread loops."""
    batches = length // (config.row_vector * config.row_loads)
    return rows < 2 * gpu.sms and batches > MAX_THREADS * max(1, 8 * rows // gpu.sms)


def rows_within_ctas(gpu: Gpu, config: Config, rows: int, length: int) -> Tiling:
    loads = ceil_div(length, config.row_vector)
    # A full GPU does best with a few batches per thread, an idle one with a single load.
    lanes = min(floor_power_of_two(loads // (config.row_loads * ROW_BATCHES)), BLOCK)
    lanes = max(
        lanes,
        min(floor_power_of_two(loads // 2), 32 // (config.dtype.itemsize * config.row_vector)),
    )
    filling = min(
        ceil_power_of_two(ceil_div(gpu.threads // 2, rows)),
        ceil_power_of_two(ceil_div(loads, config.row_loads)),
    )
    lanes = min(max(lanes, filling), MAX_THREADS)
    if config.variant == "peeled":
        lanes = max(lanes, config.row_vector)
    return _groups(gpu, rows, lanes)


def rows_across_ctas(gpu: Gpu, config: Config, rows: int, length: int) -> Tiling:
    batches = max(ceil_div(length, config.row_vector * config.row_loads), 1)
    if gpu.max_cluster > 1:
        splits = max(min(gpu.max_cluster, floor_power_of_two(2 * gpu.sms // rows)), 2)
        block = min(max(ceil_power_of_two(ceil_div(batches, splits)), 128), XCTA_BLOCK)
        if batches <= splits * block * CLUSTER_BATCHES or rows * splits >= gpu.sms * 15 // 16:
            return Tiling(rows * splits, block, block, splits, splits)
    block = XCTA_BLOCK if rows * batches > gpu.threads // 2 else BLOCK
    tiles = ceil_div(batches, block)
    turns = ceil_div(tiles, max(XCTA_WAVES * gpu.threads // block // rows, 2))
    splits = max(ceil_div(tiles, max(turns, 1)), 1)
    return Tiling(rows * splits, block, block, splits)


def columns(gpu: Gpu, config: Config, units: int, length: int) -> Tiling:
    wanted = ceil_power_of_two(ceil_div(units, config.column_units))
    batches = max(ceil_div(length, VECTORS_IN_FLIGHT), 1)
    # A full GPU does best with a few batches per thread, an idle one with a single batch.
    per_thread = min(max(batches * wanted // (gpu.threads // COLUMN_FILL), 1), COLUMN_BATCHES)
    down = min(
        ceil_power_of_two(ceil_div(batches, per_thread)),
        COLUMN_THREADS // min(wanted, COLUMN_ACROSS),
    )
    across = COLUMN_THREADS // down
    tiles = ceil_div(units, across * config.column_units)
    turns = ceil_div(batches, down)
    splits = 1
    if turns > 4:
        splits = max(min(gpu.threads // COLUMN_FILL // COLUMN_THREADS // tiles, turns), 1)
        splits = ceil_div(turns, ceil_div(turns, splits))
    return Tiling(tiles * splits, COLUMN_THREADS, across, splits)


def merge(gpu: Gpu, results: int, parts: int) -> Tiling:
    lanes = ceil_power_of_two(ceil_div(parts, VECTORS_IN_FLIGHT))
    return _groups(gpu, results, min(lanes, MAX_THREADS, ceil_power_of_two(gpu.threads // results)))


def _groups(gpu: Gpu, count: int, lanes: int) -> Tiling:
    """`count` groups of `lanes` threads. A group of more than a warp is a whole CTA."""
    if lanes > WARP:
        return Tiling(count, lanes, lanes)
    block = min(max(floor_power_of_two(count * lanes // gpu.sms), WARP), BLOCK)
    return Tiling(ceil_div(count * lanes, block), block, lanes)
