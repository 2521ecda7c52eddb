"""From a formula and its operands to a kernel variant, a route and its launches."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.geometry import Geometry, Target, contiguous_strides
from ..runtime.operands import FLOATS
from ..runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    Reference,
    buffer_address,
    float32_bits,
)
from . import tiling
from .contract import (
    ALIGNED,
    COLUMN,
    FINISH,
    FOLD,
    INPUT,
    MAX_COUNT,
    OUTER_AXES,
    OUTPUT,
    SCALAR,
    SHIFTED,
    STATISTIC,
    STRIDED,
    SUM,
    VECTOR_BYTES,
    WHOLE,
    WITH_ROWS,
    Config,
    Layout,
    Operand,
    Params,
    View,
)
from .totals import column_sums

STATE_BYTES = 16
"""The largest state of a formula's trait."""
MIN_PEELED_ROW = 12
"""In a shorter row, the head and the tail cost more than scalar accesses do."""
SHORT_ROW, SHORT_VECTOR = 96, 4
"""A peeled row needs a lane for each element of a vector, too many for a short row to repay."""
DATA_WORDS = 32
"""Registers for a thread's operands: half of what it may have."""
LOOP_WORDS = 112
"""Those for two rows and the sums, of the 168 that a thread with more than two vectors has."""

SCATTERED = Decline("its dimensions are too far out of order; pass a contiguous tensor")


class Use(NamedTuple):
    """An operand. Its start and its strides are in elements."""

    name: str
    role: str
    dtype: torch.dtype
    address: Any
    start: int = 0
    step: int = 1
    strides: tuple[int, ...] = ()
    """Along each dimension that is not part of a row."""


