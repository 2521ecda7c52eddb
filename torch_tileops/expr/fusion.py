"""A function of rows as plain, hashable data. It holds no size.

Its *frame* is the space that it runs over: a shape whose last `row_axes` axes make a row, and whose
other axes number the rows. The expression is in float32, with casts where values are rounded.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .graph import Expression, data_args
from .operations import REDUCERS
from .types import Kind, Rank, Type, types_of

Dims = tuple[tuple[int, ...], ...]
"""For each dimension of a tensor, the axes that it is made of. One of size 1 has none."""


class Part(NamedTuple):
    """One of several equal slices of a tensor."""

    dim: int = 0
    number: int = 0
    parts: int = 1


class Port(NamedTuple):
    """Where a value is read or written. A number has no dimensions."""

    position: int
    """Among the arguments, or among the results."""
    dims: Dims = ()
    part: Part = Part()

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple([axis for dim in self.dims for axis in dim])

    def shape(self, frame: Sequence[int]) -> list[int]:
        """Of the whole tensor."""
        shape = [math.prod([frame[axis] for axis in dim]) for dim in self.dims]
        if self.part.parts > 1:
            shape[self.part.dim] *= self.part.parts
        return shape


class Size(NamedTuple):
    """An input that the frame decides: the number of rows, of columns or of both."""

    has_rows: bool
    has_columns: bool
    form: str
    """As an integer it is a "bound", as a float a "count", and as a reciprocal a "share"."""

    def of(self, rows: int, columns: int) -> float:
        count = (rows if self.has_rows else 1) * (columns if self.has_columns else 1)
        return {"bound": count, "count": float(count), "share": 1 / (count or 1)}[self.form]


class Fusion(NamedTuple):
    expression: Expression
    dtypes: tuple[torch.dtype, ...]
    inputs: tuple[Port | Size, ...]
    outputs: tuple[Port, ...]
    orders: tuple[tuple[int, ...], ...]
    """For each result, its dimensions as they lie in memory, innermost first."""
    rank: int
    row_axes: int
    saved: int = 0
    """So many of the last outputs are only there for the backward."""
    group_axes: tuple[int, int, int] | None = None
    """With a group norm: where the axes of samples, of groups and of a group's channels end. These
    have the letters "n", "g" and "d". A tensor may then vary along only a part of the row."""

    @property
    def outer_axes(self) -> int:
        return self.rank - self.row_axes

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return kinds_of(self.dtypes)

    @property
    def types(self) -> tuple[Type, ...]:
        return types_of(self.expression, self.kinds, torch.float32)

    def runs_along_row(self, port: Port | Size) -> bool:
        return isinstance(port, Port) and max(port.axes, default=-1) >= self.outer_axes

    def axes_named(self, letters: str) -> tuple[int, ...]:
        ends = 0, *(self.group_axes or ())
        spans = [range(ends[i], ends[i + 1]) for i in map("ngd".index, letters)]
        return tuple([axis for span in spans for axis in span])


def kinds_of(dtypes: Sequence[torch.dtype]) -> tuple[Kind, ...]:
    return tuple([Kind(dtype, Rank.DIMENSIONED) for dtype in dtypes])


@functools.lru_cache(maxsize=4096)
def per_element(expression: Expression, inputs: tuple[bool, ...]) -> tuple[bool, ...]:
    """For each value, whether it varies along a row, given that for the inputs."""
    varies = list(inputs)
    for node in expression.nodes:
        inherits = node.op not in (*REDUCERS, "gather") and any(varies[i] for i in data_args(node))
        varies.append(inherits or node.op in ("column", "spread"))
    return tuple(varies)


def after_totals(expression: Expression) -> set[int]:
    """The sums over the rows, and what is computed from them."""
    found: set[int] = set()
    for value, node in expression.numbered():
        if node.op == "total" or found.intersection(node.args):
            found.add(value)
    return found
