"""Sums over the rows, of losses or of columns: merges of what the row kernel left in scratch."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..reductions import tiling
from ..reductions.contract import Config, MergeParams, Sink
from ..reductions.planner import MAX_PARTS, PARTS_PER_THREAD
from ..runtime.geometry import Gpu
from ..runtime.plan import KernelSpec, Launch, Reference, ceil_div

COLUMN_PARTS = 32


def plan_totals(
    gpu: Gpu,
    name: str,
    trait: str,
    outputs: list[tuple[Reference, torch.dtype]],
    planes: Any,
    parts: int,
    results: int,
    allocate: Callable[[tuple[int, ...], torch.dtype], Reference],
) -> list[Launch]:
    """`planes` is a float32 array of (outputs, parts, results). `trait` is a class in `traits`."""
    addresses, dtypes = zip(*outputs, strict=True)
    config = Config(trait, torch.float32, torch.float32, dtypes)
    kernel = KernelSpec(f"{name}_totals", f"{__package__}.kernel_totals", config)
    stages = [(planes, parts * results)]
    while parts > MAX_PARTS:
        parts //= PARTS_PER_THREAD
        stages.append((allocate((len(outputs), parts, results), torch.float32), parts * results))

    launches = []
    for (states, count), (scratch, slots) in itertools.pairwise([*stages, (0, 0)]):
        width = slots or results
        parts = ceil_div(count, width)
        tiles = tiling.merge(gpu, width, min(parts, COLUMN_PARTS) if results > 256 else parts)
        params = MergeParams(
            states, count, Sink(addresses, scratch, slots, results, 0, 0), tiles.shift, width
        )
        launches.append(Launch(kernel, tiles.grid, tiles.block, params))
    return launches
