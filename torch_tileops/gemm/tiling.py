"""Which tile, and how many splits of K, a product gets."""

from typing import NamedTuple

from ..runtime.geometry import Gpu
from ..runtime.plan import ceil_div
from .contract import BOX
from .problem import Problem

SKINNY_ROWS = 128


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    width: int
    splits: int
    stages: int = 32
    band: int = 8
    variant: str = ""
    clustered: bool = False


WGMMA_TILES = [
    (128, 256, 64),
    (128, 208, 64),
    (128, 128, 64),
    (128, 64, 64),
    (64, 128, 64),
    (64, 64, 128),
]


def for_wgmma(gpu: Gpu, p: Problem) -> Tiling:
    best = None
    for tile in WGMMA_TILES:
        tiles = p.batch * ceil_div(p.m, tile[0]) * ceil_div(p.n, tile[1])
        steps = ceil_div(p.k, BOX)
        step = max(tile[0] * tile[1] / 32, (min(tile[0], p.m) + tile[1]) * 2.3)
        for splits in {1, max(1, min(gpu.sms // tiles, steps // 4))}:
            cost = ceil_div(tiles * splits, gpu.sms) * (
                ceil_div(steps, splits) * step + tile[0] * tile[1] / 16
            )
            cost += 4000 * (splits > 1)
            if best is None or cost < best[0]:
                best = cost, Tiling(tile, tile[1], splits)
    assert best is not None
    return best[1]


def for_wmma(gpu: Gpu, p: Problem) -> Tiling:
    if p.is_aligned and p.m > 64 and p.batch * p.m * p.n > 128 * 128 * gpu.sms:
        return Tiling((128, 256, 64 if gpu.shared_bytes > 2**17 else 32), 256, 1, 3)
    tiles = p.batch * ceil_div(p.m, 64) * ceil_div(p.n, 64)
    splits = max(1, min(3 * gpu.sms // tiles, p.k // 256))
    return Tiling((64, 64, 64), 64, splits, 4 if p.is_aligned else 2)
