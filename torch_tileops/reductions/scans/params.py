"""What the planner and the kernels agree on: configurations, parameters and tile sizes."""

from typing import Any, NamedTuple

import torch

from ..params import Source

MAX_LANES = 512
"""The most threads that work on one tile, and of a CTA."""
PIECES = 4
"""Loads that a thread makes of one tile. Four vectors cover the latency of DRAM."""
SCALAR_PIECES = 8
"""Single elements take fewer registers, so more of them fit."""
MAX_VECTOR = 8
"""Elements. Each is widened to at least a register."""


class Config(NamedTuple):
    dtype: torch.dtype
    result: torch.dtype
    vector: int
    """Elements per load and per store."""
    reverse: bool
    """The sums run from the end, as a gradient's do."""

    @property
    def pieces(self) -> int:
        return PIECES if self.vector > 1 else SCALAR_PIECES


class Params(NamedTuple):
    """The scanned dimension is cut into `parts`, of `tiles` tiles each.

    With several parts, a first launch has no `y`, and only writes each part's sum to `totals`.
    """

    source: Source
    y: Any
    out_step: Any
    totals: Any
    tiles: Any
    parts: Any
    lanes_shift: Any
    width_shift: Any
    """The base-2 logarithms of the threads of a tile, and of those side by side across it."""
