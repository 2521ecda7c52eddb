"""Which tile, and how many splits of K, a product gets: those that a model finds fastest."""

from typing import NamedTuple

from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from .contract import BOX
from .problem import Problem, round_up


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    width: int
    splits: int
    stages: int = 32
    band: int = 16
    variant: str = ""


WGMMA_TILES = [
    (128, 256, 64),
    (128, 208, 64),
    (128, 128, 64),
    (128, 64, 128),
    (64, 128, 128),
    (64, 64, 128),
]


def wgmma_options(gpu: Gpu, p: Problem) -> list[tuple[float, Tiling]]:
    found = []
    for tile in WGMMA_TILES:
        rows, columns, depth = tile
        if rows > 64 >= p.m or columns >= 2 * max(p.n, 64):
            continue
        down, across = p.batch * ceil_div(p.m, rows), ceil_div(p.n, columns)
        steps = ceil_div(p.k, depth)
        for splits in {1, max(1, min(gpu.sms // (down * across), steps))}:
            waves, width = ceil_div(down * across * splits, gpu.sms), columns
            if p.b.k_major and (p.m <= 128 or across == 1):
                width = round_up(ceil_div(p.n, waves * gpu.sms // (down * splits)), 8)
                width = min(max(width, 32), round_up(p.n, 8))
            step = max(rows * columns * 0.021, (min(rows, p.m) + width) * 1.5, 95) * depth / BOX
            cost = waves * (ceil_div(steps, splits) * step + rows * columns * 0.03)
            cost += (splits > 1) * (1300 + p.batch * splits * p.m * p.n * 0.002)
            found.append((cost, Tiling(tile, width, splits)))
    return sorted(found)


def for_wgmma(gpu: Gpu, p: Problem) -> Tiling:
    return wgmma_options(gpu, p)[0][1]


def for_wmma(gpu: Gpu, p: Problem) -> Tiling:
    if p.is_aligned and p.m > 64 and p.batch * p.m * p.n > 128 * 128 * gpu.sms:
        return Tiling((128, 256, 64 if gpu.shared_bytes > 2**17 else 32), 256, 1, 3)
    tiles = p.batch * ceil_div(p.m, 64) * ceil_div(p.n, 64)
    splits = max(1, min(3 * gpu.sms // tiles, p.k // 256))
    return Tiling((64, 64, 64), 64, splits, 4)
