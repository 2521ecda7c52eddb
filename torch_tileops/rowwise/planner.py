"""From a formula and its operands to a kernel variant, a route and its launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.geometry import Geometry, Target, contiguous_strides
from ..runtime.plan import (
    Buffer,
    Decline,
    KernelSpec,
    Launch,
    Plan,
    Reference,
    buffer_address,
    float32_bits,
    scratch_bytes,
)
from . import tiling
from .contract import (
    ALIGNED,
    COLUMN,
    FINISH,
    FOLD,
    INPUT,
    OUTER_AXES,
    OUTPUT,
    SCALAR,
    SHIFTED,
    STATISTIC,
    STRIDED,
    SUM,
    VECTOR_BYTES,
    WHOLE,
    Config,
    Layout,
    Operand,
    Params,
    View,
)
from .totals import plan_totals

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
MAX_COUNT = 2**30
"""Of rows, and of columns. Their numbers are 32-bit, with room for threads past the end."""
STATE_BYTES = 16
"""The largest state of a formula's trait."""
MIN_PEELED_VECTORS = 8
"""In a shorter row, the head and the tail cost more than scalar accesses do."""
SCALAR_TILE = 8
TUNE = [(1, 0)]
DATA_WORDS = 32
"""Registers for a thread's operands: half of what it may have."""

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
            sums, parts = list(self._sums.values()), (planes if teams else 0, teams, self.width)
            launches += plan_totals(target.gpu, self.name, "SumsOps", sums, *parts, self.allocate)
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
        sizes, (steps,) = _coalesce(self.row_shape, [strides])
        if len(sizes) > 1:
            self._decline = SCATTERED
        return steps[0]

    def _row_launches(
        self, target: Target, reduces: bool, folds_columns: bool
    ) -> tuple[str, list[Launch], int] | Decline:
        with_rows = [use for use in self._uses if use.role in (INPUT, OUTPUT, SCALAR)]
        sizes, coalesced = _coalesce(self.outer_shape, [use.strides for use in with_rows])
        if len(sizes) > OUTER_AXES:
            return SCATTERED
        strides = {use.name: own for use, own in zip(with_rows, coalesced, strict=True)}
        vector, peeled, accesses = self._variant(strides)

        operands, views, words = [], [], {INPUT: 0, COLUMN: 0}
        for use in self._uses:
            size, access = use.dtype.itemsize, accesses.get(use.name, ALIGNED)
            operands.append(Operand(use.name, use.role, use.dtype, access))
            own = strides.get(use.name)
            in_bytes = () if own is None else (*[s * size for s in own], 0, 0, 0)[:OUTER_AXES]
            views.append(View(use.address, use.step * size, in_bytes))
            if use.role in words:
                # Until it is cut out, a shifted vector takes the registers of two.
                words[use.role] += max(vector * size // 4, 1) << (access == SHIFTED)

        held = words[INPUT] + words[COLUMN] * folds_columns
        tiles = tuple([tile for tile in tiling.TILES if tile * held <= DATA_WORDS])
        if self._sums or not tiles:
            tiles = tiling.TILES[:1]
        maps = any(use.role == OUTPUT for use in with_rows)
        work = tiling.Work(
            self.rows,
            self.width // vector,
            tiles if vector > 1 else (SCALAR_TILE,),
            vector if peeled else 1,
            reduces,
            maps,
            bool(self._sums),
        )
        chosen = tiling.choose(target.gpu, work, target.route)
        if isinstance(chosen, Decline):
            return chosen
        route, pieces, layout = chosen
        if self._sums:
            planes = self.allocate((len(self._sums), layout.teams, self.width), torch.float32)
            for i, name in enumerate(self._sums):
                operands.append(Operand(name, SUM, torch.float32))
                views.append(View(planes + 4 * i * layout.teams * self.width, 4))

        early = folds_columns or pieces * sum(words.values()) <= DATA_WORDS
        numbers = tuple(self.numbers)
        config = Config(
            self.formula, tuple(operands), numbers, vector, pieces, peeled, early, TUNE[0]
        )
        kernel = KernelSpec(f"{self.name}_rows", f"{__package__}.kernel_rows", config)
        minor = (*sizes, 1, 1)[: OUTER_AXES - 1]
        fixed = tuple(views), tuple(self.numbers.values()), self.rows, self.width, minor

        def launch(layout: Layout, *phase: Any, cluster: int = 1) -> Launch:
            grid, block = layout.teams * layout.splits, layout.lanes * layout.groups
            return Launch(kernel, grid, block, Params(*fixed, layout, *phase), cluster)

        if route != "split" or not reduces:
            cluster = layout.splits if reduces else 1
            return route, [launch(layout, WHOLE, 0, 0, cluster=cluster)], layout.teams
        self.buffers.append(scratch_bytes(self.rows * layout.splits * STATE_BYTES))
        parts = layout.splits, buffer_address(len(self.buffers) - 1)
        last = layout
        if not maps:
            lanes = max(tiling.whole_lanes(min(layout.splits, tiling.BLOCK)), work.min_lanes)
            last = tiling.arrange(target.gpu, work, lanes, tiling.BLOCK, 0, 1)
        return route, [launch(layout, FOLD, *parts), launch(last, FINISH, *parts)], layout.teams

    def _variant(self, strides: dict[str, list[int]]) -> tuple[int, bool, dict[str, str]]:
        """The elements per access, whether rows are peeled, and how each operand is read."""
        wide = [use for use in self._uses if use.role in (INPUT, OUTPUT)]
        outputs = [use for use in wide if use.role == OUTPUT]
        leader = (outputs or wide)[0]
        vector = VECTOR_BYTES // max([use.dtype.itemsize for use in wide])
        lead = strides[leader.name]
        peeled = math.gcd(self.width, leader.start, *lead) % vector != 0
        accesses = {use.name: STRIDED for use in self._uses if use.step != 1}
        if leader.step != 1 or (peeled and self.width < MIN_PEELED_VECTORS * vector):
            return 1, False, accesses

        for use in self._uses:
            if use.role in (INPUT, COLUMN) and use.step == 1:
                own = strides.get(use.name) or [0] * len(lead)
                lag = math.gcd(use.start - leader.start, *map(int.__sub__, own, lead))
                block = min(vector, VECTOR_BYTES // use.dtype.itemsize)
                accesses[use.name] = SHIFTED if lag % block else ALIGNED
        return vector, peeled, accesses


def _start(x: Geometry) -> int:
    return x.misalignment // x.dtype.itemsize


def _coalesce(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """The fewest axes, fastest first, that number the positions of each tensor as `shape` does."""
    sizes: list[int] = []
    kept: list[list[int]] = [[] for _ in strides]
    for dim in range(len(shape) - 1, -1, -1):
        if shape[dim] == 1:
            continue
        pairs = list(zip(kept, strides, strict=True))
        if sizes and all(own[dim] == axes[-1] * sizes[-1] for axes, own in pairs):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            for axes, own in pairs:
                axes.append(own[dim])
    return sizes, kept
