"""The kernel for rows in registers: load a row, reduce it, map it and store it.

`Layout` says who holds what. If anything is reduced, the CTAs of a team are a cluster, or else
meet in scratch, with a launch for each round. The planner guarantees that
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

from ..expr.stages import rounds_of
from ..primitives.arithmetic import divide_unsigned
from ..primitives.control import repeat, replace_if, when
from ..primitives.hardware import CLUSTER_ARCH
from ..primitives.memory import Words
from ..primitives.ptx import Value, address_of
from ..primitives.sync import follow_previous_kernel
from ..runtime.compiler import Program
from . import column_sums
from .column_sums import Sums
from .combining import Combiner
from .compute import Row
from .folding import Held, Round
from .indexing import Place
from .params import (
    COLUMN,
    INPUT,
    OUTER_AXES,
    OUTPUT,
    STATISTIC,
    SUM,
    WHOLE,
    Config,
    Operand,
    Params,
    table_bytes,
)
from .pieces import Cursors, Piece, load, load_scalars, param_types, store

Loaded = tuple[list[list[Words]], list[Words]]
"""What a thread has asked for of one row: each input's pieces, and each scalar."""


@cute.kernel
def rows_kernel(p: Params, setup: Constexpr) -> None:
    Thread(p, *setup).run()


