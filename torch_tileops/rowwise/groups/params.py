"""What the planner and the kernels agree on.

A call runs over samples, channels and *pixels*, and a *plane* is one channel of one sample. It is
made in *passes* over the elements. A pass may leave partial states of folds, one for each plane and
each *split* of the pixels, which a merge then combines.
"""

import enum
from typing import Any, NamedTuple

import torch

from ...expr.types import Formula

THREADS = 128
MAX_WIDTH = THREADS
"""The channels of a CTA. In the end each has a thread that combines its states."""
FIELDS = {"sum": 1, "moments": 4}
"""The float32 values in each kind of state."""


class Access(enum.StrEnum):
    NUMBER = "number"
    """A kernel parameter."""
    PLANE = "plane"
    """One value for a plane. Its strides are those of samples, groups and a group's channels."""
    ELEMENT = "element"
    """Its strides are those of samples, and of channels or pixels: the way that no vector runs."""


class PassConfig(NamedTuple):
    formula: Formula
    """Its outputs are first what is stored, and then what is folded."""
    inputs: tuple[Access, ...]
    stores: tuple[Access, ...]
    folds: tuple[str, ...]
    across_channels: bool
    """A vector's elements are neighbouring channels of a pixel. Otherwise they are pixels."""
    vector: int
    loads: int
    """Vectors of each input that a thread has in flight."""
    resident: int
    streams: bool
    """The elements that it reads and stores should be the first to leave the cache."""


class Strided(NamedTuple):
    address: Any
    strides: tuple[Any, ...]


class PassParams(NamedTuple):
    inputs: tuple[Any, ...]
    stores: tuple[Strided, ...]
    partials: tuple[Any, ...]
    """For each fold, the address of its fields. Each runs over samples, splits and channels."""
    depth: tuple[Any, Any, Any]
    """The channels in a group, with the multiplier and the shift that divide by them."""
    slots: Any
    """The length of a field of the partial states."""
    channels: Any
    pixels: Any
    blocks: Any
    """CTAs along the channels."""
    splits: Any
    turns: Any
    """Batches of `loads` that a thread takes."""
    shift: Any
    """The base-2 logarithm of the threads along a vector's direction, which a warp holds."""
    backwards: Any
    """1 if the pass starts at the end, where the one before has left its data in the cache."""


class Merge(NamedTuple):
    kind: str
    results: tuple[torch.dtype, ...]


class MergeParams(NamedTuple):
    """A result combines a box of the partial states, whose lines are samples and splits."""

    partials: Any
    results: tuple[Any, ...]
    first: Any
    end: Any
    """The CTAs that do this."""
    count: Any
    across: Any
    """The boxes in all, and side by side."""
    lines: Any
    width: Any
