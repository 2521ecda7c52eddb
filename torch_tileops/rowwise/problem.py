"""A call of the row kernels, made canonical: its rows, and where each operand lies."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from ..expr.fusion import Fusion, Port
from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Geometry, Target
from ..runtime.layout import contiguous_strides
from ..runtime.op import Deferred
from ..runtime.operands import FLOATS
from ..runtime.plan import Buffer, Decline, Plan, PlanBuilder, Reference, float32_bits

_planner, _library = Deferred(__package__, "planner"), Deferred(__package__, "tracing")

MAX_COUNT = 2**30
"""Of rows, and of columns. Their numbers are 32-bit, with room for threads past the end."""
TOO_MANY = Decline("there are over 2^30 rows; call it on slices of them")
TOO_LONG = Decline("a row has over 2^30 columns")
ARGUMENTS = {"x": "input", "y": "output", "dy": "grad_output", "dsum": "grad_sum"}
"""What a user calls a library function's operands, where that differs."""

ELEMENTS, COLUMNS, ROWS, ONE = "elements", "columns", "rows", "one"
"""What an operand has a value for."""
IMAGES, CHANNELS, GROUPS = "images", "channels", "groups"
"""The same in a group norm."""


class Site(NamedTuple):
    """Where a tensor lies. All but its address is in elements."""

    address: Any
    dtype: torch.dtype
    start: int = 0
    """The address, modulo the widest access."""
    step: int = 1
    """Along a row."""
    strides: Sizes = ()
    """Along the other axes. Without them, all rows have the same place."""


class Number(NamedTuple):
    parameter: Any
    dtype: torch.dtype


class Problem:
    """The rows are the dimensions from `first` up to `end`."""

    def __init__(self, name: str, shape: Sizes, first: int, end: int):
        self.name, self.shape = name, shape
        self._first, self._end = first, end
        self.row_shape, self.outer_shape = shape[first:end], shape[:first] + shape[end:]
        self.rows, self.width = math.prod(self.outer_shape), math.prod(self.row_shape)
        self.builder = PlanBuilder()
        self.decline = (
            TOO_LONG if self.width > MAX_COUNT else TOO_MANY if self.rows > MAX_COUNT else None
        )

    def site(self, name: str, address: Any, dtype: torch.dtype, start: int, strides: Sizes) -> Site:
        """Of a tensor with these strides along all of the problem's dimensions."""
        along = coalesce(self.row_shape, [strides[self._first : self._end]]) if self.width else []
        if len(along) > 1:
            self.refuse(name, "has a row that is not one run in memory; pass a contiguous tensor")
        outer = strides[: self._first] + strides[self._end :]
        return Site(address, dtype, start, along[0].strides[0] if along else 1, outer)

    def refuse(self, name: str, fault: str) -> None:
        self.decline = Decline(f"{ARGUMENTS.get(name, name)} {fault}")

    def allocate(self, shape: Sizes, dtype: torch.dtype, strides: Sizes = ()) -> Reference:
        return self.builder.add(Buffer(shape, strides or contiguous_strides(shape), dtype))

    def planned(
        self, target: Target, fusion: Fusion, inputs: list[Any], outputs: list[Site], results: int
    ) -> Plan | Decline:
        """The first `results` buffers are returned, and the others are scratch."""
        found = self.decline or _planner.launches(self, target, fusion, inputs, outputs)
        if isinstance(found, Decline):
            return found
        return self.builder.plan(found[0], results, found[1])


class LibraryProblem(Problem):
    """One whose formula is a function of `library`. Operands have that function's names."""

    def __init__(self, name: str, shape: Sizes, first: int, end: int):
        super().__init__(name, shape, first, end)
        self._inputs: dict[str, tuple[str, Site | Number]] = {}
        self._outputs: dict[str, tuple[str, Site]] = {}

    def number(self, name: str, value: Any, dtype: torch.dtype = torch.float32) -> None:
        """A float32 is given as a float, and anything else as a kernel parameter."""
        parameter = float32_bits(value) if dtype is torch.float32 else value
        self._inputs[name] = ONE, Number(parameter, dtype)

    def read(self, name: str, x: Geometry | None) -> None:
        if x and self._accepts(name, x, self.shape):
            self._inputs[name] = ELEMENTS, self.site(name, x.address, x.dtype, x.start, x.strides)

    def read_columns(self, name: str, x: Geometry | None) -> None:
        if x and self._accepts(name, x, self.row_shape):
            strides = (0,) * self._first + x.strides + (0,) * (len(self.shape) - self._end)
            self._inputs[name] = COLUMNS, self.site(name, x.address, x.dtype, x.start, strides)

    def read_scalars(self, name: str, dtype: torch.dtype, address: Any, strides: Sizes) -> None:
        """One value for each row."""
        self._inputs[name] = ROWS, Site(address, dtype, strides=strides)

    def skip(self) -> None:
        """The next result is None."""
        self.builder.add(None)

    def write(self, name: str, dtype: torch.dtype, strides: Sizes = ()) -> None:
        strides = strides or contiguous_strides(self.shape)
        address = self.allocate(self.shape, dtype, strides)
        self._outputs[name] = ELEMENTS, self.site(name, address, dtype, 0, strides)

    def write_statistic(self, name: str, address: Any, dtype: torch.dtype = torch.float32) -> None:
        """One value for each row, or for the call. At the address 0 it is not stored."""
        self._outputs[name] = ROWS, Site(address, dtype)

    def sum_columns(self, name: str, dtype: torch.dtype | None) -> None:
        """The next buffer is the sum over the rows, or without a `dtype`, None."""
        if dtype is None:
            self.skip()
        else:
            self._outputs[name] = COLUMNS, Site(self.allocate(self.row_shape, dtype), dtype)

    def plan(self, target: Target, function: Callable[..., Any], results: int) -> Plan | Decline:
        if self.decline:
            return self.decline

        def kinds(operands: dict[str, Any]) -> tuple[Hashable, ...]:
            return tuple([(name, extent, x.dtype) for name, (extent, x) in operands.items()])

        fusion = _library.fusion_of(function, kinds(self._inputs), kinds(self._outputs))
        given = [x for _, x in self._inputs.values()]
        inputs = [
            given[port.position] if isinstance(port, Port) else port for port in fusion.inputs
        ]
        return self.planned(target, fusion, inputs, [y for _, y in self._outputs.values()], results)

    def _accepts(self, name: str, x: Geometry, shape: Sizes) -> bool:
        if x.shape != shape:
            self.refuse(name, f"has the shape {list(x.shape)}, not {list(shape)}")
        elif x.dtype not in FLOATS:
            self.refuse(name, f"is {x.dtype}, not float16, bfloat16 or float32")
        return self.decline is None
