"""What the planner and the kernels agree on: configurations, parameters and sizes."""

from typing import Any, NamedTuple

import torch

from ..primitives.hardware import WARP
from ..reductions.params import Source

MAX_K = 2048
"""The candidates for so many, with their slack, take 32 KiB of shared memory."""
MAX_LENGTH = 2**30
"""Positions in a row are 32-bit, and need room to step past its end."""
RANK_BYTES = 8

WARP_ROUTE_THREADS = 128
MIN_LANES = 4
"""Of a row on the warp route. Four indices fill a sector of 32 bytes when they are stored."""
ELEMENTS_PER_LANE, MAX_ELEMENTS_PER_LANE = 16, 32
"""On the warp route, where they stay in registers: the fastest, and with a whole warp the most."""


class Config(NamedTuple):
    dtype: torch.dtype
    vector: int
    """Elements per load: those of 16 bytes, or 1, which takes any step."""
    largest: bool = True
    width: int = 0
    """On the warp route: the power of two to which rows are padded."""
    settings: tuple[torch.dtype | None, ...] = ()
    """For sampling: the dtype of each of the `Settings`, or None for a number."""

    @property
    def lanes(self) -> int:
        return min(max(self.width // ELEMENTS_PER_LANE, MIN_LANES), WARP)


class TopkParams(NamedTuple):
    source: Source
    values: Any
    indices: Any
    out_step: Any
    k: Any
    ctas: Any = 1
    """Of a row."""
    capacity: Any = 0
    """The most candidates that a CTA has room for."""


class Settings(NamedTuple):
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


class SampleParams(NamedTuple):
    source: Source
    tokens: Any
    settings: Settings
    """Each is a number and 0, or the address of a value for each row and their stride."""
    random: tuple[Any, ...]
    ctas: Any
