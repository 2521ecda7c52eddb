"""How rows are dealt to threads, CTAs and clusters. The measurements are from an H100."""

from functools import partial
from typing import NamedTuple

from ..primitives.hardware import MAX_THREADS, WARP
from ..runtime.geometry import Gpu
from ..runtime.plan import Decline, ceil_div, ceil_power_of_two
from .params import PACKED_THREADS, Layout, loop_threads, packed_ctas

TILES = (2, 4, 8)
"""Vectors per thread. With one, indexing costs 10% or more. Column sums may also take three."""
USUAL_TILE = 4
"""As fast as any where a row fits a small CTA. Eight pay when CTAs have to wait for each other."""
BLOCK = 128
"""Threads of a CTA of short rows, and of a cluster's. 64 and 256 are within 1%."""
SPLIT_THREADS = 256
"""Of a CTA on the split route. Twice as many cost up to 20%."""
ROOMY_THREADS = 512
"""In a larger CTA, no second one fits beside it to load while this one computes."""
CROWDED_THREADS = 896
"""In so large a CTA a thread gets 72 registers, not 64, and a crowded tile does not spill."""
MIN_LANES = 4
"""A short row is read in runs of 64 bytes where it can be. Single vectors take a third longer."""
LOOP_FILL = 0.75
"""Where the smallest tile fills more of a CTA that sums columns, it beats a larger one by 3%."""
TWO_WARP_FILL = 0.65
"""A row that fills less of two warps goes to one, with a larger tile, which saves 4%."""
LINE = 8
"""Vectors in a cache line. CTAs share a row at multiples of it."""
MAX_PARTS = 4096
"""Every CTA of a split row reads all its parts, which beyond this costs more than the row."""
PACKED_ROW = 96
"""Misaligned rows up to this long are packed, which is up to three times faster. 121 is a tie."""
PACKED_TILES = (4, 8, 12, 16)
"""Elements per thread. With at most 8, rows of 10 or 77 take a sixth longer."""
RUN_BYTES, LOOP_RUN_BYTES = 128, 64
"""Of a run, per thread. Where columns are summed two runs are in flight, and more costs 20%."""
WAVES, WAVE_COST = (1, 2, 3, 4), 0.1
"""Of CTAs that sum columns. Starting and ending a wave takes about this share of the whole work."""

TOO_LONG_TO_PACK = Decline("a row is too long for the route 'packed'")


class Work(NamedTuple):
    rows: int
    segments: int
    vectors: int
    """In a row, at most."""
    vector: int
    edges: int
    """The most columns that a row has outside its vectors."""
    tiles: tuple[int, ...]
    """Those whose operands fit a thread's registers."""
    is_crowded: bool
    """The largest of them leaves too few for the operands' addresses."""
    reduces: bool
    rereads: bool
    """A row is needed again after its first round."""
    sums_columns: bool
    is_strided: bool
    """A row's elements lie apart, as along a middle dimension."""

    @property
    def min_lanes(self) -> int:
        return ceil_power_of_two(ceil_div(self.edges, 2))

    def most_threads(self, tile: int) -> int:
        if self.sums_columns:
            return loop_threads(tile)
        return CROWDED_THREADS if self.is_crowded and tile == self.tiles[-1] else MAX_THREADS

    def capacity(self, tile: int) -> int:
        """The vectors that a CTA can hold."""
        return tile * self.most_threads(tile)

    def tile(self, wanted: int) -> int:
        return max([tile for tile in self.tiles if tile <= wanted] or self.tiles[:1])


class Tiling(NamedTuple):
    route: str
    pieces: int
    layout: Layout


def choose(gpu: Gpu, work: Work, route: str | None) -> Tiling | Decline:
    capacity = work.capacity(work.tiles[-1])
    # Small problems are bound by latency, which more threads with fewer loads each shorten.
    is_small = work.rows * work.vectors <= 2 * gpu.threads
    if (
        route is None
        and work.is_strided
        and not work.reduces
        and work.rows >= BLOCK
        and not work.sums_columns
    ):
        # Neighbouring threads take neighbouring rows, which are what is adjacent in memory.
        tile = work.tiles[-1]
        layout = Layout(1, BLOCK, tile, ceil_div(work.vectors, tile), ceil_div(work.rows, BLOCK))
        return Tiling("split", tile, layout)
    route = route or _best_route(gpu, work, capacity, is_small)
    if route == "resident":
        if work.vectors > capacity:
            return Decline("a row is too long for one CTA; name the route 'split'")
        is_short = work.vectors <= ROOMY_THREADS * TILES[0]
        wanted = TILES[0] if is_small and is_short and work.reduces and work.rereads else USUAL_TILE
        return _deal(gpu, work, route, work.tile(wanted), 1)

    tile = work.tile(USUAL_TILE if is_small or not work.reduces else TILES[-1])
    if route == "cluster":
        if gpu.max_cluster == 1 or work.vectors > capacity * gpu.max_cluster:
            return Decline("no cluster of this GPU holds a row; name the route 'split'")
        per_cta = capacity if work.sums_columns else BLOCK * tile
        splits = ceil_power_of_two(ceil_div(work.vectors, per_cta))
        return _deal(gpu, work, route, tile, min(max(splits, 2), gpu.max_cluster))
    splits = max(ceil_div(work.vectors, SPLIT_THREADS * tile), 2)
    if work.reduces and work.rereads and splits > MAX_PARTS:
        return Decline(f"a row has over {MAX_PARTS * SPLIT_THREADS * tile * work.vector} columns")
    return _deal(gpu, work, route, tile, splits)


