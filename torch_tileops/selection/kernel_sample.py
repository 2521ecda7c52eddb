"""Draws a token from a row of logits, by rejection, so that nothing is sorted.

A token's *weight* is its probability, relative to the likeliest token's. A token is drawn by
weight from those that `top_k` keeps. It stands if its weight reaches `min_p`, and the tokens
ahead of it weigh less than `top_p` of the whole. Otherwise every token that stands is ahead of
it, so the next is drawn from those. Each attempt halves the remaining weight, on average.

A draw is a *race*: each entrant divides its weight by an exponential variate, and the largest wins.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Float64, Int32, Int64, Uint32, cute

from ..primitives.arithmetic import LOG2_E, fast_divide, fast_exp2, maximum, minimum, select
from ..primitives.control import repeat, replace_if, require
from ..primitives.convert import ELEMENT_TYPES, to_words, unpack
from ..primitives.hardware import MAX_THREADS
from ..primitives.memory import Words, load_global, store_global
from ..primitives.ptx import Value
from ..primitives.random import Philox, exponential
from ..primitives.sync import exchange, follow_previous_kernel, reduce_warp
from ..reductions.folding import source_types
from ..runtime.compiler import Program
from .keys import Ranking, lowest_value
from .params import Config, SampleParams, Settings
from .references import FLOAT32
from .rows import Piece, Row
from .search import Search
from .team import Team

SETTING_TYPES = Settings(Float64, Int64, Float64, Float64)
"""As numbers, in the launch."""


class Cut(NamedTuple):
    """The tokens *ahead* of it have a larger logit, or this one and a lower index."""

    logit: Value
    index: Value

    def passes(self, logit: Value, index: Value) -> Value:
        return (logit > self.logit) | ((logit == self.logit) & (index < self.index))


@cute.kernel
def sample_kernel(p: SampleParams, setup: Constexpr) -> None:
    """A team has a row. All its CTAs come to the same token, and the first one writes it."""
    _sample(p, *setup)


def _sample(p: SampleParams, config: Config, arch: int) -> None:
    smem = cutlass.memory.SmemAllocator()
    team = Team(smem, p.ctas, arch)
    row = Row(p.source, config, team.number)
    follow_previous_kernel(arch, row.start)
    temperature, top_k, top_p, min_p = _settings(p, config, row.out_offset, team)
    lottery = Lottery(team, row, Philox(p.random), temperature)

    search = Search(smem, team, row, Ranking(row.order, Int32(0)), row.order.key(lottery.peak))
    k = Int32(select(top_k < Int64(row.length), top_k, Int64(0)))
    bound, best = search.bounds(k)
    below, above = [row.order.key(Float32(x)) for x in (-math.inf, math.inf)]
    is_finite = (below < best) & (best < above)
    require(is_finite | (team.thread > 0), "a row of logits has NaN, +inf or no finite value")
    lottery.top = lowest_value(best)

    def keep_top_k(_: Any) -> tuple[Value, Value]:
        lowest = search.narrow(search.ranking.lowest_rank(bound), best, k, k)
        floor = lowest_value(search.ranking.lowest_key(lowest))
        return floor, lottery.share_ahead_of(Cut(floor, row.length))

    floor, share = replace_if(k > 0, (Float32(-math.inf), lottery.whole_share()), keep_top_k)
    winner, whole = lottery.race_members(share, Int32(0))

    def attempt(carried: tuple[Value, ...]) -> tuple[Value, ...]:
        _, turn, winner, *earlier = carried
        token = lottery.race_tokens(winner, Cut(*earlier), turn)
        is_likely = lottery.weight(token.logit) >= min_p

        def judge(_: Any) -> tuple[Value, Value]:
            winner, ahead = lottery.race_members(lottery.share_ahead_of(token), turn + 1)
            return (ahead == 0) | (is_likely & (ahead < top_p * whole)), winner

        stands, winner = replace_if(~is_likely | (top_p < 1), (Boolean(True), winner), judge)
        return stands, turn + 2, winner, *token

    start = Boolean(False), Int32(1), winner, floor, row.length
    token = repeat(lambda carried: ~carried[0], start, attempt)[-1]
    store_global(p.tokens + 8 * row.out_offset, to_words(Int64(token)), 64, team.member == 0)


def _settings(p: SampleParams, config: Config, number: Value, team: Team) -> Settings:
    """Those of a row, with the floats in 32 bits. A temperature of 0 is a `top_p` of 0."""
    values, settings = [], zip(p.settings, config.settings, SETTING_TYPES, strict=True)
    for (given, stride), dtype, kind in settings:
        if dtype is not None:
            words = load_global(given + number * stride * dtype.itemsize, 8 * dtype.itemsize)
            (given,) = unpack(words, ELEMENT_TYPES[dtype], 1)
        values.append(Int64(given) if kind is Int64 else Float32(given))
    temperature, top_k, top_p, min_p = values
    in_range = (temperature >= 0) & (temperature < math.inf) & (top_k >= 0)
    in_range &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    require(in_range | (team.thread > 0), "temperature, top_k, top_p or min_p is out of range")
    top_k, top_p = [select(temperature == 0, type(x)(0), x) for x in (top_k, top_p)]
    return Settings(temperature, top_k, top_p, min_p)


class Lottery:
    """A member's *share* is the weight of its tokens. The members race, and then the winner's."""

    top: Value
    """The row's largest logit, which the caller finds from the members' peaks."""

    def __init__(self, team: Team, row: Row, philox: Philox, temperature: Value) -> None:
        """Makes the first pass over the row."""
        self.team, self.row, self.philox = team, row, philox
        # Neither 0 nor infinity, which a difference of infinity or 0 would turn into NaN.
        scale = minimum(Float32(LOG2_E) / temperature, Float32(FLOAT32.max))
        self.scale = maximum(scale, Float32(FLOAT32.tiny))

        def visit(piece: Piece, carried: tuple[Value, Value]) -> tuple[Value, Value]:
            earlier, share = carried
            peak = maximum(earlier, row.order.best(piece.words, piece.count))
            top = maximum(peak, Float32(FLOAT32.min))
            added = sum(self.weight(logit, top) for logit, _ in self._tokens(piece))
            return peak, share * self.weight(earlier, top) + added

        start = Float32(-math.inf), Float32(0)
        self.peak, self._share = row.sweep(team, start, visit)

    def weight(self, logit: Value, top: Value | None = None) -> Value:
        return fast_exp2((logit - (self.top if top is None else top)) * self.scale)

    def whole_share(self) -> Value:
        return self._share * self.weight(self.peak)

    def share_ahead_of(self, cut: Cut) -> Value:
        def visit(piece: Piece, share: Value) -> Value:
            return share + sum(self._weights_ahead_of(cut, piece))

        return self.row.sweep(self.team, Float32(0), visit, wanted=self.peak >= cut.logit)

    def race_members(self, share: Value, turn: Value) -> tuple[Value, Value]:
        """The winner, and the sum of the shares."""
        member = self.team.member
        score = replace_if(share > 0, Uint32(0), lambda _: self._score(share, member, turn))
        _, winner, total = self.team.fold([score, Uint32(member), share.bitcast(Uint32)], _race)
        return Int32(winner), total.bitcast(Float32)

    def race_tokens(self, member: Value, cut: Cut, turn: Value) -> Cut:
        """Among one member's. Every CTA holds the same race, which saves an exchange."""
        team, row = self.team, self.row

        def visit(piece: Piece, leader: Words) -> Words:
            (weight,) = self._weights_ahead_of(cut, piece)
            score = self._score(weight, piece.index, turn)
            pairs = zip((score, Uint32(piece.index)), leader, strict=True)
            return [select(score > leader[0], new, old) for new, old in pairs]

        leader = row.spread(team, member, [Uint32(0), Uint32(0)], visit)
        index = Int32(team.fold_in_cta(leader, _race)[1])
        return Cut(row.order.values(row.load(index), 1)[0], index)

    def _tokens(self, piece: Piece) -> list[tuple[Value, Value]]:
        logits = self.row.order.values(piece.words, piece.count)
        return [(logit, piece.index + i) for i, logit in enumerate(logits)]

    def _weights_ahead_of(self, cut: Cut, piece: Piece) -> list[Value]:
        return [
            select(cut.passes(logit, index), self.weight(logit), Float32(0))
            for logit, index in self._tokens(piece)
        ]

    def _score(self, weight: Value, entrant: Value, turn: Value) -> Value:
        """As bits, which have the order of floats that are not negative."""
        variate = exponential(self.philox.word(entrant, self.team.number, turn))
        return fast_divide(weight, variate).bitcast(Uint32)


def _race(entry: Words) -> Words:
    """Folds a score, its entrant, and perhaps a weight, of which it gives the sum."""
    score, entrant, *weights = entry
    best = reduce_warp("max", score)
    winner = reduce_warp("max", select(score == best, entrant, Uint32(0)))
    totals = [weight.bitcast(Float32) for weight in weights]
    for distance in (16, 8, 4, 2, 1):
        totals = [total + exchange(total, distance) for total in totals]
    return [best, winner, *[total.bitcast(Uint32) for total in totals]]


def program(config: Config, arch: int) -> Program:
    pairs = zip(config.settings, SETTING_TYPES, strict=True)
    settings = Settings(*[((Int64 if dtype else kind)(0), Int64(0)) for dtype, kind in pairs])
    random = Int64(0), Int64(0), Int64(0)
    params = SampleParams(source_types(config.dtype), Int64(0), settings, random, Int32(0))
    return Program(sample_kernel, params, (config, arch), MAX_THREADS)
