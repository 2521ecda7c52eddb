"""Which tile, and how many splits of K, a product gets: those that `costs` finds fastest."""

import math
from typing import NamedTuple

from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from . import costs
from .params import (
    ALONG_M,
    HALF_BYTES,
    LINE_BYTES,
    STRIP_ROWS,
    VECTOR,
    WMMA_PADDING,
    Shape,
    Tile,
    Tiling,
)
from .problem import Problem

SKINNY_ROWS = 128
"""Up to here, one row of tiles covers M, so B is read once and memory is the limit."""
MIN_WIDTH = 32
"""Narrower tiles of B would only read A more often."""
ALONE, PAIRINGS = (0, 0), ((0, 0), (1, 0), (0, 1))

SHAPES = (
    Shape(128, 256, 1, 2),
    Shape(128, 128, 1, 2),
    Shape(128, 128, 1, 1, 2),
    Shape(64, 128, 2, 1),
    Shape(64, 64, 2, 1),
    Shape(64, 32, 4, 1),
    Shape(128, 192, 1, 1, 2),
    Shape(128, 144, 1, 1, 2),
    Shape(128, 224, 1, 2),
    Shape(128, 192, 1, 2),
    Shape(128, 160, 1, 2),
    Shape(128, 96, 1, 2),
    Shape(192, 192, 1, 3),
    Shape(192, 128, 1, 3),
    Shape(192, 96, 1, 3),
)
"""Of WGMMA. The odd widths fill the last wave. Small tiles are deep, to pay for fewer barriers."""
GENERAL = 6
"""To save compiles, only so many take splits of K, or results that are not 16-bit vectors."""
PROMOTING_SHAPES = (
    Shape(256, 128, 1, 2),
    Shape(128, 192, 1, 2),
    Shape(128, 128, 1, 2),
    *SHAPES[3:6],
)
"""These leave registers for a second set of sums."""
WIDENING_SHAPES = (
    Shape(128, 256, 1, 2),
    Shape(128, 192, 1, 2),
    Shape(128, 128, 1, 2),
    Shape(128, 96, 1, 2),
    Shape(128, 64, 1, 2),
    Shape(128, 16, 2, 2),
    Shape(192, 16, 1, 3),
)
"""The weight is A, and the tokens are the columns."""
SHIFTING_SHAPES = (Shape(128, 128, 1, 2), Shape(128, 64, 2, 2), Shape(64, 64, 2, 1))
"""For an odd B. Each box of a phase is a multiple of 128 bytes."""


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
    WmmaShape(Tile(128, 256, 64), 3, 1, 1.25, None),
    WmmaShape(Tile(128, 128, 64), 3, 1, 0.8, 1.43),
    WmmaShape(Tile(64, 64, 64), 4, 3, 0.3, 0.66),
    WmmaShape(Tile(32, 64, 128), 3, 2, 0.5, 0.85),
)
WMMA_GATE_SHAPES = (
    WmmaShape(Tile(128, 128, 64), 3, 1, 1.25, None),
    WmmaShape(Tile(64, 64, 64), 4, 2, 0.5, 1.1),
    WmmaShape(Tile(32, 64, 64), 4, 2, 0.45, 0.8),
)


def wgmma_options(gpu: Gpu, p: Problem, may_split: bool) -> list[Tiling]:
    found, (batch, m, k), n, sms, b_is_k_major = [], p.typical, p.n, gpu.sms, p.b.k_major
    estimate, products, line = costs.wgmma_model(gpu, p), len(p.bs), LINE_BYTES // p.a.itemsize
    widens = p.a.itemsize < p.b.itemsize
    # An only result is stored in vectors at any alignment.
    is_usual = all(
        y.dtype.itemsize == HALF_BYTES and (len(p.results) == 1 or not y.alignment(n) % VECTOR)
        for y in p.results
    )
    shifts = not p.b.is_aligned
    usual = SHIFTING_SHAPES if shifts else SHAPES if is_usual else SHAPES[:GENERAL]
    for shape in WIDENING_SHAPES if widens else PROMOTING_SHAPES if p.promotes else usual:
        if m <= 64 < shape.rows and not widens:
            continue
        tile = Tile(shape.rows, shape.columns // products, shape.lines * line)
        rows, columns, depth = tile
        # MN-major tiles come in whole boxes, and a gate's two must lie side by side.
        multiple = 16 if b_is_k_major or (products == 1 and columns > line) else line
        if columns >= 2 * max(n, 64) or columns % multiple:
            continue
        down, across = math.ceil(batch * p.row_tiles(rows)), ceil_div(n, columns)
        if shape.turns > 1 and down * across <= sms:
            continue
        can_split = may_split and (widens or shifts or shape in SHAPES[:GENERAL])
        most = min(sms // (down * across), ceil_div(k, depth)) if can_split else 1
        for splits in (1, most) if most > 1 else (1,):
            width, stacked = columns, down * splits
            if widens:
                width = min(n, columns)
            elif b_is_k_major and not shifts and (m <= SKINNY_ROWS or across == 1):
                waves = ceil_div(stacked * across, sms)
                width = VECTOR * ceil_div(n, waves * sms // stacked * VECTOR)
                width = min(max(width, MIN_WIDTH), n, columns)
            # The smallest tiles lose by waiting for each other as often as they gain.
            may_pair = min(gpu.max_cluster, sms) > 1 and m >= rows > STRIP_ROWS and width == columns
            for pairs in PAIRINGS if may_pair and not shifts else (ALONE,):
                if pairs == ALONE or (m > rows and p.grouping != ALONG_M, across > 1)[pairs[1]]:
                    tiling = Tiling(0, tile, width, splits, pairs, shape)
                    found.append(Tiling(estimate(tiling), *tiling[1:]))
    return found


def wmma_options(gpu: Gpu, p: Problem) -> list[Tiling]:
    found, is_aligned, products, (batch, _, k) = [], p.is_aligned, len(p.bs), p.typical
    for tile, stages, ctas, aligned_us, shifted_us in (WMMA_SHAPES, WMMA_GATE_SHAPES)[products - 1]:
        step_us, (rows, columns, depth) = aligned_us if is_aligned else shifted_us, tile
        if step_us is None:
            continue
        padded = [x * depth + max(x, depth) * WMMA_PADDING for x in (rows, *[columns] * products)]
        if stages * HALF_BYTES * sum(padded) > gpu.shared_bytes:
            depth, step_us = depth // 2, step_us / 2
        tiles, steps = (
            math.ceil(batch * p.row_tiles(rows)) * ceil_div(p.n, columns),
            ceil_div(k, depth),
        )
        most = min(ctas * gpu.sms // tiles, steps) if p.may_split else 1
        for splits in (1, most) if most > 1 else (1,):
            time = costs.wmma(gpu, p, step_us, depth, tiles * splits, splits)
            found.append(Tiling(time, Tile(rows, columns, depth), columns, splits, stages=stages))
    return found
