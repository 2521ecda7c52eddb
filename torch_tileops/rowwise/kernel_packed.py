"""The kernel for short, contiguous rows that start at any alignment.

A CTA copies a *run* of `span` rows to shared memory as one stretch of aligned vectors, so that only
a run has edges. Its groups take the rows in turns, a lane holding every `lanes`-th column. The
results go back the same way. A CTA that sums columns takes several runs, each while the next is on
its way. The planner guarantees that
- `lanes` is a power of two below a warp or a multiple of a warp, and `span` one of `groups`;
- an area has room for what a row's lanes read past its end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from ..expr.stages import rounds_of
from ..primitives.arithmetic import divide_unsigned, minimum, select
from ..primitives.async_copy import commit_vectors, copy_vector, wait_for_vectors
from ..primitives.control import repeat, replace_if, when
from ..primitives.hardware import VECTOR_BYTES
from ..primitives.memory import load_global, load_shared, store_global, store_shared
from ..primitives.ptx import Value, address_of
from ..primitives.sync import follow_previous_kernel, threads_in_cta
from ..runtime.compiler import Program
from . import column_sums
from .column_sums import Sums
from .combining import Combiner
from .compute import Row
from .folding import HeldSingly, Round
from .params import (
    COLUMN,
    INPUT,
    OUTPUT,
    PACKED_THREADS,
    STATISTIC,
    SUM,
    WITH_VECTORS,
    Config,
    Operand,
    PackedParams,
    packed_ctas,
)
from .pieces import Cursor, Cursors, Piece, load, load_scalars, param_types, store


@cute.kernel
def packed_kernel(p: PackedParams, setup: Constexpr) -> None:
    Thread(p, setup[0]).run(setup[1])


class Stretch:
    """Contiguous bytes, and their image in shared memory, which has the same alignment."""

    def __init__(self, address: Value, area: Value, count: Value, itemsize: int) -> None:
        self.address, self.count, self.itemsize = address, count, itemsize
        skew = Int32(address) & (VECTOR_BYTES - 1)
        self.image = area + skew
        self.head = minimum(-skew & (VECTOR_BYTES - 1), count)
        self.body = (count - self.head) & -VECTOR_BYTES

    def fetch(self) -> Callable[[], None]:
        """Start to copy it in. The function that is returned finishes the edges."""
        self._each_vector(lambda at: copy_vector(self.image + at, self.address + at, Int32(16)))
        at, present = self._edge()
        words = load_global(self.address + at, 8 * self.itemsize, present)
        return partial(store_shared, self.image + at, words, 8 * self.itemsize, present)

    def flush(self) -> None:
        def move(at: Value, bits: int, present: Value = None) -> None:
            words = load_shared(self.image + at, bits, present)
            store_global(self.address + at, words, bits, present)

        self._each_vector(lambda at: move(at, 8 * VECTOR_BYTES))
        at, present = self._edge()
        move(at, 8 * self.itemsize, present)

    def _each_vector(self, action: Callable[[Value], None]) -> None:
        def step(at: Value) -> Value:
            action(at)
            return at + VECTOR_BYTES * threads_in_cta()

        first, end = self.head + VECTOR_BYTES * cute.arch.thread_idx()[0], self.head + self.body
        repeat(lambda at: at < end, first, step)

    def _edge(self) -> tuple[Value, Value]:
        """The first threads take an element each of the head, and then of the tail."""
        at = self.itemsize * cute.arch.thread_idx()[0]
        at = select(at < self.head, at, at + self.body)
        return at, at < self.count


class Thread:
    def __init__(self, p: PackedParams, config: Config) -> None:
        self.p, self.config = p, config
        self.rounds = [Round(config, folds) for folds in rounds_of(config.formula)]
        self.views = dict(zip(config.operands, p.views, strict=True))
        lanes = p.layout.lanes
        self.group, self.lane = divide_unsigned(cute.arch.thread_idx()[0], lanes)
        columns = [self.lane + i * lanes for i in range(config.pieces)]
        self.pieces = [Piece(column, 1, column < p.width) for column in columns]
        smem = cutlass.memory.SmemAllocator()
        self.combiner = Combiner(self.rounds, p, smem, self.lane, has_clusters=False)
        # The launch's own shared memory follows the last allocation.
        self.base = address_of(smem.allocate_array(Int64, 2, byte_alignment=16).raw_ptr())
        self.areas = dict(zip(config.named(*WITH_VECTORS), p.areas, strict=True))

    def run(self, arch: int) -> None:
        p, team = self.p, cute.arch.block_idx()[0]
        if not self.config.named(SUM):
            follow_previous_kernel(arch)
            self.fetch(team * p.layout.span, Int32(0), INPUT, COLUMN)
            self.process(team * p.layout.span, Int32(0), [], pending=0)
            return

        def step(carried: Any) -> Any:
            first, side, sums = carried
            upcoming = first - p.layout.teams * p.layout.span
            self.fetch(upcoming, 1 - side, INPUT)
            return upcoming, 1 - side, self.process(first, side, sums, pending=1)

        # The last rows go first: they are what the kernel ahead has left in the L2 cache.
        last = (divide_unsigned(p.rows - 1, p.layout.span)[0] - team) * p.layout.span
        follow_previous_kernel(arch)
        self.fetch(last, Int32(0), INPUT, COLUMN)
        start = last, Int32(0), column_sums.zeros(self.config, self.pieces)
        sums = repeat(lambda carried: carried[0] >= 0, start, step)[2]
        outputs = [
            self.views[o].address + 4 * Int64(team) * p.width for o in self.config.named(SUM)
        ]
        tables = self.base + p.tables
        column_sums.store(
            sums, self.pieces, self.group, p.layout, Int32(0), p.width, tables, outputs
        )

    def stretch(self, operand: Operand, first: Value, side: Value) -> Stretch:
        """Of the run that starts at row `first`, in the first or the second half of its area."""
        p, size, (area, second) = self.p, operand.dtype.itemsize, self.areas[operand]
        address, count = self.views[operand].address, p.width * size
        if operand.role != COLUMN:
            address += Int64(first) * count
            count *= select(first < 0, Int32(0), minimum(p.layout.span, p.rows - first))
        return Stretch(address, self.base + area + side * second, count, size)

    def fetch(self, first: Value, side: Value, *roles: str) -> None:
        for finish in [self.stretch(o, first, side).fetch() for o in self.config.named(*roles)]:
            finish()
        commit_vectors()

    def process(self, first: Value, side: Value, sums: Sums, pending: int) -> Sums:
        p, config = self.p, self.config
        stretches = {operand: self.stretch(operand, first, side) for operand in self.areas}

        def locate(slot: Value) -> tuple[Value, Cursors]:
            cursors = {}
            for operand, (address, step, strides) in self.views.items():
                if operand in stretches:
                    address = stretches[operand].image
                    address += slot * (p.width * operand.dtype.itemsize) if strides else 0
                elif strides:
                    address += Int64(first + slot) * strides[0]
                cursors[operand] = Cursor(operand, address, step)
            return first + slot, cursors

        def scalars_of(slot: Value) -> Any:
            row, cursors = locate(slot)
            return load_scalars(config, cursors, (row < p.rows) & (slot < p.layout.span))

        def step(carried: Any) -> Any:
            slot, turn, scalars, sums = carried
            following = slot + p.layout.groups
            upcoming = scalars_of(following)
            return following, turn + 1, upcoming, self.take(*locate(slot), scalars, sums, turn)

        start = self.group, Int32(0), scalars_of(self.group), sums
        wait_for_vectors(pending)
        cute.arch.sync_threads()
        sums = repeat(lambda c: c[1] * p.layout.groups < p.layout.span, start, step)[3]
        if config.maps:  # The next run is then fetched over this one, or the outputs are flushed.
            cute.arch.sync_threads()
        for operand in config.named(OUTPUT):
            stretches[operand].flush()
        return sums

    def take(self, number: Value, cursors: Cursors, scalars: Any, sums: Sums, turn: Value) -> Sums:
        """One row. Past the last one, a group works on whatever its area holds, and keeps none."""
        config, exists = self.config, number < self.p.rows
        words = {
            o: [load(cursors[o], piece._replace(present=None)) for piece in self.pieces]
            for o in config.named(INPUT, COLUMN)
        }
        held = HeldSingly(self.pieces, words, self.p.layout.lanes)
        row = Row(config, self.p, cursors, scalars, exists)
        for k, own in enumerate(self.rounds):
            row.prepare(own.operands)
            row = row.knowing(own.results(self.combiner.combine(k, own.fold(row, held), turn)))
        outputs = config.named(OUTPUT)
        targets = [operand.value for operand in outputs + config.named(SUM)]
        row.prepare(targets)
        if config.named(STATISTIC):
            when(exists & (self.lane == 0), partial(row.store_statistics, number))

        def apply(sums: Sums) -> Sums:
            results = [
                row.on_piece(targets, piece, lambda o, i=i: words[o][i])  # type: ignore[misc]
                for i, piece in enumerate(self.pieces)
            ]
            for piece, own in zip(self.pieces, results, strict=True):
                for output, result in zip(outputs, own, strict=False):
                    store(cursors[output], piece, result.words(1))
            return [
                column_sums.added(own, results[i][len(outputs) :]) for i, own in enumerate(sums)
            ]

        return replace_if(exists, sums, apply) if config.maps else sums


def program(config: Config, arch: int) -> Program:
    areas = tuple((Int32(0), Int32(0)) for _ in config.named(*WITH_VECTORS))
    common = param_types(config)
    params = PackedParams(**common, areas=areas, tables=Int32(0))
    ctas = packed_ctas(bool(config.named(SUM)))
    return Program(packed_kernel, params, (config, arch), PACKED_THREADS, ctas)
