"""From a problem and its formula to a kernel variant, a route and its launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..expr.fusion import Fusion, Size
from ..primitives.hardware import MAX_THREADS, VECTOR_BYTES, WARP
from ..runtime.dims import Sizes, coalesce
from ..runtime.geometry import Target
from ..runtime.plan import Decline, KernelSpec, Launch, ceil_div, ceil_power_of_two, float32_bits
from . import tiling
from .params import (
    ALIGNED,
    COLUMN,
    COLUMN_LOADS,
    INPUT,
    NUMBER,
    OUTER_AXES,
    OUTPUT,
    PACKED_THREADS,
    SHIFTED,
    STAGED,
    STRIDED,
    SUM,
    WHOLE,
    WITH_VECTORS,
    ColumnParams,
    Config,
    Layout,
    PackedParams,
    Params,
    View,
    loop_threads,
    state_bytes,
    table_bytes,
)
from .problem import MAX_COUNT, Number, Problem, Site
from .schedule import Schedule, schedule_of

MIN_PEELED_ROW = 24
"""In a shorter row, the head and the tail cost more than scalar accesses do."""
MAX_VECTOR = 8
"""Elements. Each takes a register while it is computed, however narrow it is in memory."""
DATA_WORDS = 32
"""Registers for a thread's operands: half of what it may have."""
ROOMY_ADDRESSES = 3
"""With those full, the rest holds the addresses of so many operands that differ between rows."""
SPARE_WORDS = 8
"""Two pieces of column operands may take so many more, which saves long rows up to 15%."""
LOOP_WORDS = 112
"""Those for two rows and the sums, of the 168 that a thread with more than two vectors has."""

SCATTERED = Decline("its dimensions are too far out of order; pass a contiguous tensor")
NOT_DENSE = Decline("the route 'packed' needs contiguous tensors")
TOO_MANY_SUMS = Decline("too many of its arguments need a gradient that is summed over the rows")

Found = tuple[str, tuple[Launch, ...]]
"""A route and its launches."""


class Sum(NamedTuple):
    """An output that is summed over the rows of each segment."""

    segments: int
    stride: int
    """From one segment's sums to the next's."""
    site: Site


class Alignment(NamedTuple):
    vector: int
    peeled: bool
    accesses: tuple[str, ...]
    margins: tuple[int, int]


def launches(
    problem: Problem,
    target: Target,
    fusion: Fusion,
    inputs: Sequence[Site | Number | Size],
    outputs: Sequence[Site],
    is_tail: bool = False,
) -> Found | Decline:
    given = [_number(x, problem) if isinstance(x, Size) else x for x in inputs]
    numbers = tuple([x.dtype if isinstance(x, Number) else None for x in given])
    schedule = schedule_of(fusion, numbers, target.gpu.arch)
    if isinstance(schedule, Decline):
        return schedule
    tail = schedule.tail
    dtypes = tail.planes if tail else ()
    planes = [Site(problem.allocate((problem.rows,), dtype), dtype) for dtype in dtypes]
    found = _Planner(problem, target, schedule, given, [*outputs, *planes]).launches(is_tail)
    if tail is None or isinstance(found, Decline):
        return found
    rest = Problem(f"{problem.name}_total", (problem.rows,), 0, 1)
    rest.builder = problem.builder
    operands = [*planes, *[given[i] for i in tail.inputs]], [outputs[i] for i in tail.outputs]
    last = launches(rest, target._replace(route=None), tail.fusion, *operands, is_tail=True)
    return last if isinstance(last, Decline) else (found[0], found[1] + last[1])


def _number(size: Size, problem: Problem) -> Number:
    value = size.of(problem.rows, problem.width)
    if size.form == "bound":
        return Number(value, torch.int64)
    return Number(float32_bits(value), torch.float32)


