"""Top-k of long rows: bound the k-th element, gather those that pass, and order them."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, Uint64, cute

from ..primitives.arithmetic import highest_bit, select
from ..primitives.async_copy import expect_bytes
from ..primitives.combine import scan_lanes
from ..primitives.control import repeat, replace_if, when
from ..primitives.convert import from_words, to_words
from ..primitives.hardware import MAX_THREADS
from ..primitives.memory import load_shared, store_shared
from ..primitives.ptx import Value
from ..primitives.sync import follow_previous_kernel, increment_shared, read_lane, send_to_cta
from ..reductions.folding import source_types
from ..runtime.compiler import Program
from .keys import Ranking
from .params import RANK_BYTES, Config, TopkParams
from .rows import Piece, Row
from .search import Search
from .team import Team, shared_words

MAX_COUNTED = 256
"""Up to so many candidates, comparing each with all takes less time than a sort's barriers."""
COMPARED_AT_ONCE = 8
"""Candidates that a thread loads before it compares one."""


@cute.kernel
def topk_kernel(p: TopkParams, setup: Constexpr) -> None:
    """A team has a row, and its first CTA writes the results.

    The planner guarantees k <= `p.capacity`, and shared memory for so many ranks.
    """
    _select(p, *setup)


def _select(p: TopkParams, config: Config, arch: int) -> None:
    smem = cutlass.memory.SmemAllocator()
    team = Team(smem, p.ctas, arch)
    row = Row(p.source, config, team.number)
    order, ranking = row.order, Ranking(row.order, highest_bit(row.length - 1) + 1)
    follow_previous_kernel(arch, row.start)

    def improve(piece: Piece, peak: Value) -> Value:
        return order.better(peak, order.best(piece.words, piece.count))

    peak = row.sweep(team, Float32(order.last), improve)
    search = Search(smem, team, row, ranking, order.key(peak))
    candidates = Candidates(smem, team, p.capacity)
    bound, best = search.bounds(p.k)

    def attempt(carried: tuple[Value, ...]) -> tuple[Value, ...]:
        total, _, _, lowest = carried
        lowest = replace_if(
            total > p.capacity, lowest, lambda low: search.narrow(low, best, p.k, p.capacity)
        )
        return *candidates.gather(search, lowest), lowest

    # Without a bound every element would be a candidate. Otherwise gathering counts them.
    known = select((bound == 0) & (row.length > p.capacity), row.length, Int32(0))
    total, own, before, _ = repeat(
        lambda carried: (carried[0] == 0) | (carried[0] > p.capacity),
        (known, Int32(0), Int32(0), ranking.lowest_rank(bound)),
        attempt,
    )
    team.in_cluster(lambda: candidates.send_to_first(total, own, before))

    def emit(slot: Value) -> None:
        rank = candidates.load(slot)
        index = ranking.index(rank)
        element = row.load(index)
        place = replace_if(total <= MAX_COUNTED, slot, lambda _: candidates.above(rank, total))
        row.emit(p, place, index, element, place < p.k)

    def finish() -> None:
        when(total > MAX_COUNTED, lambda: candidates.sort(total))
        team.for_each(select(total > MAX_COUNTED, p.k, total), emit)

    when(team.cta == 0, finish)


class Candidates:
    """Ranks in a CTA's shared memory, in any order. They come last, and the launch adds room."""

    def __init__(self, smem: Any, team: Team, capacity: Value) -> None:
        self.team, self.capacity = team, capacity
        self.counter, self.start = shared_words(smem, 1), shared_words(smem, 4)

    def load(self, slot: Value, exists: Value | None = None) -> Value:
        return from_words(load_shared(self.start + RANK_BYTES * slot, 64, exists), Uint64)

    def store(self, slot: Value, rank: Value, exists: Value) -> None:
        store_shared(self.start + RANK_BYTES * slot, to_words(rank), 64, exists)

    def gather(self, search: Search, lowest: Value) -> tuple[Value, Value, Value]:
        """How many the team has, this CTA, and the CTAs before it. Past the capacity, too few."""
        team = self.team

        def push(rank: Value, last: Value) -> Value:
            slot = replace_if(last < self.capacity, last, lambda _: increment_shared(self.counter))
            self.store(slot, rank, slot < self.capacity)
            return slot

        def count_all(_: Any) -> tuple[Value, Value]:
            before, total = scan_lanes(Int32(team.by_cta([Uint32(own)])[0]))
            return total, read_lane(before, team.cta)

        store_shared(self.counter, [Uint32(0)], 32, team.thread == 0)
        cute.arch.sync_threads()
        search.each_from(lowest, Int32(0), push)
        cute.arch.sync_threads()
        own = Int32(load_shared(self.counter, 32)[0])
        total, before = team.replace_in_cluster((own, Int32(0)), count_all)
        return total, own, before

    def send_to_first(self, total: Value, own: Value, before: Value) -> None:
        team, mailbox = self.team, self.team.spare_mailbox

        def send(slot: Value) -> None:
            send_to_cta(self.start + RANK_BYTES * (before + slot), mailbox, 0, self.load(slot))

        def receive() -> None:
            when(team.thread == 0, lambda: expect_bytes(mailbox, RANK_BYTES * (total - own)))
            cute.arch.mbarrier_wait(mailbox, 0)

        when(team.cta > 0, lambda: team.for_each(own, send))
        when(team.cta == 0, receive)

    def above(self, rank: Value, total: Value) -> Value:
        """How many of the first `total` candidates beat `rank`."""

        def step(carried: tuple[Value, Value]) -> tuple[Value, Value]:
            at, count = carried
            others = [self.load(at + i, at + i < total) for i in range(COMPARED_AT_ONCE)]
            return at + COMPARED_AT_ONCE, count + sum(Int32(other > rank) for other in others)

        return repeat(lambda carried: carried[0] < total, (Int32(0), Int32(0)), step)[1]

    def sort(self, total: Value) -> None:
        """Highest first. All pairs of this bitonic network point one way, so none is padded."""
        pairs = Int32(1) << highest_bit(total - 1)

        def step(carried: tuple[Value, Value]) -> tuple[Value, Value]:
            run, distance = carried  # Sorted runs of this length are being merged.

            def order(pair: Value) -> None:
                first = 2 * pair - (pair & (distance - 1))
                second = first ^ select(distance == run, 2 * run - 1, distance)
                a, b = self.load(first, second < total), self.load(second, second < total)
                self.store(first, b, b > a)
                self.store(second, a, b > a)

            self.team.for_each(pairs, order)
            cute.arch.sync_threads()
            run = select(distance == 1, 2 * run, run)
            return run, select(distance == 1, run, distance >> 1)

        repeat(lambda carried: carried[0] <= pairs, (Int32(1), Int32(1)), step)


def param_types(config: Config) -> TopkParams:
    wide, narrow = [Int64(0) for _ in range(3)], [Int32(0) for _ in range(3)]
    return TopkParams(source_types(config.dtype), *wide, *narrow)


def program(config: Config, arch: int) -> Program:
    return Program(topk_kernel, param_types(config), (config, arch), MAX_THREADS)
