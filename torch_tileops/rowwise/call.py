"""How an op's planner states its call: a formula, and the operands that it reads and writes."""

import math
from typing import Any

import torch

from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Geometry, Target, contiguous_strides
from ..runtime.op import Deferred
from ..runtime.operands import FLOATS
from ..runtime.plan import Buffer, Decline, Plan, Reference, buffer_address, float32_bits
from .contract import COLUMN, INPUT, MAX_COUNT, OUTPUT, SCALAR, STATISTIC

_planner = Deferred(__package__, "planner")

TOO_MANY = Decline("there are over 2^30 rows; call it on slices of them")
TOO_LONG = Decline("a row has over 2^30 columns")
ARGUMENTS = {"x": "input", "y": "output", "dy": "grad_output", "dsum": "grad_sum"}
"""What a user calls a formula's operands, where that differs."""

Kind = tuple[str, str, torch.dtype]
"""An operand's name, role and dtype."""
Site = tuple[Any, int, int, Sizes]
"""Its address. In elements, its start, its step along a row and its strides outside of one."""


class RowCall:
    """The rows are the dimensions from `first` up to `end`."""

    def __init__(self, name: str, formula: str, shape: Sizes, first: int, end: int):
        self.name, self.formula, self.shape = name, formula, shape
        self._first, self._end = first, end
        self.row_shape, self.outer_shape = shape[first:end], shape[:first] + shape[end:]
        self.rows, self.width = math.prod(self.outer_shape), math.prod(self.row_shape)
        self.buffers: list[Buffer | None] = []
        self.kinds: list[Kind] = []
        self.sites: list[Site] = []
        self.numbers = {("per_column", torch.float32): float32_bits(1 / (self.width or 1))}
        self.sums: dict[str, tuple[Reference, torch.dtype]] = {}
        self.decline = (
            TOO_LONG if self.width > MAX_COUNT else TOO_MANY if self.rows > MAX_COUNT else None
        )

    def number(self, name: str, value: Any, dtype: torch.dtype = torch.float32) -> None:
        """A float32 is given as a float, and anything else as a kernel parameter."""
        self.numbers[name, dtype] = float32_bits(value) if dtype is torch.float32 else value

    def read(self, name: str, x: Geometry | None) -> None:
        if x and self._accepts(name, x, self.shape):
            self._add_rows((name, INPUT, x.dtype), x.address, x.start, x.strides)

    def read_columns(self, name: str, x: Geometry | None, role: str = COLUMN) -> None:
        if x and self._accepts(name, x, self.row_shape):
            self.kinds.append((name, role, x.dtype))
            self.sites.append((x.address, x.start, self._step(name, x.strides), ()))

    def read_scalars(self, name: str, dtype: torch.dtype, address: Any, strides: Sizes) -> None:
        """One value for each row. Without `strides`, all rows have the same one."""
        self.kinds.append((name, SCALAR, dtype))
        self.sites.append((address, 0, 1, strides or (0,) * len(self.outer_shape)))

    def allocate(self, shape: Sizes, dtype: torch.dtype, strides: Sizes = ()) -> Reference:
        self.buffers.append(Buffer(shape, strides or contiguous_strides(shape), dtype))
        return buffer_address(len(self.buffers) - 1)

    def skip(self) -> None:
        """The next result is None."""
        self.buffers.append(None)

    def write(self, name: str, dtype: torch.dtype, strides: Sizes = ()) -> None:
        strides = strides or contiguous_strides(self.shape)
        self._add_rows((name, OUTPUT, dtype), self.allocate(self.shape, dtype, strides), 0, strides)

    def overwrite(self, name: str, x: Geometry) -> None:
        self._add_rows((name, OUTPUT, x.dtype), x.address, x.start, x.strides)

    def write_statistic(self, name: str, address: Any, dtype: torch.dtype = torch.float32) -> None:
        self.kinds.append((name, STATISTIC, dtype))
        self.sites.append((address, 0, 1, ()))

    def sum_columns(self, name: str, dtype: torch.dtype | None) -> None:
        """The next buffer is the sum over the rows, or without a `dtype`, None."""
        if dtype is None:
            self.skip()
        else:
            self.sums[name] = self.allocate(self.row_shape, dtype), dtype

    def plan(
        self, target: Target, results: int, *, reduces: bool = True, folds_columns: bool = False
    ) -> Plan | Decline:
        """The first `results` buffers are returned, and the others are scratch."""
        found = self.decline or _planner.launches(self, target, reduces, folds_columns)
        if isinstance(found, Decline):
            return found
        return Plan(found[0], tuple(self.buffers[:results]), found[1], (*self.buffers[results:],))

    def _accepts(self, name: str, x: Geometry, shape: Sizes) -> bool:
        if x.shape != shape:
            self._refuse(name, f"has the shape {list(x.shape)}, not {list(shape)}")
        elif x.dtype not in FLOATS:
            self._refuse(name, f"is {x.dtype}, not float16, bfloat16 or float32")
        return self.decline is None

    def _refuse(self, name: str, fault: str) -> None:
        self.decline = Decline(f"{ARGUMENTS.get(name, name)} {fault}")

    def _add_rows(self, kind: Kind, address: Reference, start: int, strides: Sizes) -> None:
        step = self._step(kind[0], strides[self._first : self._end])
        self.kinds.append(kind)
        self.sites.append((address, start, step, strides[: self._first] + strides[self._end :]))

    def _step(self, name: str, strides: Sizes) -> int:
        if self.width <= 1:
            return 1
        if len(strides) == 1:
            return strides[0]
        dims = coalesce(self.row_shape, [strides])
        if len(dims) > 1:
            self._refuse(name, "has a row that is not one run in memory; pass a contiguous tensor")
        return dims[0].strides[0]
