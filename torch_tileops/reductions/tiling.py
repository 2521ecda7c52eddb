"""How many threads and CTAs each route gets. `python -m benchmarks random` checks this."""

from typing import NamedTuple

from ..primitives.hardware import MAX_THREADS, WARP
from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div, ceil_power_of_two, floor_power_of_two
from .params import COLUMN_CTAS, COLUMN_THREADS, VECTORS_IN_FLIGHT, Config

BLOCK = 256
"""Within 2% of the best size on every route, unless the GPU is nearly idle."""
SMALL_BLOCK = 128
"""Spreads little work over more multiprocessors, which is up to 15% faster."""
SATURATING_THREADS = 480
"""Per multiprocessor. With a batch in flight each, they draw all the bandwidth there is."""
LANES_BY_BATCHES = ((1, 4), (2, 32), (4, 128))
"""With this many batches for each thread, a row gets up to that many threads."""
MIN_SPLIT_BATCHES = 768
"""A shorter row is done by one CTA before several could have combined their parts."""
LONG_RUN = 16
"""Batches per thread from which twice the threads gain more than their merge costs."""
COLUMN_ACROSS, SMALL_COLUMN_ACROSS = 16, 4
"""The fewest threads along a row: full cache lines, or for a small input more CTAs."""
COLUMN_BATCHES = 4
"""Per thread, so that combining through shared memory takes little of the time."""
LIGHT_STATE_BYTES = 8
"""With a state up to this size, four CTAs of the column kernel fit a multiprocessor, else two."""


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


def needs_split(gpu: Gpu, config: Config, rows: int, length: int) -> bool:
    """Whether a CTA per row would leave much of the GPU idle while each thread loops."""
    batches = length // (config.row_vector * config.row_loads)
    # The more twelfths of the GPU the rows fill by themselves, the less there is to gain.
    twelfths = 12 * rows // gpu.sms
    return twelfths < 9 and batches > MIN_SPLIT_BATCHES * max(twelfths, 1)


def rows_within_ctas(gpu: Gpu, config: Config, rows: int, length: int) -> Tiling:
    batches = ceil_div(length, config.row_vector * config.row_loads)
    # Scalar loads hit the L1 anyway, so a short row gains nothing from neighbours.
    steps = LANES_BY_BATCHES[config.variant == "scalar" :]
    lanes = max([min(floor_power_of_two(batches // each), most) for each, most in steps])
    filling = min(ceil_div(gpu.sms * SATURATING_THREADS, rows), batches, MAX_THREADS)
    lanes = max(lanes, ceil_power_of_two(filling))
    if config.variant == "peeled":
        lanes = max(lanes, config.row_vector)
    return _groups(gpu, rows, lanes)


def rows_across_ctas(gpu: Gpu, config: Config, rows: int, length: int) -> Tiling:
    batches = max(length // (config.row_vector * config.row_loads), 1)
    # A cluster saves the merge, but loses to it once its threads loop or its CTAs share an SM.
    if gpu.max_cluster > 1 and batches <= min(gpu.max_cluster, gpu.sms // rows) * BLOCK:
        block = SMALL_BLOCK if 2 * batches <= gpu.max_cluster * SMALL_BLOCK else BLOCK
        splits = max(ceil_power_of_two(ceil_div(batches, block)), 2)
        return Tiling(rows * splits, block, block, splits, splits)

    block = SMALL_BLOCK if rows * batches <= gpu.sms * SMALL_BLOCK else BLOCK
    saturating = gpu.sms * SATURATING_THREADS
    ctas = gpu.sms * (4 if rows * batches > LONG_RUN * saturating else 2)
    splits = min(max(ctas // rows, ceil_div(saturating, block * rows)), ceil_div(batches, block))
    return Tiling(rows * splits, block, block, splits)


def columns(gpu: Gpu, config: Config, state_bytes: int, units: int, length: int) -> Tiling:
    wanted = ceil_power_of_two(ceil_div(units, config.column_units))
    batches = max(ceil_div(length, VECTORS_IN_FLIGHT), 1)
    is_light = state_bytes <= LIGHT_STATE_BYTES or config.variant == "scalar"
    ctas = gpu.sms * COLUMN_CTAS * (2 if is_light else 1)
    # A full GPU does best with a few batches per thread, an idle one with a single batch.
    per_thread = batches * wanted // (ctas * COLUMN_THREADS)
    fewest_across = min(wanted, COLUMN_ACROSS if per_thread else SMALL_COLUMN_ACROSS)
    down = ceil_power_of_two(ceil_div(batches, min(max(per_thread, 1), COLUMN_BATCHES)))
    down = min(down, COLUMN_THREADS // fewest_across)
    across = COLUMN_THREADS // down
    tiles, turns = ceil_div(units, across * config.column_units), ceil_div(batches, down)
    # Two turns take less time than a merge.
    splits = min(max(ctas // tiles, 1), turns) if turns > 2 else 1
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