class RowCall:
    """Collects the operands of a formula whose rows are the dimensions `first` up to `end`."""

    def __init__(self, name: str, formula: str, shape: tuple[int, ...], first: int, end: int):
        self.name, self.formula, self.shape = name, formula, shape
        self._first, self._end = first, end
        self.row_shape, self.outer_shape = shape[first:end], shape[:first] + shape[end:]
        self.rows, self.width = math.prod(self.outer_shape), math.prod(self.row_shape)
        self.buffers: list[Buffer | None] = []
        self.numbers: dict[str, Any] = {"per_column": float32_bits(1 / max(self.width, 1))}
        self._uses: list[Use] = []
        self._sums: dict[str, tuple[Reference, torch.dtype]] = {}
        self._decline: Decline | None = None

    def read(self, name: str, x: Geometry | None) -> None:
        if self._accepts(name, x, self.shape):
            assert x
            self._add_rows(name, INPUT, x.dtype, x.address, _start(x), x.strides)

    def read_columns(self, name: str, x: Geometry | None, role: str = COLUMN) -> None:
        if self._accepts(name, x, self.row_shape):
            assert x
            self._uses.append(Use(name, role, x.dtype, x.address, _start(x), self._step(x.strides)))

    def read_scalars(
        self, name: str, dtype: torch.dtype, address: Reference, strides: tuple[int, ...]
    ) -> None:
        """One value for each row. Without `strides`, all rows have the same one."""
        strides = strides or (0,) * len(self.outer_shape)
        self._uses.append(Use(name, SCALAR, dtype, address, strides=strides))

    def allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None = None
    ) -> Reference:
        self.buffers.append(Buffer(shape, strides or contiguous_strides(shape), dtype))
        return buffer_address(len(self.buffers) - 1)

    def skip(self) -> None:
        """The next result is None."""
        self.buffers.append(None)

    def write(self, name: str, dtype: torch.dtype, strides: tuple[int, ...] | None = None) -> None:
        strides = strides or contiguous_strides(self.shape)
        self._add_rows(name, OUTPUT, dtype, self.allocate(self.shape, dtype, strides), 0, strides)

    def overwrite(self, name: str, x: Geometry) -> None:
        self._add_rows(name, OUTPUT, x.dtype, x.address, _start(x), x.strides)

    def write_statistic(self, name: str, address: Any, dtype: torch.dtype = torch.float32) -> None:
        self._uses.append(Use(name, STATISTIC, dtype, address))

    def sum_columns(self, name: str, dtype: torch.dtype | None) -> None:
        """The next buffer is the sum over the rows, or without a `dtype`, None."""
        if dtype is None:
            self.skip()
        else:
            self._sums[name] = self.allocate(self.row_shape, dtype), dtype

    def plan(
        self, target: Target, results: int, *, reduces: bool = True, folds_columns: bool = False
    ) -> Plan | Decline:
        """The first `results` buffers are returned, and the others are scratch."""
        if self._decline:
            return self._decline
        if self.rows > MAX_COUNT or self.width > MAX_COUNT:
            return Decline(f"there are more than {MAX_COUNT} rows or columns")
        launches: list[Launch] = []
        route, teams = target.route or "resident", 0
        planes = buffer_address(len(self.buffers))  # The next to be allocated.
        if self.rows and self.width:
            found = self._row_launches(target, reduces, folds_columns)
            if isinstance(found, Decline):
                return found
            route, launches, teams = found
        if self._sums and self.width:
            sums = list(self._sums.values())
            launches.append(column_sums(self.name, sums, planes if teams else 0, teams, self.width))
        scratch = tuple([buffer for buffer in self.buffers[results:] if buffer])
        return Plan(route, tuple(self.buffers[:results]), tuple(launches), scratch)

    def _accepts(self, name: str, x: Any, shape: tuple[int, ...]) -> bool:
        if x is None:
            return False
        if not isinstance(x, Geometry) or x.shape != shape:
            self._decline = Decline(f"{name} is not a GPU tensor of shape {list(shape)}")
        elif x.dtype not in FLOATS:
            self._decline = Decline(f"{name} is {x.dtype}, not float16, bfloat16 or float32")
        return self._decline is None

    def _add_rows(
        self,
        name: str,
        role: str,
        dtype: torch.dtype,
        address: Reference,
        start: int,
        strides: tuple[int, ...],
    ) -> None:
        step = self._step(strides[self._first : self._end])
        outer = strides[: self._first] + strides[self._end :]
        self._uses.append(Use(name, role, dtype, address, start, step, outer))

    def _step(self, strides: tuple[int, ...]) -> int:
        if self.width <= 1:
            return 1
        if len(strides) == 1:
            return strides[0]
        dims, _ = _coalesce(self.row_shape, [strides])
        if len(dims) > 1:
            self._decline = SCATTERED
        return strides[dims[0]]

    def _row_launches(
        self, target: Target, reduces: bool, folds_columns: bool
    ) -> tuple[str, list[Launch], int] | Decline:
        sizes, uses = self.outer_shape, self._uses
        if len(sizes) > 1:
            dims, sizes = _coalesce(sizes, [use.strides for use in uses if use.strides])
            if len(sizes) > OUTER_AXES:
                return SCATTERED
            uses = [
                Use(*use[:-1], tuple([use.strides[dim] for dim in dims])) if use.strides else use
                for use in uses
            ]
        leader, vector, peeled = self._variant(uses)

        operands, views = [], []
        words = {INPUT: 0, COLUMN: 0}
        spare = (0,) * (OUTER_AXES - len(sizes))
        for use in uses:
            name, role, dtype, address, _, step, strides = use
            size, access = dtype.itemsize, ALIGNED if step == 1 else STRIDED
            if role in words:
                if step == 1 and vector > 1 and _is_shifted(use, leader, vector, peeled):
                    access = SHIFTED
                # Until it is cut out, a shifted vector takes the registers of two.
                is_doubled = access == SHIFTED and (role == INPUT or not self._sums)
                words[role] += vector * size // 4 << is_doubled
            operands.append(_operand(name, role, dtype, access))
            in_bytes = (*[s * size for s in strides], *spare) if role in WITH_ROWS else ()
            views.append(View(address, step * size, in_bytes))

        tiles = _tiles(vector, words[INPUT], words[COLUMN] * folds_columns, len(self._sums))
        if vector == 1:
            tiles = (tiling.USUAL_TILE if self.width <= tiling.USUAL_TILE else tiling.TILES[-1],)
        work = tiling.Work(
            self.rows,
            self.width // vector,
            vector,
            peeled,
            tiles,
            reduces,
            leader.role == OUTPUT,
            bool(self._sums),
            leader.step != 1,
        )
        chosen = tiling.choose(target.gpu, work, target.route)
        if isinstance(chosen, Decline):
            return chosen
        route, pieces, layout = chosen
        if self._sums:
            planes = self.allocate((len(self._sums) * layout.teams * self.width,), torch.float32)
            for i, name in enumerate(self._sums):
                operands.append(_operand(name, SUM, torch.float32, ALIGNED))
                views.append(View(planes + 4 * i * layout.teams * self.width, 4))

        early = folds_columns or pieces * (words[INPUT] + words[COLUMN]) <= DATA_WORDS
        numbers = tuple(self.numbers)
        config = Config(self.formula, tuple(operands), numbers, vector, pieces, peeled, early)
        kernel = KernelSpec(f"{self.name}_rows", f"{__package__}.kernel_rows", config)
        minor = (*sizes, 1, 1)[: OUTER_AXES - 1]
        fixed = tuple(views), tuple(self.numbers.values()), self.rows, self.width, minor

        def launch(layout: Layout, *phase: Any, cluster: int = 1) -> Launch:
            grid, block = layout.teams * layout.splits, layout.lanes * layout.groups
            return Launch(kernel, grid, block, Params(*fixed, layout, *phase), cluster)

        if route != "split" or not reduces:
            cluster = layout.splits if reduces else 1
            return route, [launch(layout, WHOLE, 0, 0, cluster=cluster)], layout.teams
        states = self.allocate((self.rows * layout.splits * STATE_BYTES,), torch.uint8)
        parts = layout.splits, states
        last = layout if work.maps else tiling.gathering(target.gpu, work, layout.splits)
        return route, [launch(layout, FOLD, *parts), launch(last, FINISH, *parts)], layout.teams

    def _variant(self, uses: list[Use]) -> tuple[Use, int, bool]:
        """The operand that vectors are aligned to, their length, and whether rows are peeled."""
        outputs = [use for use in uses if use.role == OUTPUT]
        wide = outputs + [use for use in uses if use.role == INPUT]
        leader, vector = wide[0], VECTOR_BYTES // max([use.dtype.itemsize for use in wide])
        peeled = math.gcd(self.width, leader.start, *leader.strides) % vector != 0
        if leader.step != 1 or (peeled and self.width < MIN_PEELED_ROW):
            return leader, 1, False
        return leader, SHORT_VECTOR if peeled and self.width < SHORT_ROW else vector, peeled


