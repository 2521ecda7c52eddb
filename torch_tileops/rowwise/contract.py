"""What the planner and the row kernel agree on.

A parameter's field holds an integer or a `Reference` in a plan, and a run-time value in a kernel.
Strides are in bytes.
"""

from typing import Any, NamedTuple

import torch

VECTOR_BYTES = 16
MAX_THREADS = 1024
MAX_COUNT = 2**30
"""Of rows, and of columns. Their numbers are 32-bit, with room for threads past the end."""
OUTER_AXES = 3
"""Enough for a 4-d tensor in which no dimensions coalesce."""

# What an operand is to a formula.
INPUT, OUTPUT = "input", "output"  # Of the rows' shape.
COLUMN, SUM = "column", "sum"  # One value for each column: read, or summed over the rows.
TABLE = "table"  # One value for each column, which the formula looks up by itself.
SCALAR, STATISTIC = "scalar", "statistic"  # One value for each row: read, or written.
WITH_ROWS = (INPUT, OUTPUT, SCALAR)  # Those that have strides from row to row.

# How an operand's vectors are reached.
ALIGNED = "aligned"
SHIFTED = "shifted"  # Contiguous, but not in step with the output: cut from two aligned loads.
STRIDED = "strided"

# What a launch does. The split route is the second phase followed by the third.
WHOLE, FOLD, FINISH = range(3)


class Operand(NamedTuple):
    name: str
    role: str
    dtype: torch.dtype
    access: str = ALIGNED


class Config(NamedTuple):
    formula: str
    """The name of a class in `formulas`."""
    operands: tuple[Operand, ...]
    numbers: tuple[str, ...]
    """The run-time numbers that the call has. A formula leaves out the terms of the others."""
    vector: int
    """Elements per access."""
    pieces: int
    """The most vectors that a thread holds of each operand."""
    peeled: bool
    """A row may start and end with elements that do not fill an aligned vector."""
    early: bool
    """Column operands are loaded with the row, and not one piece at a time when it is mapped."""

    def named(self, role: str) -> list[Operand]:
        return [operand for operand in self.operands if operand.role == role]


class View(NamedTuple):
    address: Any
    """Zero for a statistic that is not wanted."""
    step: Any
    """From one column to the next."""
    strides: tuple[Any, ...] = ()
    """Along the outer axes, fastest first. Statistics are dense, and columns have none."""


class Layout(NamedTuple):
    """How rows are dealt to threads.

    A *group* of `lanes` threads holds `span` vectors of a row, and a CTA has `groups` of them. A
    *team* of `splits` CTAs holds whole rows.
    """

    lanes: Any
    groups: Any
    span: Any
    splits: Any
    teams: Any


class Params(NamedTuple):
    views: tuple[View, ...]
    numbers: tuple[Any, ...]
    rows: Any
    width: Any
    minor: tuple[Any, ...]
    """The sizes of all outer axes but the slowest."""
    layout: Layout
    phase: Any
    parts: Any
    """How many partial states each row has in `scratch`, which has a plane for each field."""
    scratch: Any


class ColumnParams(NamedTuple):
    planes: Any
    """A float32 array of (outputs, teams, width)."""
    outputs: tuple[Any, ...]
    teams: Any
    width: Any


def loop_threads(pieces: int) -> int:
    """In a CTA that sums columns. A thread gets 128 registers for two vectors, or else 168."""
    return 512 if pieces <= 2 else 384
