"""Quicker ways to the same state, for the built-in traits whose `combine` is long.

A user's subclass gets none, since it may have replaced any of the methods that they stand for.
"""

from collections.abc import Callable, Sequence

import torch
from cutlass import BFloat16, Float16, Float32, Int32, Int64, Uint32

from ..primitives.arithmetic import add, fast_exp, is_nan, maximum, minimum, select
from ..primitives.convert import extremum_of_pairs, from_words, to_words, unpack
from ..primitives.memory import Words
from ..primitives.ptx import Value, ValueType
from ..primitives.sync import reduce_warp
from .params import Config
from .traits import LogSumExpOps, MaxOps, MinOps, State, SumOps, Trait, pairwise

HIGHEST = 2**31 - 1

Butterfly = Callable[[Trait, State], State]


def _is_built_in(trait: Trait, kind: type[Trait]) -> bool:
    return isinstance(trait, kind) and type(trait).__module__ == kind.__module__


def combine_quickly(trait: Trait, state: State, butterfly: Butterfly) -> State:
    """`butterfly(trait, state)`, where all the groups of the warp hold the same states."""
    if _is_built_in(trait, MaxOps) and trait.acc in (Float32, Int32):
        return _first_of_the_best(state, isinstance(trait, MinOps))
    if _is_built_in(trait, LogSumExpOps):
        peak = _flip_negatives(reduce_warp("max", _rank(state[0]))).bitcast(Float32)
        rescaled = state[1] * fast_exp(state[0] - LogSumExpOps.shift(peak))
        return peak, *butterfly(SumOps(), (rescaled,))
    return butterfly(trait, state)


def _first_of_the_best(state: State, lowest_wins: bool) -> State:
    rank = _rank(state[0], lowest_wins)
    wins = rank == reduce_warp("max", rank)
    index: Words = []
    for word in reversed(to_words(state[1])):
        index.insert(0, reduce_warp("min", select(wins, word, Uint32(2**32 - 1))))
        wins &= word == index[0]
    bits = reduce_warp("max", select(wins, to_words(state[0])[0], Uint32(0)))
    return from_words([bits], type(state[0])), from_words(index, Int64)


def _rank(value: Value, lowest_wins: bool = False) -> Value:
    """An `Int32` that is larger for a better value. NaN is the best, and both zeros tie."""
    is_float = isinstance(value, Float32)
    rank = _flip_negatives(add(value, Float32(0)).bitcast(Int32)) if is_float else value
    rank = rank ^ -1 if lowest_wins else rank
    return select(is_nan(value), Int32(HIGHEST), rank) if is_float else rank


def _flip_negatives(bits: Value) -> Value:
    """From a float's bits to an integer in the same order, and back."""
    return bits ^ ((bits >> 31) & HIGHEST)


def picks_one(trait: Trait, config: Config) -> bool:
    """Whether a batch's state is that of its best vector alone, as it is in memory."""
    return _is_built_in(trait, MaxOps) and config.through is None and config.dtype != torch.bool


def best_vector(
    trait: Trait, element: ValueType, batch: Sequence[Words], present: Sequence[Value]
) -> tuple[Words, Value]:
    """The first of the vectors that hold the best element, and its number.

    Those that are not `present` come last, and the first one is.
    """
    assert isinstance(trait, MaxOps)
    name, better = ("min", minimum) if isinstance(trait, MinOps) else ("max", maximum)

    def peak_of(words: Words) -> Value:
        if element in (Float16, BFloat16) and trait.acc is Float32:
            words = [pairwise(lambda a, b: extremum_of_pairs(name, a, b, element), words)]
        values = unpack(words, element, 32 * len(words) // element.width)
        return pairwise(better, [trait.acc(value) for value in values])

    def later_if_better(a: State, b: State) -> State:
        take = b[0] & trait.beats(b[1], a[1])
        return a[0], *[select(take, y, x) for x, y in zip(a[1:], b[1:], strict=True)]

    entrants = [(present[i], peak_of(words), Int32(i), *words) for i, words in enumerate(batch)]
    _, _, number, *words = pairwise(later_if_better, entrants)
    return words, number
