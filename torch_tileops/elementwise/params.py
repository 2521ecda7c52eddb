"""What the planner and the kernels agree on.

Work is cut into units: `vector` elements that are neighbours in the outputs. The outputs of one
launch share their strides, so per-operand tuples hold them once, ahead of the tensor inputs.
"""

import enum
from typing import Any, NamedTuple

from ..expr.types import Formula


class Access(enum.StrEnum):
    """How the elements of a unit are read from one input."""

    SCALAR = "scalar"
    """A kernel parameter."""
    ELEMENT = "element"
    """One element serves the whole unit."""
    VECTOR = "vector"
    """They are neighbours in memory."""
    GATHERED = "gathered"
    """Each is found and loaded on its own."""
    STAGED = "staged"
    """They lie in different rows, and pass through shared memory."""


class Tile(NamedTuple):
    """A transposing CTA's share of the outputs."""

    units: int
    """Along a row."""
    rows: int


class Config(NamedTuple):
    formula: Formula
    accesses: tuple[Access, ...]
    """One for each input."""
    vector: int
    access_bytes: int
    """A unit that is wider than this takes several accesses."""
    peel: int
    """Units start at output addresses that are aligned to this many elements, and inputs are at
    any alignment. If 0, rows are whole units and every vector is aligned. The flat kernel ignores
    it, and always peels."""
    minor_axes: int
    threads: int
    units_per_thread: int
    resident: int = 1
    """Registers are capped so that this many CTAs fit a multiprocessor."""
    tile: Tile | None = None


class Axis(NamedTuple):
    """A digit of the number of a unit, a tile or a gathered element.

    `n * multiplier >> shift` is `n // size`. Strides are in elements, and offsets fit 32 bits.
    """

    size: Any
    multiplier: Any
    shift: Any
    strides: tuple[Any, ...]


class Params(NamedTuple):
    outputs: tuple[Any, ...]
    inputs: tuple[Any, ...]
    """Addresses, and for `Access.SCALAR` values."""
    extents: tuple[Any, ...]
    """With a `peel`, the elements from each tensor input's first to past its last."""
    minor: tuple[Axis, ...]
    """Innermost first. Those of size 1 are padding."""
    major: tuple[Any, ...]
    """The strides of the outermost axis."""
    cross: tuple[Any, ...]
    """In a tile, each operand's stride in the direction in which it is not read."""
    length: Any
    """Of a row of the outputs, in elements."""
    count: Any
    """Of the units in the launch. With tiles, of the rows in a matrix. Unused when flat."""
