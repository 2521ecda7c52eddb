"""The kernel of every row formula: load a row into registers, reduce it, map it and store it.

`Layout` says who holds what. The CTAs of a team are a cluster, or else meet in scratch between
two launches. The planner guarantees that
- `lanes` is a power of two below a warp or a multiple of a warp, and in the peeled variant at
  least `vector`;
- a CTA of a team of several has one group, of more than a warp;
- the rows that one group takes in turns all start at the same alignment.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Float64, Int32, Int64, Uint32, cute

from ..primitives.arithmetic import minimum, select
from ..primitives.control import repeat, replace_if, when
from ..primitives.convert import ELEMENT_TYPES, pack, unpack
from ..primitives.memory import Words, load_global, store_global
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..reductions.traits import State
from ..runtime.compiler import Program
from . import contract, formulas
from .combining import Combiner
from .contract import COLUMN, INPUT, OUTPUT, SCALAR, STATISTIC, SUM, Config, Layout, Params, View
from .share import Cursor, Piece, Share, Values, load, store

Sums = list[list[list[Value]]]
"""A thread's accumulators: by piece, then by operand, then by column."""


class Loaded(NamedTuple):
    """What a thread has asked for of one row."""

    inputs: list[list[Words]]
    scalars: list[Words]


@cute.kernel
def rows_kernel(p: Params, setup: Constexpr) -> None:
    Thread(p, *setup).run()


