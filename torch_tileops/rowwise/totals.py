"""The launches that finish a sum over the rows, from what the row kernel left in scratch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..reductions import tiling
from ..reductions.contract import Config, MergeParams, Sink
from ..reductions.planner import MAX_PARTS, PARTS_PER_THREAD
from ..runtime.geometry import Gpu
from ..runtime.plan import KernelSpec, Launch, Reference, ceil_div
from .contract import MAX_THREADS, ColumnParams

Outputs = Sequence[tuple[Reference, torch.dtype]]


def column_sums(name: str, outputs: Outputs, planes: Any, teams: int, width: int) -> Launch:
    addresses, dtypes = zip(*outputs, strict=True)
    kernel = KernelSpec(f"{name}_columns", f"{__package__}.kernel_columns", dtypes)
    grid = len(outputs) * ceil_div(width, tiling.WARP)
    return Launch(kernel, grid, MAX_THREADS, ColumnParams(planes, addresses, teams, width))


def loss_totals(
    gpu: Gpu,
    outputs: Outputs,
    planes: Reference,
    rows: int,
    allocate: Callable[[tuple[int, ...], torch.dtype], Reference],
) -> list[Launch]:
    """Merges the rows' losses into a sum, or with their weights into a mean and its divisor."""
    addresses, dtypes = zip(*outputs, strict=True)
    config = Config(
        "SumsOps" if len(outputs) == 1 else "WeightedMeanOps", torch.float32, torch.float32, dtypes
    )
    kernel = KernelSpec("cross_entropy_total", f"{__package__}.kernel_total", config)
    stages: list[tuple[Any, int]] = [(planes, rows)]
    while rows > MAX_PARTS:
        rows //= PARTS_PER_THREAD
        stages.append((allocate((len(outputs), rows), torch.float32), rows))

    launches = []
    for (states, count), (scratch, slots) in itertools.pairwise([*stages, (0, 0)]):
        sink, width = Sink(addresses, scratch, slots, 1, 0, 0), slots or 1
        tiles = tiling.merge(gpu, width, ceil_div(count, width))
        params = MergeParams(states, count, sink, tiles.shift, width)
        launches.append(Launch(kernel, tiles.grid, tiles.block, params))
    return launches
