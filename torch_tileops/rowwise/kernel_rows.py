"""The kernel of every row formula: load a row into registers, reduce it, map it and store it.

`Layout` says who holds what. The CTAs of a team are a cluster, or else meet in scratch between
two launches. The planner guarantees that
- `lanes` is a power of two below a warp or a multiple of a warp, and in the peeled variant at
  least `vector`;
- if anything is reduced, a CTA of a team of several has one group, of more than a warp;
- the rows that one group takes in turns all start at the same alignment.
"""

from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Float64, Int32, Int64, cute

from ..primitives.arithmetic import divide_unsigned
from ..primitives.control import repeat, replace_if, when
from ..primitives.convert import ELEMENT_TYPES, pack, unpack
from ..primitives.memory import Words, load_global, store_global
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel
from ..reductions.traits import State
from ..runtime.compiler import Program
from . import column_sums, contract, formulas
from .column_sums import Sums
from .combining import Combiner
from .contract import COLUMN, INPUT, OUTPUT, SCALAR, STATISTIC, SUM, Config, Layout, Params, View
from .place import Cursors, Place
from .share import Share, Values, load, store

Loaded = tuple[list[list[Words]], list[Words]]
"""What a thread has asked for of one row: each input's pieces, and each scalar."""


@cute.kernel
def rows_kernel(p: Params, setup: Constexpr) -> None:
    Thread(p, *setup).run()


class Thread:
    def __init__(self, p: Params, config: Config, arch: int) -> None:
        self.p, self.config, self.arch = p, config, arch
        self.place, self.formula = Place(p, config), getattr(formulas, config.formula)(config)
        self.smem = cutlass.memory.SmemAllocator()
        if self.formula.trait:
            self.combiner = Combiner(self.formula.trait, p, arch, self.smem, self.place.lane)

    def run(self) -> None:
        if self.config.named(SUM):
            sums = self.take_turns()
            store_sums = partial(column_sums.store_for_team, self.place, sums, self.smem)
            when(self.p.phase != contract.FOLD, store_sums)
        else:
            row, cursors = self.place.first_row, self.place.first_cursors
            self.process(row, cursors, self.begin(row, cursors), [], Int32(0))

    def begin(self, row: Value, cursors: Cursors) -> Loaded:
        follow_previous_kernel(self.arch)
        loaded = self.load_row(row, cursors)
        early = self.config.named(COLUMN) if self.config.early else []
        self.columns = {
            o.name: [load(cursors[o.name], p) for p in self.place.pieces] for o in early
        }
        if self.formula.trait:
            self.combiner.await_cluster()
        return loaded

    def take_turns(self) -> Sums:
        """Process one row after another, each while the next is on its way.

        The last rows go first: they are what the kernel ahead has left in the L2 cache.
        """
        place, stride = self.place, self.p.layout.teams * self.p.layout.groups
        last_turn, _ = divide_unsigned(self.p.rows - 1 - (place.first_row - place.group), stride)
        last_row = place.first_row + last_turn * stride

        def step(carried: Any) -> Any:
            turn, current, sums = carried
            row = last_row - turn * stride
            upcoming = self.load_row(row - stride, place.cursors(row - stride))
            return turn + 1, upcoming, self.process(row, place.cursors(row), current, sums, turn)

        start = Int32(0), self.begin(last_row, place.cursors(last_row)), column_sums.zeros(place)
        return repeat(lambda carried: carried[0] <= last_turn, start, step)[2]

    def load_row(self, row: Value, cursors: Cursors) -> Loaded:
        pieces, named = self.place.pieces_of(row), self.config.named
        inputs = [[load(cursors[o.name], piece) for piece in pieces] for o in named(INPUT)]
        scalars = [
            load_global(cursors[o.name].address, 8 * o.dtype.itemsize, self.place.exists(row))
            for o in named(SCALAR)
        ]
        return inputs, scalars

    def process(
        self, row: Value, cursors: Cursors, loaded: Loaded, sums: Sums, turn: Value
    ) -> Sums:
        p, config, formula, place = self.p, self.config, self.formula, self.place
        known: Values = {"width": p.width, "cursors": cursors}
        known |= zip(config.numbers, p.numbers, strict=True)
        for operand, words in zip(config.named(SCALAR), loaded[1], strict=True):
            known[operand.name] = unpack(words, ELEMENT_TYPES[operand.dtype], 1)[0]
        held = {o.name: words for o, words in zip(config.named(INPUT), loaded[0], strict=True)}
        share = partial(Share, config, place.pieces_of(row), held | self.columns, p.layout.lanes)
        reports = (place.lane == 0) & place.exists(row)

        def finish(state: State, sums: Sums) -> Sums:
            values = known | formula.finish(known, state)
            when(reports & (place.part == 0), lambda: self.store_statistics(row, cursors, values))
            return self.apply(share(values), cursors, sums) if config.named(OUTPUT) else sums

        if not formula.trait:
            return finish((), sums)
        state = formula.trait.identity()
        state = replace_if(p.phase != contract.FINISH, state, lambda _: formula.fold(share(known)))
        state = self.combiner.combine(self.combiner.load_parts(row, state), turn)
        is_partial = p.phase == contract.FOLD
        when(is_partial & reports, lambda: self.combiner.store_part(row, place.part, state))
        finishes = ~is_partial if config.named(OUTPUT) else ~is_partial & reports
        return replace_if(finishes, sums, partial(finish, state))

    def apply(self, share: Share, cursors: Cursors, sums: Sums) -> Sums:
        def one(index: int, before: list[list[Value]]) -> list[list[Value]]:
            piece, late = (
                share.pieces[index],
                [] if self.config.early else self.config.named(COLUMN),
            )
            words = {operand.name: load(cursors[operand.name], piece) for operand in late}
            results = [self.formula.apply(element) for element in share.elements(index, **words)]
            for output in self.config.named(OUTPUT):
                store(cursors[output.name], piece, [result[output.name] for result in results])
            return [
                [total + result[operand.name] for total, result in zip(old, results, strict=True)]
                for operand, old in zip(self.config.named(SUM), before, strict=True)
            ]

        after = [
            replace_if(piece.present, sums[index] if sums else [], partial(one, index))
            for index, piece in enumerate(share.pieces)
        ]
        return after if sums else []

    def store_statistics(self, row: Value, cursors: Cursors, values: Values) -> None:
        for operand in self.config.named(STATISTIC):
            cursor = cursors[operand.name]
            words = pack([values[operand.name]], ELEMENT_TYPES[operand.dtype])
            store_global(cursor.at(row), words, 8 * operand.dtype.itemsize, cursor.address != 0)


def program(config: Config, arch: int) -> Program:
    def view(operand: contract.Operand) -> View:
        axes = contract.OUTER_AXES * (operand.role in contract.WITH_ROWS)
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
    threads = contract.loop_threads(config.pieces) if config.named(SUM) else contract.MAX_THREADS
    return Program(rows_kernel, params, (config, arch), threads)