_operand = functools.cache(Operand)


def _is_shifted(use: Use, leader: Use, vector: int, peeled: bool) -> bool:
    if use.role == COLUMN and peeled:
        return True  # Rarely it is in step with every row, which is not worth another kernel.
    lag = math.gcd(use.start - leader.start, *map(int.__sub__, use.strides, leader.strides))
    return lag % min(vector, VECTOR_BYTES // use.dtype.itemsize) != 0


@functools.cache
def _tiles(vector: int, inputs: int, columns: int, sums: int) -> tuple[int, ...]:
    """Those that fit the registers, given the words that one piece of the operands takes."""
    if sums:
        largest = LOOP_WORDS // (2 * inputs + columns + sums * vector)
        return (2, min(largest, tiling.USUAL_TILE)) if largest > 2 else (2,)
    fitting = [tile for tile in tiling.TILES if tile * (inputs + columns) <= DATA_WORDS]
    return tuple(fitting) or tiling.TILES[:1]


def _start(x: Geometry) -> int:
    return x.misalignment // x.dtype.itemsize


def _coalesce(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], tuple[int, ...]]:
    """The fewest axes that number each tensor's positions as `shape` does, fastest first.

    Returns the dimension whose stride each axis has, and the axes' sizes.
    """
    dims: list[int] = []
    sizes: list[int] = []
    for dim in range(len(shape) - 1, -1, -1):
        if shape[dim] == 1:
            continue
        if dims and all(own[dim] == own[dims[-1]] * sizes[-1] for own in strides):
            sizes[-1] *= shape[dim]
        else:
            dims.append(dim)
            sizes.append(shape[dim])
    return dims, tuple(sizes)
