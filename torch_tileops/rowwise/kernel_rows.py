"""The kernel for rows in registers: load a row, reduce it, map it and store it.

`Layout` says who holds what. If anything is reduced, the CTAs of a team are a cluster, or else
meet in scratch between two launches. The planner guarantees that
- `lanes` is a power of two below a warp or a multiple of a warp, and at least half the columns
  of any row's head and tail;
- if anything is reduced, a CTA of a team of several has one group, of more than a warp;
- the rows that one group takes in turns all start at the same alignment.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint8, cute

from ..primitives.arithmetic import divide_unsigned
from ..primitives.control import repeat, replace_if, when
from ..primitives.hardware import CLUSTER_ARCH, MAX_THREADS
from ..primitives.memory import Words
from ..primitives.ptx import Value, address_of
from ..primitives.sync import follow_previous_kernel
from ..reductions.traits import State
from ..runtime.compiler import Program
from . import contract, formulas, steps, team_sums
from .combining import Combiner
from .contract import COLUMN, INPUT, OUTPUT, SUM, Config, Params
from .place import Place
from .share import Cursors, Piece, Share, load, store
from .team_sums import Sums

Loaded = tuple[list[list[Words]], list[Words]]
"""What a thread has asked for of one row: each input's pieces, and each scalar."""


@cute.kernel
def rows_kernel(p: Params, setup: Constexpr) -> None:
    Thread(p, *setup).run()


class Thread:
    """One thread's work: a share of one row, or where columns are summed, of several in turn."""

    def __init__(self, p: Params, config: Config, arch: int) -> None:
        self.p, self.config, self.arch = p, config, arch
        self.place, self.formula = Place(p, config), getattr(formulas, config.formula)(config)
        self.smem = cutlass.memory.SmemAllocator()
        self.columns: list[dict[str, Words]] = []
        if trait := self.formula.trait:
            self.combiner = Combiner(
                trait, p, self.smem, self.place.lane, has_clusters=arch >= CLUSTER_ARCH
            )

    def run(self) -> None:
        if self.config.named(SUM):
            sums = self.take_turns()
            when(self.p.phase != contract.FOLD, partial(self.store_sums, sums))
        else:
            row, cursors = self.place.first_row, self.place.first_cursors
            self.process(row, cursors, self.begin(row, cursors), [], Int32(0))

    def begin(self, row: Value, cursors: Cursors) -> Loaded:
        follow_previous_kernel(self.arch)
        loaded = self.load_row(row, cursors)
        count = None if self.config.holds_columns else self.config.ahead
        self.columns = self.load_columns(cursors, self.place.pieces[:count])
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

        zeros = team_sums.zeros(self.config, place.pieces)
        start = Int32(0), self.begin(last_row, place.cursors(last_row)), zeros
        return repeat(lambda carried: carried[0] <= last_turn, start, step)[2]

    def load_row(self, row: Value, cursors: Cursors) -> Loaded:
        pieces, named = self.place.pieces_of(row), self.config.named
        inputs = [[load(cursors[o.name], piece) for piece in pieces] for o in named(INPUT)]
        return inputs, steps.load_scalars(self.config, cursors, self.place.exists(row))

    def load_columns(self, cursors: Cursors, pieces: Sequence[Piece]) -> list[dict[str, Words]]:
        operands = self.config.named(COLUMN)
        return [{o.name: load(cursors[o.name], piece) for o in operands} for piece in pieces]

    def process(
        self, row: Value, cursors: Cursors, loaded: Loaded, sums: Sums, turn: Value
    ) -> Sums:
        p, config, formula, place = self.p, self.config, self.formula, self.place
        known = steps.known_of_row(config, p, cursors, loaded[1])
        held = {o.name: words for o, words in zip(config.named(INPUT), loaded[0], strict=True)}
        if config.holds_columns:
            held |= {o.name: [each[o.name] for each in self.columns] for o in config.named(COLUMN)}
        share = partial(Share, config, place.pieces_of(row), held, p.layout.lanes)
        reports = (place.lane == 0) & place.exists(row)

        def finish(state: State, sums: Sums) -> Sums:
            values = known | formula.finish(known, state)
            when(reports & (place.part == 0), lambda: steps.store_statistics(config, row, values))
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
        columns, ahead = list(self.columns), self.config.ahead

        def one(index: int, before: list[list[Value]]) -> list[list[Value]]:
            piece = share.pieces[index]
            words = columns[index] if ahead else self.load_columns(cursors, [piece])[0]
            results = [self.formula.apply(element) for element in share.elements(index, **words)]
            for output in self.config.named(OUTPUT):
                store(cursors[output.name], piece, [result[output.name] for result in results])
            return team_sums.added(self.config, before, results)

        after = []
        for index, piece in enumerate(share.pieces):
            before = sums[index] if sums else []
            after.append(replace_if(piece.present, before, partial(one, index)))
            # A mapped piece frees its registers.
            columns += self.load_columns(cursors, share.pieces[len(columns) :][:ahead])
        return after if sums else []

    def store_sums(self, sums: Sums) -> None:
        p, place, operands = self.p, self.place, self.config.named(SUM)
        held = contract.loop_threads(self.config.pieces) * sum(x.length for x in place.pieces)
        size = contract.table_bytes(len(operands), held)
        table = address_of(self.smem.allocate_array(Uint8, size, byte_alignment=4).raw_ptr())
        outputs = [place.views[o].address + 4 * Int64(place.team) * p.width for o in operands]
        team_sums.store(sums, place.pieces, place.group, p.layout, *place.columns(), table, outputs)


def program(config: Config, arch: int) -> Program:
    params = Params(
        **steps.param_types(config),
        minor=tuple(Int32(0) for _ in range(contract.OUTER_AXES - 1)),
        margins=(Int32(0), Int32(0)),
        phase=Int32(0),
        parts=Int32(0),
        scratch=Int64(0),
    )
    threads = contract.loop_threads(config.pieces) if config.named(SUM) else MAX_THREADS
    return Program(rows_kernel, params, (config, arch), threads)
