"""What a benchmark case is, and the floor and the target that it is judged by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

LAUNCH_US = 1.5
BYTES_PER_US = 3.15e6
FLOPS_PER_US = 800e6
"""The three were measured on an H100 80GB."""

SHORT_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    inputs: Callable[[str], tuple[torch.Tensor, ...]]
    """Draws the arguments on a device. Those that require a gradient get one in the timing."""
    ours: Function
    eager: Function
    recorded_target: float | None = None
    """The target with every peer timed, on an H100 80GB under torch 2.11."""
    bytes_moved: int | None = None
    """By default, every input and every output once."""
    flops: int = 0
    peers: Mapping[str, Callable[[], Function]] = field(default_factory=dict)
    """Libraries by name. Each entry imports its library and returns the function to time."""
    few_rows: bool = False
    """Lets tuned Inductor use cooperative reductions."""

    def floor(self, bytes_moved: int) -> float:
        return LAUNCH_US + max(bytes_moved / BYTES_PER_US, self.flops / FLOPS_PER_US)

    def target(self, floor: float, best_peer: float) -> float:
        """Level with the best peer, and near the floor where every peer is far from it."""
        near_peer, near_floor = (1.05, 1.40) if self.flops else (1.03, 1.15)
        return min(near_peer * best_peer + 0.2, near_floor * floor + 2.5)
