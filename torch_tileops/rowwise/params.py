"""What the planner and the row kernels agree on.

A parameter's field holds an integer or a `Reference` in a plan, and a run-time value in a kernel.
Strides are in bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..expr.stages import Fold
from ..expr.types import Formula

OUTER_AXES = 3
"""Enough for a 4-d tensor in which no dimensions coalesce."""
COLUMN_LOADS = 5
"""In flight per thread that merges column sums, so that a team for each SM takes one round trip."""
PACKED_THREADS = 256
"""The most in a CTA of the packed kernel. Larger ones leave too few to cover each other's loads."""

# What an operand is to a formula.
INPUT, OUTPUT = "input", "output"  # Of the rows' shape.
COLUMN, SUM = "column", "sum"  # One value for each column: read, or summed over the rows.
TABLE = "table"  # Of the rows' shape, but only gathered from.
SCALAR, STATISTIC = "scalar", "statistic"  # One value for each row: read, or written.
NUMBER = "number"  # One value for the call, which is a kernel parameter.
WITH_VECTORS = (INPUT, COLUMN, OUTPUT)  # Those that are moved in vectors.

# How an operand's vectors are reached.
ALIGNED = "aligned"
SHIFTED = "shifted"  # Contiguous, but not in step with the output: cut from two aligned loads.
STRIDED = "strided"
STAGED = "staged"  # Element by element, in a copy in shared memory.

WHOLE = -1
"""The phase of a launch that does everything. On the split route, phase `k` makes round `k` and
stores its partial states, and one more phase finishes."""


class Operand(NamedTuple):
    value: int
    """Its number in the formula."""
    role: str
    dtype: torch.dtype
    position: int = 0
    """Among the outputs, which may share a value."""
    access: str = ALIGNED
    is_shared: bool = False
    """A column operand that is the same for neighbouring rows, but not for all."""

    @property
    def has_strides(self) -> bool:
        return self.is_shared or self.role in (INPUT, OUTPUT, SCALAR, TABLE)


class Config(NamedTuple):
    formula: Formula
    varies: tuple[bool, ...]
    """For each of its values, whether it varies along a row."""
    operands: tuple[Operand, ...]
    numbers: tuple[Operand, ...]
    """Each has the dtype of its kernel parameter."""
    vector: int
    """Elements per access."""
    pieces: int
    """The most vectors that a thread holds of each operand."""
    peeled: bool
    """A row may start and end with elements that do not fill an aligned vector."""
    ahead: int
    """So many pieces of the column operands are loaded with the row, and as many more after each
    piece that is mapped. With none, a piece's are loaded when it is mapped."""
    threads: int
    """The most in a CTA, which decides how many registers each has."""

    @property
    def holds_columns(self) -> bool:
        """All of the column operands are loaded with the row, its head and tail too."""
        return self.ahead == self.pieces

    @property
    def maps(self) -> bool:
        return bool(self.named(OUTPUT, SUM))

    def named(self, *roles: str) -> list[Operand]:
        return [operand for operand in self.operands if operand.role in roles]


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
    *team* of `splits` CTAs holds whole rows. Where columns are summed, each *segment* of the rows
    has sums of its own, and `teams` teams.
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
    margins: tuple[Any, Any]
    """The columns at a row's start and end that no vector may hold. With them, the aligned blocks
    that a shifted vector is cut from lie within the row."""
    layout: Layout
    segment: Any
    """The rows in one."""
    phase: Any
    parts: Any
    """How many partial states each row has in `scratch`: a plane for each field of each round."""
    scratch: Any


class PackedParams(NamedTuple):
    views: tuple[View, ...]
    numbers: tuple[Any, ...]
    rows: Any
    width: Any
    layout: Layout
    """Its `span` counts the rows of a run."""
    areas: tuple[tuple[Any, Any], ...]
    """For each staged operand, where it is in shared memory, and how far on its next run is."""
    tables: Any
    """Where the column sums meet in shared memory."""


class ColumnParams(NamedTuple):
    planes: Any
    """A float32 array of (outputs, segments, teams, width)."""
    outputs: tuple[tuple[Any, Any], ...]
    """Each one's address, and the elements from one segment's sums to the next's."""
    segments: Any
    teams: Any
    width: Any
    ways: Any
    """The base-2 logarithm of the warps that share a column's teams."""


def loop_threads(pieces: int) -> int:
    """In a CTA that sums columns. A thread gets 128 registers for two vectors, or else 168."""
    return 512 if pieces <= 2 else 384


def packed_ctas(sums_columns: bool) -> int:
    """Of `PACKED_THREADS` on a multiprocessor, which leaves a thread 128 registers, or else 64."""
    return 2 if sums_columns else 4


def state_bytes(folds: Sequence[Fold]) -> int:
    """Of one round, padded so that the next round's planes are aligned."""
    return -(-sum(fold.state_bytes for fold in folds) // 8) * 8


def table_bytes(sums: int, columns: int) -> int:
    """The shared memory in which a CTA's threads, which hold `columns` in all, add their sums."""
    return 4 * (sums * columns + sums * columns // 32)
