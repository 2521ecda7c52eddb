"""Finds where the k highest ranks of a long row begin, without sorting it.

A thread's *peak* is the best key of its share. If k peaks reach some key, so do k elements, which
gives a bound that few others pass. Where that is not close enough, a radix search raises it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Int32, Uint32, Uint64, cute

from ..primitives.arithmetic import highest_bit, maximum, minimum, select
from ..primitives.combine import scan_lanes
from ..primitives.control import repeat, replace_if
from ..primitives.convert import to_words
from ..primitives.hardware import MAX_CLUSTER, VECTOR_BYTES, WARP
from ..primitives.memory import load_shared, store_shared
from ..primitives.ptx import Value
from ..primitives.sync import count_in_cta, load_from_cta, reduce_warp, tally_shared
from .keys import SIGN, Ranking
from .rows import Piece, Row
from .team import Team, largest, shared_words

DIGIT_BITS = 8
BINS = 1 << DIGIT_BITS
"""Each CTA reads all the bins of its cluster, so more of them would cost more than they save."""
BINS_PER_LANE = BINS // WARP
SLACK_SHIFT = 3
"""A bound that an eighth too many peaks reach is close enough."""


class Search:
    """All members of the team must call `bounds` and `narrow` together, and get the same."""

    def __init__(self, smem: Any, team: Team, row: Row, ranking: Ranking, peak: Value) -> None:
        self.team, self.row, self.ranking, self.peak = team, row, ranking, peak
        self._bins, self._totals = shared_words(smem, BINS), shared_words(smem, BINS)

    def bounds(self, k: Value) -> tuple[Value, Value]:
        """A key that at least `k` elements reach, and the row's best key."""
        team, ones = self.team, Uint32(2**32 - 1)
        share = (k + team.ctas - 1) >> highest_bit(team.ctas)

        def bisect(carried: tuple[Value, Value]) -> tuple[Value, Value]:
            bound, bit = carried
            excess = count_in_cta(self.peak >= (bound | bit)) - share
            is_close = (excess >= 0) & (excess <= share >> SLACK_SHIFT)
            return select(excess >= 0, bound | bit, bound), select(is_close, Uint32(0), bit >> 1)

        first = select((share > 0) & (share <= team.threads), Uint32(SIGN), Uint32(0))
        last = Uint32(1 << self.ranking.spare_bits)
        bound, _ = repeat(lambda carried: carried[1] >= last, (Uint32(0), first), bisect)
        inverted, best = team.fold([bound ^ ones, self.peak], largest)
        return inverted ^ ones, best

    def each_from(self, lowest: Value, state: Value, action: Callable[..., Value]) -> Value:
        """Replace `state` by `action(rank, state)` for this thread's ranks from `lowest` on."""
        order, floor = self.row.order, self.ranking.lowest_key(lowest)

        def element(key: Value, index: Value, state: Value) -> Value:
            rank = self.ranking.rank(key, index)
            return replace_if(rank >= lowest, state, partial(action, rank))

        def elements(piece: Piece, state: Value) -> Value:
            for i, key in enumerate(map(order.key, order.values(piece.words, piece.count))):
                state = replace_if(key >= floor, state, partial(element, key, piece.index + i))
            return state

        def visit(piece: Piece, state: Value) -> Value:
            best = order.key(order.best(piece.words, piece.count))
            return replace_if(best >= floor, state, partial(elements, piece))

        return self.row.sweep(self.team, state, visit, wanted=self.peak >= floor)

    def narrow(self, lowest: Value, best: Value, k: Value, limit: Value) -> Value:
        """Raise `lowest` until from `k` to `limit` elements reach it, or it is the k-th's rank."""

        def step(carried: tuple[Value, Value]) -> tuple[Value, Value]:
            lowest, bits = carried  # The k-th rank is less than 2^bits above `lowest`.
            shift = maximum(bits - DIGIT_BITS, Int32(0))
            self._count(lowest, Uint64(shift))
            digit, count = self._last_bin_with(k)
            return lowest + (Uint64(digit) << Uint64(shift)), select(count > limit, shift, Int32(0))

        low, high = to_words(self.ranking.rank(best, 0) - lowest)
        bits = 1 + select(high != 0, 32 + highest_bit(high), highest_bit(low))
        return repeat(lambda carried: carried[1] > 0, (lowest, bits), step)[0]

    def _count(self, lowest: Value, shift: Value) -> None:
        """Fill `_totals` with the team's histogram. Its last bin takes all that lies beyond."""
        team = self.team

        def tally(rank: Value, state: Value) -> Value:
            digit = minimum((rank - lowest) >> shift, Uint64(BINS - 1))
            tally_shared(self._bins + 4 * Int32(digit))
            return state

        def add_up(number: Value) -> None:
            at = 4 * number

            def of_cluster(_: Value) -> Value:
                ctas = range(MAX_CLUSTER)
                return sum([load_from_cta(self._bins + at, i, i < team.ctas) for i in ctas])

            own = Int32(load_shared(self._bins + at, 32)[0])
            store_shared(self._totals + at, [team.replace_in_cluster(own, of_cluster)], 32)

        team.for_each(BINS, lambda number: store_shared(self._bins + 4 * number, [Uint32(0)], 32))
        cute.arch.sync_threads()
        self.each_from(lowest, Int32(0), tally)
        team.synchronise()
        team.for_each(BINS, add_up)
        team.synchronise()

    def _last_bin_with(self, k: Value) -> tuple[Value, Value]:
        """The last bin from which on there are at least `k` elements, and their number."""
        start = self._totals + 4 * BINS_PER_LANE * self.team.lane
        places = range(0, 4 * BINS_PER_LANE, VECTOR_BYTES)
        counts = [Int32(count) for at in places for count in load_shared(start + at, 128)]
        before, total = scan_lanes(sum(counts))
        remaining, reached, fewest = total - before, Int32(0), total
        for count in counts:
            reached += Int32(remaining >= k)
            fewest = select(remaining >= k, remaining, fewest)
            remaining -= count
        return reduce_warp("add", reached) - 1, reduce_warp("min", fewest)
