"""What the planner and the kernels agree on: configurations, parameters and tile sizes.

A parameter's field holds an integer or a `Reference` in a plan, and a run-time value in a kernel.
"""

from typing import Any, NamedTuple

import torch

from ..primitives.hardware import VECTOR_BYTES

VECTORS_IN_FLIGHT = 4
"""Loads that a thread issues before it uses one. Four cover the latency of DRAM."""
SCALARS_IN_FLIGHT = 8
"""A single element takes a quarter of a vector's registers, so more of them fit."""

COLUMN_THREADS = 256
"""Fixed, since each has a place for its states in shared memory."""
COLUMN_CTAS = 2
"""On a multiprocessor, at least, which leaves a thread 128 registers."""
COLUMNS_PER_THREAD = 8
"""At most. Each column has an accumulator, so registers set the limit."""
SCALAR_COLUMNS_PER_THREAD = 4
"""Each of these also has an address of its own."""

MINOR_AXES = 3
"""With the major one, enough for a 5-d tensor in which no dimensions coalesce."""


class Config(NamedTuple):
    trait: Any
    """The name of a class in `traits`, or a user's trait."""
    acc: torch.dtype
    dtype: torch.dtype
    outputs: tuple[torch.dtype, ...]
    through: torch.dtype | None = None
    """Elements are rounded to this first, as a narrowing `dtype=` argument asks."""
    variant: str = ""
    """The variants "aligned" and "peeled" read vectors, and "scalar" takes any strides."""

    def in_variant(self, variant: str) -> "Config":
        return Config(self.trait, self.acc, self.dtype, self.outputs, self.through, variant)

    @property
    def row_vector(self) -> int:
        """Elements per load in the row kernels."""
        return 1 if self.variant == "scalar" else VECTOR_BYTES // self.dtype.itemsize

    @property
    def row_loads(self) -> int:
        return SCALARS_IN_FLIGHT if self.variant == "scalar" else VECTORS_IN_FLIGHT

    @property
    def column_vector(self) -> int:
        """Elements per load in the column kernel."""
        return min(self.row_vector, COLUMNS_PER_THREAD)

    @property
    def column_units(self) -> int:
        """Loads, side by side, that a thread of the column kernel makes from one row."""
        return SCALAR_COLUMNS_PER_THREAD if self.variant == "scalar" else 1


class Axis(NamedTuple):
    size: Any
    stride: Any
    out_stride: Any


class Outer(NamedTuple):
    """The dimensions that a kernel does not reduce, fastest first. Spare ones have size 1."""

    minor: tuple[Axis, ...]
    stride: Any
    out_stride: Any
    count: Any
    """The product of all their sizes."""


class Source(NamedTuple):
    x: Any
    length: Any
    step: Any
    """The size and the stride of the dimension that the kernel reduces."""
    outer: Outer


class Sink(NamedTuple):
    """Where states go: finished into the outputs, or into scratch for a merge.

    Scratch holds a plane of `slots` values for each field of the state, 64-bit fields first. In
    a plane, part `p` of result `r` is at `p * results + r`.
    """

    outputs: tuple[Any, ...]
    scratch: Any
    slots: Any
    """Zero if this launch finishes the results."""
    results: Any
    count: Any
    scalar: Any
    """These two become `Trait.count` and `Trait.scalar`."""


class Params(NamedTuple):
    """Of the row, xcta and column kernels."""

    source: Source
    sink: Sink
    shift: Any
    """The base-2 logarithm of the threads along a row of the input."""
    splits: Any
    """CTAs that share the reduced dimension."""
    column_out_stride: Any = 0
    """In the output, between the columns of one vector."""


class MergeParams(NamedTuple):
    parts: Any
    slots: Any
    """The scratch that an earlier launch wrote, and the size of its planes."""
    sink: Sink
    shift: Any
    """The base-2 logarithm of the threads for each result."""
    width: Any
    """Slots whose numbers are equal modulo this are combined."""