class _Planner:
    """`operands` and `sites` go side by side. The sums come after them, and have no site."""

    def __init__(
        self,
        problem: Problem,
        target: Target,
        schedule: Schedule,
        inputs: Sequence[Any],
        outputs: Sequence[Site],
    ) -> None:
        self.problem, self.target, self.schedule = problem, target, schedule
        pairs = [(operand, inputs[i]) for i, operand in schedule.inputs]
        pairs += [(operand, outputs[i]) for i, operand in schedule.outputs]
        self.numbers = {o: number.parameter for o, number in pairs if o.role == NUMBER}
        self.operands = [o for o, _ in pairs if o.role not in (NUMBER, SUM)]
        nowhere = (0,) * len(problem.outer_shape)
        self.sites: list[Site] = [
            site._replace(strides=(site.strides or nowhere) if o.has_strides else ())
            for o, site in pairs
            if o.role not in (NUMBER, SUM)
        ]
        self.summed = [(o, site) for o, site in pairs if o.role == SUM]
        self.with_vectors = [i for i, o in enumerate(self.operands) if o.role in WITH_VECTORS]
        self.with_rows = [
            i for r in (OUTPUT, INPUT) for i, o in enumerate(self.operands) if o.role == r
        ]
        """Vectors are aligned to the first of these."""
        self.maps = bool(self.summed) or any(o.role == OUTPUT for o in self.operands)
        is_wide = self.maps or schedule.rounds
        self.width = problem.width if is_wide else 1

    def launches(self, is_tail: bool) -> Found | Decline:
        problem, route = self.problem, self.target.route
        sums = [self._sum(site) for _, site in self.summed]
        if None in sums:
            return SCATTERED
        order = sorted(range(len(sums)), key=lambda i: sums[i][0])  # type: ignore[index]
        self.sums: list[Sum] = [sums[i] for i in order]  # type: ignore[misc]
        self.summed = [self.summed[i] for i in order]
        self.segments = max([each.segments for each in self.sums], default=1)
        if not problem.rows or (self.maps and not self.width):
            return route or "resident", self._merges(0, 0) if self.width else ()
        self.sizes, self.sites = _coalesced(problem.outer_shape, self.sites)
        if len(self.sizes) > OUTER_AXES:
            return SCATTERED
        if is_tail:  # One kernel serves any number of rows.
            return self._in_registers(self._singly(), tiling.TILES[-1:])
        alignment = self._align()
        is_ragged = alignment.peeled or alignment.vector == 1
        if route == "packed" or (is_ragged and not route and self.width <= tiling.PACKED_ROW):
            found = self._packed() if self._is_dense() else NOT_DENSE
            if route or not isinstance(found, Decline):
                return found
        return self._in_registers(alignment, self._tiles(alignment))

    def _sum(self, site: Site) -> Sum | None:
        """A segment's rows all have the same place in the output."""
        kept = len([stride for stride in site.strides if stride])
        runs = coalesce(self.problem.outer_shape[:kept], [site.strides[:kept]]) if kept else []
        size, (stride,) = runs[0] if runs else (1, (0,))
        fits = len(runs) <= 1 and site.step == 1 and size * self.width <= MAX_COUNT
        return Sum(size, stride, site) if fits else None

    def _singly(self) -> Alignment:
        accesses = [ALIGNED if site.step == 1 else STRIDED for site in self.sites]
        return Alignment(1, False, tuple(accesses), (0, 0))

    def _align(self) -> Alignment:
        singly, width = self._singly(), self.width
        if not self.with_rows:
            return singly
        widest = max(self.operands[i].dtype.itemsize for i in self.with_rows)
        vector, leader = min(VECTOR_BYTES // widest, MAX_VECTOR), self.sites[self.with_rows[0]]
        peeled = math.gcd(width, leader.start, *leader.strides) % vector != 0
        accesses, before, after = list(singly.accesses), 0, 0
        for i in self.with_vectors:
            role, (_, dtype, start, step, strides) = self.operands[i].role, self.sites[i]
            block = min(vector, VECTOR_BYTES // dtype.itemsize)
            lag = math.gcd(start - leader.start, *map(int.__sub__, strides, leader.strides))
            if role == OUTPUT and (step != 1 or lag % block):
                return singly
            # Rarely a column operand is in step with every peeled row, which is not worth a kernel.
            if step != 1 or not (lag % block or (role == COLUMN and peeled)):
                continue
            if vector * dtype.itemsize < 4:  # Too short to be cut out of words.
                accesses[i] = STRIDED
                continue
            accesses[i] = SHIFTED
            # The most columns that any row has outside of its whole, aligned blocks.
            period = math.gcd(block, *strides)
            before = max(before, -start % period + block - period)
            after = max(after, (start + width) % period + block - period)
        peeled = peeled or SHIFTED in accesses
        # The rows that a thread takes in turns must share an alignment.
        drifts = self.sums and len(coalesce(self.sizes[::-1], [leader.strides[::-1] or (0,)])) > 1
        if leader.step != 1 or (peeled and (width < MIN_PEELED_ROW or drifts)):
            return singly
        return Alignment(vector, peeled, tuple(accesses), (before, after))

    def _is_dense(self) -> bool:
        sites = [self.sites[i] for i in self.with_vectors]
        is_flat = len(self.sizes) == 1 and self.segments == 1 and bool(self.with_rows)
        return is_flat and all(x.step == 1 and x.strides in ((), (self.width,)) for x in sites)

    def _words(self, alignment: Alignment) -> tuple[int, int]:
        """The registers that one piece takes of the inputs, and of the column operands."""
        words = {INPUT: 0, COLUMN: 0}
        for operand, access in zip(self.operands, alignment.accesses, strict=True):
            if operand.role in words:
                # Until it is cut out, a shifted vector takes the registers of two.
                is_doubled = access == SHIFTED and (operand.role == INPUT or not self.sums)
                own = alignment.vector * operand.dtype.itemsize // 4
                words[operand.role] += own * (2 if is_doubled else 1)
        return words[INPUT], words[COLUMN]

    def _holds_columns(self) -> bool:
        return self.schedule.folds_columns or bool(self.sums)

    def _tiles(self, alignment: Alignment) -> tuple[int, ...]:
        """Those that fit the registers."""
        inputs, columns = self._words(alignment)
        columns *= self._holds_columns()
        if alignment.vector == 1:
            is_small = self.width <= tiling.USUAL_TILE or len(self.with_vectors) > 6
            return (tiling.USUAL_TILE if is_small else tiling.TILES[-1],)
        if self.sums:
            largest = LOOP_WORDS // (2 * inputs + columns + len(self.sums) * alignment.vector)
            return (2, min(largest, tiling.USUAL_TILE)) if largest > 2 else (2,)
        fitting = [tile for tile in tiling.TILES if tile * (inputs + columns) <= DATA_WORDS]
        return tuple(fitting) or tiling.TILES[:1]

    def _in_registers(self, alignment: Alignment, tiles: tuple[int, ...]) -> Found | Decline:
        vector, peeled, accesses, margins = alignment
        gpu, rows, width, rounds = (
            self.target.gpu,
            self.problem.rows,
            self.width,
            self.schedule.rounds,
        )
        edges = 0
        if peeled:
            edges = sum(margins) + 2 * (vector - 1)
            edges -= (edges - width) % vector  # The rest of a row is whole vectors.
        words = self._words(alignment)
        addresses = sum(self.operands[i].has_strides for i in self.with_vectors)
        work = tiling.Work(
            rows=rows,
            segments=self.segments,
            vectors=width // vector,
            vector=vector,
            edges=edges,
            tiles=tiles,
            is_crowded=tiles[-1] * words[0] >= DATA_WORDS and addresses > ROOMY_ADDRESSES,
            reduces=bool(rounds),
            rereads=self.maps or len(rounds) > 1,
            sums_columns=bool(self.sums),
            is_strided=bool(self.with_rows) and self.sites[self.with_rows[0]].step != 1,
        )
        chosen = tiling.choose(gpu, work, self.target.route)
        if isinstance(chosen, Decline):
            return chosen
        route, pieces, layout = chosen
        held = loop_threads(pieces) * (pieces * vector + 2 * peeled)
        if table_bytes(len(self.sums), held) + self._combiner_bytes() > gpu.shared_bytes:
            return TOO_MANY_SUMS
        ahead = pieces if self._holds_columns() else _ahead(pieces, *words)
        threads = work.most_threads(pieces)
        kernel = self._kernel("rows", accesses, vector, pieces, peeled, ahead, threads)
        views, merges = self._views(layout.teams)
        minor = (*self.sizes, 1, 1)[: OUTER_AXES - 1]
        fixed = views, tuple(self.numbers.values()), rows, width, minor, margins

        def launch(layout: Layout, *phase: object, cluster: int = 1) -> Launch:
            grid, block = self.segments * layout.teams * layout.splits, layout.lanes * layout.groups
            params = Params(*fixed, layout, rows // self.segments, *phase)
            return Launch(kernel, grid, block, params, cluster)

        if route != "split" or not rounds:
            cluster = layout.splits if rounds else 1
            return route, (launch(layout, WHOLE, 0, 0, cluster=cluster), *merges)
        size = rows * layout.splits * sum(map(state_bytes, rounds))
        parts = layout.splits, self.problem.builder.scratch(size)
        last = layout if self.maps else tiling.gathering(gpu, work, layout.splits)
        folds = [launch(layout, phase, *parts) for phase in range(len(rounds))]
        return route, (*folds, launch(last, len(rounds), *parts), *merges)

    def _combiner_bytes(self) -> int:
        return tiling.combiner_bytes(sum(map(state_bytes, self.schedule.rounds)))

    def _packed(self) -> Found | Decline:
        gpu, rows, width, sums = self.target.gpu, self.problem.rows, self.width, len(self.sums)
        widest = max(self.operands[i].dtype.itemsize for i in self.with_rows)
        chosen = tiling.pack(gpu, rows, width, widest, sums > 0)
        if isinstance(chosen, Decline):
            return chosen
        _, pieces, layout = chosen
        lanes, block = layout.lanes, layout.lanes * layout.groups
        accesses = list(self._singly().accesses)
        areas, end = [], 0
        for i in self.with_vectors:
            role, itemsize = self.operands[i].role, self.operands[i].dtype.itemsize
            accesses[i] = STAGED
            # An area keeps its tensor's alignment, and the last row's lanes read past its end.
            size = ((0 if role == COLUMN else layout.span * width) + lanes * pieces) * itemsize
            size = (size // VECTOR_BYTES + 2) * VECTOR_BYTES
            second = size if sums and role == INPUT else 0
            areas.append((end, second))
            end += size + second
        shared_bytes = end + table_bytes(sums, block * pieces)
        if shared_bytes + self._combiner_bytes() > gpu.shared_bytes:
            return tiling.TOO_LONG_TO_PACK
        if sums:
            resident = tiling.packed_teams(gpu, block, shared_bytes + self._combiner_bytes())
            layout = layout._replace(teams=min(layout.teams, resident))
        kernel = self._kernel("packed", tuple(accesses), 1, pieces, False, 0, PACKED_THREADS)
        views, merges = self._views(layout.teams)
        numbers = tuple(self.numbers.values())
        params = PackedParams(views, numbers, rows, width, layout, tuple(areas), end)
        return "packed", (Launch(kernel, layout.teams, block, params, 1, shared_bytes), *merges)

    def _views(self, teams: int) -> tuple[tuple[View, ...], tuple[Launch, ...]]:
        """Of the operands and then of the teams' column sums, with the launches that add those."""
        views = []
        for operand, (address, dtype, _, step, strides) in zip(
            self.operands, self.sites, strict=True
        ):
            outer = (*strides, 0, 0, 0)[: OUTER_AXES if operand.has_strides else 0]
            size = dtype.itemsize
            views.append(View(address, step * size, tuple([stride * size for stride in outer])))
        if not self.sums:
            return tuple(views), ()
        plane = self.segments * teams * self.width
        planes = self.problem.allocate((len(self.sums) * plane,), torch.float32, (1,))
        views += [View(planes + 4 * i * plane, 4) for i in range(len(self.sums))]
        return tuple(views), self._merges(planes, self.segments * teams)

    def _merges(self, planes: Any, all_teams: int) -> tuple[Launch, ...]:
        """One for the sums over all rows, and one for those over each segment."""
        merges = []
        for segments in dict.fromkeys(each.segments for each in self.sums):
            own, teams = (
                [each for each in self.sums if each.segments == segments],
                all_teams // segments,
            )
            dtypes = tuple([each.site.dtype for each in own])
            kernel = KernelSpec(
                f"{self.problem.name}_columns", f"{__package__}.kernel_columns", dtypes
            )
            is_few = segments > 1 or teams <= COLUMN_LOADS
            ways = min(ceil_power_of_two(ceil_div(teams, COLUMN_LOADS)), WARP) if is_few else WARP
            grid = len(own) * ceil_div(segments * self.width * ways, MAX_THREADS)
            outputs = tuple([(each.site.address, each.stride) for each in own])
            params = ColumnParams(
                planes, outputs, segments, teams, self.width, ways.bit_length() - 1
            )
            merges.append(Launch(kernel, grid, MAX_THREADS, params))
            planes += 4 * len(own) * all_teams * self.width
        return tuple(merges)

    def _kernel(self, kernel: str, accesses: tuple[str, ...], *tile: Any) -> KernelSpec:
        pairs = zip(self.operands, accesses, strict=True)
        operands = [operand._replace(access=access) for operand, access in pairs]
        operands += [operand for operand, _ in self.summed]
        config = Config(*self.schedule[:2], tuple(operands), tuple(self.numbers), *tile)
        return KernelSpec(f"{self.problem.name}_{kernel}", f"{__package__}.kernel_{kernel}", config)


def _coalesced(shape: Sizes, sites: list[Site]) -> tuple[Sizes, list[Site]]:
    """With the fewest outer axes, but at least one, and the fastest first."""
    moving = [site.strides for site in sites if site.strides]
    dims = coalesce(shape, moving or [(0,) * len(shape)]) if shape else []
    if not dims:
        return (1,), [site._replace(strides=()) for site in sites]
    sizes, strides = zip(*dims, strict=True)
    joined = zip(*strides, strict=True)
    return sizes, [x._replace(strides=next(joined)) if x.strides else x for x in sites]


def _ahead(pieces: int, inputs: int, columns: int) -> int:
    """The pieces of the column operands that a thread has room for beside its inputs."""
    if not columns:
        return pieces
    fitting = min((DATA_WORDS - pieces * inputs) // columns, pieces)
    return max(fitting, 2 if 2 * columns <= SPARE_WORDS else 0)
