"""What the planner and the kernels agree on."""

from typing import Any, NamedTuple

import torch

ROW_THREADS = 256
"""Of the kernels that spread and sum rows."""
LOADS = 8
"""In flight for each thread."""


class RouteParams(NamedTuple):
    index: Any
    strides: tuple[Any, Any]
    """In bytes, from token to token and from slot to slot."""
    slots: Any
    k: Any
    ends: Any
    """For each expert, where its rows end once the slots are sorted."""
    rows: Any
    """For each slot, its row."""


class SpreadParams(NamedTuple):
    source: Any
    strides: tuple[Any, Any]
    """In bytes, from token to token and from vector to vector."""
    rows: Any
    out: Any
    tokens: Any
    vectors: Any
    """Of a token."""
    k: Any


class SumConfig(NamedTuple):
    dtype: torch.dtype
    vector: int
    """With 1, a row's elements may have any stride."""
    loads: int
    """Slots whose rows a thread reads at a time."""
    runs: int
    """The vectors that it makes."""
    weights: torch.dtype | None


class SumParams(NamedTuple):
    source: Any
    strides: tuple[Any, Any]
    """In bytes."""
    index: Any
    weights: Any
    weight_strides: tuple[Any, Any]
    out: Any
    rows: Any
    vectors: Any
    threads: Any
    """Both of a row."""
    k: Any