class Thread:
    """One thread's work: a share of one row, or where columns are summed, of several in turn."""

    def __init__(self, p: Params, config: Config, arch: int) -> None:
        self.p, self.config, self.arch = p, config, arch
        self.place, self.smem = Place(p, config), cutlass.memory.SmemAllocator()
        self.columns: list[dict[Operand, Words]] = []
        self.rounds = [Round(config, folds) for folds in rounds_of(config.formula)]
        self.combiner = Combiner(
            self.rounds, p, self.smem, self.place.lane, has_clusters=arch >= CLUSTER_ARCH
        )

    def run(self) -> None:
        if self.config.named(SUM):
            sums = self.take_turns()
            finishes = (self.p.phase == WHOLE) | (self.p.phase == len(self.rounds))
            when(finishes, partial(self.store_sums, sums))
        else:
            row, cursors = self.place.first_row, self.place.first_cursors
            self.process(row, cursors, self.begin(row, cursors), [], Int32(0))

    def begin(self, row: Value, cursors: Cursors) -> Loaded:
        follow_previous_kernel(self.arch)
        loaded = self.load_row(row, cursors)
        # Past the last row, an operand that has strides has no memory.
        place, is_shared = self.place, any(operand.is_shared for operand in self.config.operands)
        pieces = place.pieces_of(place.first_row) if is_shared else place.pieces
        count = None if self.config.holds_columns else self.config.ahead
        self.columns = self.load_columns(place.first_cursors, pieces[:count])
        self.combiner.await_cluster()
        return loaded

    def take_turns(self) -> Sums:
        """Process one row after another, each while the next is on its way.

        The last rows go first: they are what the kernel ahead has left in the L2 cache.
        """
        place, stride = self.place, self.p.layout.teams * self.p.layout.groups
        last = place.begin + place.count - 1
        last_turn, _ = divide_unsigned(last - (place.first_row - place.group), stride)
        last_row = place.first_row + last_turn * stride

        def step(carried: Any) -> Any:
            turn, current, sums = carried
            row = last_row - turn * stride
            upcoming = self.load_row(row - stride, place.cursors(row - stride))
            return turn + 1, upcoming, self.process(row, place.cursors(row), current, sums, turn)

        zeros = column_sums.zeros(self.config, place.pieces)
        start = Int32(0), self.begin(last_row, place.cursors(last_row)), zeros
        return repeat(lambda carried: carried[0] <= last_turn, start, step)[2]

    def load_row(self, row: Value, cursors: Cursors) -> Loaded:
        pieces, named = self.place.pieces_of(row), self.config.named
        inputs = [[load(cursors[o], piece) for piece in pieces] for o in named(INPUT)]
        return inputs, load_scalars(self.config, cursors, self.place.exists(row))

    def load_columns(self, cursors: Cursors, pieces: Sequence[Piece]) -> list[dict[Operand, Words]]:
        operands = self.config.named(COLUMN)
        return [{o: load(cursors[o], piece) for o in operands} for piece in pieces]

    def process(
        self, number: Value, cursors: Cursors, loaded: Loaded, sums: Sums, turn: Value
    ) -> Sums:
        p, config, place, combiner = self.p, self.config, self.place, self.combiner
        words = dict(zip(config.named(INPUT), loaded[0], strict=True))
        if config.holds_columns:
            words |= {o: [each[o] for each in self.columns] for o in config.named(COLUMN)}
        held, exists = Held(place.pieces_of(number), words, p.layout.lanes), place.exists(number)
        reports = (place.lane == 0) & exists

        def from_round(k: int, row: Row, results: Any, sums: Sums) -> Sums:
            row = row.knowing(self.rounds[k - 1].results(results) if k else {})
            if k == len(self.rounds):
                row.prepare([operand.value for operand in config.named(OUTPUT, SUM)])
                if config.named(STATISTIC):
                    when(reports & (place.part == 0), partial(row.store_statistics, number))
                return self.apply(row, held, sums) if config.maps else sums
            own, is_partial = self.rounds[k], p.phase == k
            row.prepare(own.operands)
            state = replace_if(p.phase <= k, own.trait.identity(), lambda _: own.fold(row, held))
            state = combiner.combine(k, combiner.load_parts(k, number, exists, state), turn)
            when(is_partial & reports, lambda: combiner.store_part(k, number, place.part, state))
            is_needed = config.maps or k + 1 < len(self.rounds)
            goes_on = ~is_partial if is_needed else ~is_partial & reports
            return replace_if(goes_on, sums, partial(from_round, k + 1, row, state))

        return from_round(0, Row(config, p, cursors, loaded[1], exists), (), sums)

    def apply(self, row: Row, held: Held, sums: Sums) -> Sums:
        columns, ahead, cursors = list(self.columns), self.config.ahead, row.cursors
        outputs, summed = self.config.named(OUTPUT), self.config.named(SUM)

        def one(index: int, before: list[list[Value]]) -> list[list[Value]]:
            piece = held.pieces[index]
            words = columns[index] if ahead else self.load_columns(cursors, [piece])[0]
            words = words | {operand: each[index] for operand, each in held.words.items()}
            results = row.on_piece([o.value for o in outputs + summed], piece, words.__getitem__)
            for output, result in zip(outputs, results, strict=False):
                store(cursors[output], piece, result.words(piece.length))
            return column_sums.added(before, results[len(outputs) :])

        after = []
        for index, piece in enumerate(held.pieces):
            before = sums[index] if sums else []
            after.append(replace_if(piece.present, before, partial(one, index)))
            # A mapped piece frees its registers.
            columns += self.load_columns(cursors, held.pieces[len(columns) :][:ahead])
        return after if sums else []

    def store_sums(self, sums: Sums) -> None:
        p, place, operands = self.p, self.place, self.config.named(SUM)
        held = self.config.threads * sum(x.length for x in place.pieces)
        size = table_bytes(len(operands), held)
        table = address_of(self.smem.allocate_array(Uint8, size, byte_alignment=4).raw_ptr())
        outputs = [place.views[o].address + 4 * Int64(place.team) * p.width for o in operands]
        column_sums.store(
            sums, place.pieces, place.group, p.layout, *place.columns(), table, outputs
        )


def program(config: Config, arch: int) -> Program:
    params = Params(
        **param_types(config),
        minor=tuple(Int32(0) for _ in range(OUTER_AXES - 1)),
        margins=(Int32(0), Int32(0)),
        segment=Int32(0),
        phase=Int32(0),
        parts=Int32(0),
        scratch=Int64(0),
    )
    return Program(rows_kernel, params, (config, arch), config.threads)