def _best_route(gpu: Gpu, work: Work, capacity: int, is_small: bool) -> str:
    usual, has_few_rows = work.tile(USUAL_TILE), 2 * work.rows < gpu.sms
    threads = SPLIT_THREADS if has_few_rows or not work.reduces else ROOMY_THREADS
    if work.vectors <= (capacity if work.sums_columns else threads * usual):
        return "resident"
    # With a single pass, the split route too reads a row once, and no CTA waits.
    if not work.reduces or not (work.rereads or is_small):
        return "split"
    if gpu.max_cluster == 1:
        return "resident" if work.vectors <= capacity and not has_few_rows else "split"
    # A few clusters would leave most of the GPU idle, for longer than a second launch takes.
    is_narrow = 2 * work.rows * gpu.max_cluster < gpu.sms
    per_cta = min(ROOMY_THREADS * usual, capacity) if is_narrow else capacity
    return "cluster" if work.vectors <= per_cta * gpu.max_cluster else "split"


def _deal(gpu: Gpu, work: Work, route: str, tile: int, splits: int) -> Tiling:
    span = work.vectors if splits == 1 else LINE * ceil_div(work.vectors, splits * LINE)
    least = min(ceil_div(span, 2), MIN_LANES) if work.vector > 1 else 1
    least = 2 * WARP if splits > 1 else max(least, work.min_lanes)

    def lanes_for(tile: int) -> int:
        return whole_lanes(max(ceil_div(span, tile), least))

    if work.sums_columns:
        # One CTA fills a multiprocessor, so its rows are all that is in flight.
        small, large = work.tiles[0], work.tiles[-1]
        few, more = (loop_threads(tile) // lanes_for(tile) for tile in (small, large))
        is_underfilled = few * span <= LOOP_FILL * work.capacity(small)
        tile = large if is_underfilled and more > few and work.rows > few * gpu.sms else small
    elif span > (ROOMY_THREADS if work.rereads else SPLIT_THREADS) * tile or (
        tile == USUAL_TILE and splits == 1 and WARP * tile < span <= TWO_WARP_FILL * 2 * WARP * tile
    ):
        tile = work.tiles[-1]
    lanes = lanes_for(tile)
    pieces = tile if work.sums_columns else next(t for t in work.tiles if t * lanes >= span)
    block = loop_threads(pieces) if work.sums_columns else BLOCK
    return Tiling(route, pieces, arrange(gpu, work, lanes, block, span, splits))


def gathering(gpu: Gpu, work: Work, parts: int) -> Layout:
    """For a last phase that has nothing to map, and only combines each row's parts."""
    lanes = max(whole_lanes(min(parts, BLOCK)), work.min_lanes)
    return arrange(gpu, work, lanes, BLOCK, span=0, splits=1)


def whole_lanes(lanes: int) -> int:
    return ceil_power_of_two(lanes) if lanes < WARP else WARP * ceil_div(lanes, WARP)


def arrange(gpu: Gpu, work: Work, lanes: int, block: int, span: int, splits: int) -> Layout:
    groups, segment = 1, work.rows // work.segments
    if splits == 1:
        per_warp = max(WARP // lanes, 1)
        groups = max(min(block // lanes, work.rows // gpu.sms, segment) // per_warp, 1) * per_warp
    teams = ceil_div(segment, groups)
    if work.sums_columns:
        # All teams should run at once, and a cluster of more than two cannot use every SM.
        sms = gpu.sms if splits <= 2 else gpu.sms * 7 // 8
        resident = sms * (block // (lanes * groups)) // splits
        # A group's rows are `teams * groups` apart, and must share an alignment.
        period = work.vector if work.edges else 1
        multiple = period // min(groups & -groups, period)
        # Segments may leave much of one wave idle, and less of several.
        choices = [max(w * resident // (work.segments * multiple), 1) * multiple for w in WAVES]
        teams = min(teams, min(choices, key=partial(_time, work.segments, max(resident, 1))))
    return Layout(lanes, groups, span, splits, teams)


def _time(segments: int, resident: int, teams: int) -> float:
    waves = ceil_div(segments * teams, resident)
    return waves * (1 / teams + WAVE_COST * segments / resident)


def combiner_bytes(state_bytes: int) -> int:
    """More than a CTA takes of shared memory for its warps' states, and the driver for itself."""
    return 1024 + 128 * max(state_bytes, 8)


def pack(gpu: Gpu, rows: int, width: int, itemsize: int, sums_columns: bool) -> Tiling | Decline:
    """For the packed kernel, with a team for each run."""
    lanes = whole_lanes(ceil_div(width, PACKED_TILES[-1]))
    if lanes > PACKED_THREADS:
        return TOO_LONG_TO_PACK
    pieces = next(tile for tile in PACKED_TILES if tile * lanes >= width)
    block, run_bytes = (PACKED_THREADS, LOOP_RUN_BYTES) if sums_columns else (BLOCK, RUN_BYTES)
    groups = max(block // lanes, 1)
    span = groups * max(min(run_bytes // (pieces * itemsize), rows * lanes // gpu.threads), 1)
    return Tiling("packed", pieces, Layout(lanes, groups, span, 1, ceil_div(rows, span)))


def packed_teams(gpu: Gpu, block: int, shared_bytes: int) -> int:
    """How many CTAs that sum columns run at once."""
    by_registers = packed_ctas(sums_columns=True) * PACKED_THREADS // block
    return gpu.sms * max(min(by_registers, gpu.shared_bytes // shared_bytes), 1)