class Thread:
    """One thread's place in the launch, and its steps."""

    def __init__(self, p: Params, config: Config, arch: int) -> None:
        self.p, self.config, self.arch = p, config, arch
        self.views = dict(zip(config.operands, p.views, strict=True))
        self.formula = getattr(formulas, config.formula)(config)
        self.smem = cutlass.memory.SmemAllocator()

        self.index, cta = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        lanes, groups, _, splits, _ = p.layout
        self.group = replace_if(groups > 1, Int32(0), lambda _: _divide(self.index, lanes))
        self.team = replace_if(splits > 1, cta, lambda _: _divide(cta, splits))
        self.lane, self.part = self.index - self.group * lanes, cta - self.team * splits
        self.first_row = self.team * groups + self.group

        self.first_cursors = self.cursors(self.first_row)
        self.head, self.vectors = self._head_and_vectors()
        self.pieces = self._pieces()
        if self.formula.trait:
            self.combiner = Combiner(self.formula.trait, p, arch, self.smem, self.lane)

    def run(self) -> None:
        follow_previous_kernel(self.arch)
        loaded = self.load_row(self.first_row, self.first_cursors)
        columns = self.load_columns() if self.config.early else {}
        if self.formula.trait:
            self.combiner.await_cluster()
        if self.config.named(SUM):
            self.sum_columns(self.take_turns(loaded, columns))
        else:
            self.process(self.first_row, self.first_cursors, loaded, columns, [], Int32(0))

    def take_turns(self, loaded: Loaded, columns: Any) -> Sums:
        """Process one row after another, each while the next is on its way."""
        stride = self.p.layout.teams * self.p.layout.groups

        def step(carried: Any) -> Any:
            turn, current, sums = carried
            row = self.first_row + turn * stride
            ahead, distance = self.config.tune
            if ahead:
                upcoming = self.load_row(row + stride, self.cursors(row + stride))
            if distance:
                self.prefetch(row + distance * stride)
            sums = self.process(row, self.cursors(row), Loaded(*current), columns, sums, turn)
            if not ahead:
                upcoming = self.load_row(row + stride, self.cursors(row + stride))
            return turn + 1, tuple(upcoming), sums

        def more(carried: Any) -> Value:
            return self.first_row - self.group + carried[0] * stride < self.p.rows

        names = self.config.named(SUM)
        sums = [[[Float32(0) for _ in range(p.length)] for _ in names] for p in self.pieces]
        return repeat(more, (Int32(0), tuple(loaded), sums), step)[2]

    def process(
        self, row: Value, cursors: Values, loaded: Loaded, columns: Any, sums: Sums, turn: Value
    ) -> Sums:
        p, config, formula = self.p, self.config, self.formula
        pieces, known = self.pieces_of(row), self.known(cursors, loaded)
        words = {o.name: w for o, w in zip(config.named(INPUT), loaded.inputs, strict=True)}
        share = partial(Share, config, pieces, words | columns, p.layout.lanes)
        is_first = (self.lane == 0) & (row < p.rows)

        def finish(state: State, sums: Sums) -> Sums:
            values = known | formula.finish(known, state)
            when(is_first & (self.part == 0), lambda: self.store_statistics(row, values))
            return self.apply(share(values), cursors, sums) if config.named(OUTPUT) else sums

        if not formula.trait:
            return finish((), sums)
        state = formula.trait.identity()
        fold = partial(formula.fold, share(known))
        state = replace_if(p.phase != contract.FINISH, state, lambda _: fold())
        state = self.combiner.combine(self.combiner.load_parts(row, state), turn)
        is_partial = p.phase == contract.FOLD
        when(is_partial & is_first, lambda: self.combiner.store_part(row, self.part, state))
        finishes = ~is_partial if config.named(OUTPUT) else ~is_partial & is_first
        return replace_if(finishes, sums, partial(finish, state))

    def apply(self, share: Share, cursors: Values, sums: Sums) -> Sums:
        def one(index: int, before: list[list[Value]]) -> list[list[Value]]:
            late = [] if self.config.early else self.config.named(COLUMN)
            words = {o.name: load(self.column(o), share.pieces[index]) for o in late}
            results = [self.formula.apply(element) for element in share.elements(index, **words)]
            for output in self.config.named(OUTPUT):
                store(cursors[output.name], share.pieces[index], [r[output.name] for r in results])
            return [
                [total + result[operand.name] for total, result in zip(old, results, strict=True)]
                for operand, old in zip(self.config.named(SUM), before, strict=True)
            ]

        after = [
            replace_if(piece.present, sums[index] if sums else [], partial(one, index))
            for index, piece in enumerate(share.pieces)
        ]
        return after if sums else []

    def sum_columns(self, sums: Sums) -> None:
        """Add the groups' sums in a fixed order, and store them as this team's row of a matrix."""
        p, config = self.p, self.config
        _, groups, span, splits, _ = p.layout
        per_thread = sum(piece.length for piece in self.pieces)
        table = self.smem.allocate_array(Float32, contract.LOOP_THREADS * per_thread).raw_ptr()

        def boundary(part: Value) -> Value:
            return self.head + minimum(part * span, self.vectors) * config.vector

        begin = select(self.part == 0, Int32(0), boundary(self.part))
        count = select(self.part == splits - 1, p.width, boundary(self.part + 1)) - begin

        def share_out(piece: Piece, values: list[Value]) -> None:
            for k, value in enumerate(values):
                (table + (self.group * count + piece.column - begin + k)).store(value)

        def add_up(view: View, column: Value) -> Value:
            def add(carried: Any) -> Any:
                group, total = carried
                return group + 1, total + (table + (group * count + column)).load()

            _, total = repeat(lambda c: c[0] < groups, (Int32(0), Float32(0)), add)
            address = view.address + (Int64(self.team) * p.width + begin + column) * 4
            store_global(address, pack([total], Float32), 32)
            return column + groups * p.layout.lanes

        def emit() -> None:
            for i, operand in enumerate(config.named(SUM)):
                cute.arch.sync_threads()
                for piece, values in zip(self.pieces, sums, strict=True):
                    when(piece.present, partial(share_out, piece, values[i]))
                cute.arch.sync_threads()
                repeat(lambda c: c < count, self.index, partial(add_up, self.views[operand]))

        when(p.phase != contract.FOLD, emit)

    def cursors(self, row: Value) -> Values:
        """Of the operands that have rows, by name."""
        views = {operand: view for operand, view in self.views.items() if view.strides}

        def along_every_axis(_: Any) -> list[Value]:
            offsets, rest = [Int64(0)] * len(views), row
            for axis, size in enumerate([*self.p.minor, None]):
                index = rest
                if size is not None:
                    rest = _divide(index, size)
                    index -= rest * size
                strides = [view.strides[axis] for view in views.values()]
                offsets = [o + Int64(index) * s for o, s in zip(offsets, strides, strict=True)]
            return offsets

        offsets = [Int64(row) * view.strides[0] for view in views.values()]
        offsets = replace_if(self.p.minor[0] < self.p.rows, offsets, along_every_axis)
        return {
            operand.name: Cursor(operand, view.address + offset, view.step)
            for (operand, view), offset in zip(views.items(), offsets, strict=True)
        }

    def _head_and_vectors(self) -> tuple[Value, Value]:
        config, head = self.config, Int32(0)
        if config.peeled:
            leader = config.operands[contract.leader(config.operands)]
            start = Uint32(self.first_cursors[leader.name].address) // leader.dtype.itemsize
            head = minimum(-Int32(start) & (config.vector - 1), self.p.width)
        return head, (self.p.width - head) >> config.vector.bit_length() - 1

    def _pieces(self) -> list[Piece]:
        lanes, _, span, splits, _ = self.p.layout
        vector, lane = self.config.vector, self.lane
        held = minimum(span, self.vectors - self.part * span)
        first = self.head + (self.part * span + lane) * vector
        pieces = [
            Piece(first + i * lanes * vector, vector, lane + i * lanes < held)
            for i in range(self.config.pieces)
        ]
        if self.config.peeled:
            tail = self.head + self.vectors * vector + lane
            pieces.append(Piece(lane, 1, (self.part == 0) & (lane < self.head)))
            pieces.append(Piece(tail, 1, (self.part == splits - 1) & (tail < self.p.width)))
        return pieces

    def pieces_of(self, row: Value) -> list[Piece]:
        """Threads past the last row hold nothing, but stay for the shuffles and barriers."""
        return [p._replace(present=p.present & (row < self.p.rows)) for p in self.pieces]

    def load_row(self, row: Value, cursors: Values) -> Loaded:
        pieces, exists = self.pieces_of(row), row < self.p.rows
        return Loaded(
            [[load(cursors[o.name], piece) for piece in pieces] for o in self.config.named(INPUT)],
            [
                load_global(cursors[o.name].address, 8 * o.dtype.itemsize, exists)
                for o in self.config.named(SCALAR)
            ],
        )

    def prefetch(self, row: Value) -> None:
        from ..primitives.ptx import inline

        cursors = self.cursors(row)
        for operand in self.config.named(INPUT):
            for piece in self.pieces_of(row)[: self.config.pieces]:
                inline(
                    "@$1 prefetch.global.L2 [$0];",
                    [],
                    [cursors[operand.name].at(piece.column), piece.present],
                    pure=False,
                )
        for operand in self.config.named(SCALAR):
            inline(
                "@$1 prefetch.global.L2 [$0];",
                [],
                [cursors[operand.name].address, row < self.p.rows],
                pure=False,
            )

    def load_columns(self) -> dict[str, list[Words]]:
        return {
            o.name: [load(self.column(o), p) for p in self.pieces]
            for o in self.config.named(COLUMN)
        }

    def column(self, operand: contract.Operand) -> Cursor:
        return Cursor(operand, self.views[operand].address, self.views[operand].step)

    def known(self, cursors: Values, loaded: Loaded) -> Values:
        """What a formula knows of a row before it has seen an element."""
        config = self.config
        values: Values = dict(zip(config.numbers, self.p.numbers, strict=True))
        for operand, words in zip(config.named(SCALAR), loaded.scalars, strict=True):
            values[operand.name] = unpack(words, ELEMENT_TYPES[operand.dtype], 1)[0]
        columns = {
            o.name: self.column(o) for o in config.named(COLUMN) + config.named(contract.TABLE)
        }
        return values | {"width": self.p.width, "cursors": cursors | columns}

    def store_statistics(self, row: Value, values: Values) -> None:
        for operand in self.config.named(STATISTIC):
            start, size = self.views[operand].address, operand.dtype.itemsize
            words = pack([values[operand.name]], ELEMENT_TYPES[operand.dtype])
            store_global(start + Int64(row) * size, words, 8 * size, start != 0)


def _divide(a: Value, b: Value) -> Value:
    return Int32(Uint32(a) // Uint32(b))


def program(config: Config, arch: int) -> Program:
    def view(operand: contract.Operand) -> View:
        axes = contract.OUTER_AXES * (operand.role in (INPUT, OUTPUT, SCALAR))
        return View(Int64(0), Int64(0), tuple(Int64(0) for _ in range(axes)))

    kinds = {"eps": Float64, "ignore_index": Int64}
    params = Params(
        views=tuple(map(view, config.operands)),
        numbers=tuple(kinds.get(name, Float32)(0) for name in config.numbers),
        rows=Int32(0),
        width=Int32(0),
        minor=tuple(Int32(0) for _ in range(contract.OUTER_AXES - 1)),
        layout=Layout(*[Int32(0) for _ in Layout._fields]),
        phase=Int32(0),
        parts=Int32(0),
        scratch=Int64(0),
    )
    threads = contract.LOOP_THREADS if config.named(SUM) else contract.MAX_THREADS
    return Program(rows_kernel, params, (config, arch), threads)
