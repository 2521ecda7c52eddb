"""How rows are dealt to threads, CTAs and clusters."""

from typing import NamedTuple

from ..runtime.geometry import Gpu
from ..runtime.plan import Decline, ceil_div, ceil_power_of_two
from .contract import LOOP_THREADS, MAX_THREADS, Layout

ROUTES = ("resident", "cluster", "split")

WARP = 32
TILES = (1, 2, 4, 8)
"""The vectors per thread that kernels exist for."""
USUAL_TILE = 4
BLOCK = 128
PART_THREADS = 256
RESIDENT_THREADS = 512
LINE = 8
"""Vectors in a cache line. CTAs share a row at multiples of it."""
MAX_PARTS = 4096
"""Every CTA of a split row reads all its parts, which beyond this costs more than the row."""


class Work(NamedTuple):
    rows: int
    vectors: int
    """In a row, at most."""
    tiles: tuple[int, ...]
    """Those whose operands fit a thread's registers."""
    min_lanes: int
    reduces: bool
    maps: bool
    sums_columns: bool


class Tiling(NamedTuple):
    route: str
    pieces: int
    layout: Layout


def choose(gpu: Gpu, work: Work, route: str | None) -> Tiling | Decline:
    most = LOOP_THREADS if work.sums_columns else MAX_THREADS
    capacity = most * work.tiles[-1]
    if route is None:
        route = _best_route(gpu, work, capacity)
    if route == "resident":
        if work.vectors > capacity:
            return Decline("a row is too long for one CTA")
        return _deal(gpu, work, route, 1)

    pieces = _usual_tile(gpu, work)
    if route == "cluster":
        if gpu.max_cluster == 1 or work.vectors > capacity * gpu.max_cluster:
            return Decline("the GPU has no cluster that is large enough for a row")
        splits = ceil_power_of_two(ceil_div(work.vectors, PART_THREADS * pieces))
        return _deal(gpu, work, route, min(max(splits, 2), gpu.max_cluster))
    splits = max(ceil_div(work.vectors, PART_THREADS * pieces), 2)
    if work.reduces and splits > MAX_PARTS:
        return Decline("the rows are too long")
    return _deal(gpu, work, route, splits)


def _best_route(gpu: Gpu, work: Work, capacity: int) -> str:
    if work.vectors <= RESIDENT_THREADS * work.tiles[-1] and work.reduces:
        return "resident"
    if not work.reduces:
        return "resident" if work.vectors <= PART_THREADS * _usual_tile(gpu, work) else "split"
    if not work.maps:
        return "split"
    if gpu.max_cluster == 1:
        return "resident" if work.vectors <= capacity and 2 * work.rows > gpu.sms else "split"
    if work.vectors > capacity * gpu.max_cluster or work.rows * gpu.max_cluster < gpu.sms // 2:
        return "split"
    return "cluster"


def _usual_tile(gpu: Gpu, work: Work) -> int:
    """A full GPU does best with several loads per thread, an idle one with a single load."""
    filling = work.rows * work.vectors // (gpu.threads // 4)
    wanted = USUAL_TILE if work.vectors <= PART_THREADS * USUAL_TILE else TILES[-1]
    return max([tile for tile in work.tiles if tile <= min(filling, wanted)] or work.tiles[:1])


def _deal(gpu: Gpu, work: Work, route: str, splits: int) -> Tiling:
    most = LOOP_THREADS if work.sums_columns else MAX_THREADS
    span = work.vectors if splits == 1 else LINE * ceil_div(work.vectors, splits * LINE)
    lanes = max(ceil_div(span, _usual_tile(gpu, work)), min(span, 4), work.min_lanes)
    if splits > 1:
        lanes = max(lanes, 2 * WARP)
    lanes = min(whole_lanes(lanes), most)
    pieces = next(tile for tile in work.tiles if tile * lanes >= span)
    block = LOOP_THREADS if work.sums_columns else BLOCK
    return Tiling(route, pieces, arrange(gpu, work, lanes, block, span, splits))


def whole_lanes(lanes: int) -> int:
    return ceil_power_of_two(lanes) if lanes < WARP else WARP * ceil_div(lanes, WARP)


def arrange(gpu: Gpu, work: Work, lanes: int, block: int, span: int, splits: int) -> Layout:
    groups = 1
    if splits == 1:
        per_warp = max(WARP // lanes, 1)
        groups = max(min(block // lanes, work.rows // gpu.sms) // per_warp, 1) * per_warp
    teams = ceil_div(work.rows, groups)
    if work.sums_columns:
        resident = max(gpu.sms * (LOOP_THREADS // (lanes * groups)) // splits, 1)
        # A group's rows are `teams * groups` apart, and must share an alignment.
        multiple = work.min_lanes // min(groups & -groups, work.min_lanes)
        teams = min(teams, max(resident // multiple, 1) * multiple)
    return Layout(lanes, groups, span, splits, teams)
