"""Which tile, and how many splits of K, a product gets: those that `costs` finds fastest."""

from typing import NamedTuple

from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from . import costs
from .params import BOX, VECTOR, Tile, wmma_shared_bytes
from .problem import Problem

SKINNY_ROWS = 128
"""Up to here, one row of tiles covers M, so B is read once and memory is the limit."""
MIN_WIDTH = 32
"""Narrower tiles of B would only read A more often."""

WGMMA_TILES = (
    (128, 256, 64),
    (128, 224, 64),
    (128, 208, 64),
    (128, 192, 64),
    (128, 128, 64),
    (128, 64, 128),
    (64, 128, 128),
    (64, 64, 128),
    (64, 32, 256),
)
"""The widths from 192 up fill the last wave. Small tiles are deep, to pay for fewer barriers."""
LOW_WGMMA_TILES = tuple(tile for tile in WGMMA_TILES if tile[0] == 64)


class WmmaShape(NamedTuple):
    tile: Tile
    stages: int
    ctas_per_sm: int
    """As many as fit in an H100's shared memory and registers."""
    step_us: float
    """Of an H100's multiprocessor on aligned operands, for one step of one CTA."""
    shifted_step_us: float | None
    """None where repacking is always faster than shifting."""


WMMA_SHAPES = (
    WmmaShape((128, 256, 64), 3, 1, 1.25, None),
    WmmaShape((128, 128, 64), 3, 1, 0.8, 1.43),
    WmmaShape((64, 64, 64), 4, 3, 0.3, 0.66),
    WmmaShape((32, 64, 128), 3, 2, 0.5, 0.85),
)


class Tiling(NamedTuple):
    microseconds: float
    tile: Tile
    width: int
    splits: int
    stages: int = 0
    """Of the WMMA kernel. WGMMA's follow from the rest."""


def fastest_wgmma(gpu: Gpu, p: Problem, may_split: bool) -> Tiling:
    found, m, n, sms, b_is_k_major = [], p.m, p.n, gpu.sms, p.b.k_major
    estimate, too_wide = costs.wgmma_model(gpu, p), 2 * max(n, 64)
    for tile in WGMMA_TILES if m > 64 else LOW_WGMMA_TILES:
        rows, columns, depth = tile
        # An MN-major tile that starts inside a cache line loads at half the rate.
        if columns >= too_wide or (columns % BOX and not b_is_k_major):
            continue
        down, across = p.batch * ceil_div(m, rows), ceil_div(n, columns)
        most = min(sms // (down * across), ceil_div(p.k, depth)) if may_split else 1
        for splits in (1, most) if most > 1 else (1,):
            width, stacked = columns, down * splits
            if b_is_k_major and (m <= SKINNY_ROWS or across == 1):
                waves = ceil_div(stacked * across, sms)
                width = VECTOR * ceil_div(n, waves * sms // stacked * VECTOR)
                width = MIN_WIDTH if width < MIN_WIDTH else width
                width = n if n < width else width
            time = estimate(tile, width, splits, stacked * ceil_div(n, width))
            found.append((time, tile, width, splits))
    return Tiling(*min(found))


def wmma_options(gpu: Gpu, p: Problem) -> list[Tiling]:
    found, is_aligned = [], p.is_aligned
    for (rows, columns, depth), stages, ctas, aligned_us, shifted_us in WMMA_SHAPES:
        step_us = aligned_us if is_aligned else shifted_us
        if step_us is None:
            continue
        if wmma_shared_bytes((rows, columns, depth), stages) > gpu.shared_bytes:
            depth, step_us = depth // 2, step_us / 2
        tiles, steps = p.batch * ceil_div(p.m, rows) * ceil_div(p.n, columns), ceil_div(p.k, depth)
        most = min(ctas * gpu.sms // tiles, steps) if p.may_split else 1
        for splits in (1, most) if most > 1 else (1,):
            time = costs.wmma(gpu, p, step_us, depth, tiles * splits, splits)
            found.append(Tiling(time, (rows, columns, depth), columns, splits, stages))
    return found
