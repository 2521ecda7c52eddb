"""A round of reductions, as far as the warp: threads fold their pieces, and lanes combine."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ..expr.emit import register
from ..expr.graph import needed_for
from ..expr.stages import Fold
from ..primitives.arithmetic import fast_divide, fast_exp, maximum, minimum, select
from ..primitives.combine import combine_groups
from ..primitives.control import replace_if
from ..primitives.hardware import WARP
from ..primitives.memory import Words
from ..primitives.ptx import Value
from ..primitives.sync import any_in_warp
from ..reductions import traits
from ..reductions.traits import AMaxOps, LogSumExpOps, Position, State, SumOps, Trait, VarMeanOps
from .compute import Row
from .params import Config, Operand
from .pieces import Piece

TRAITS: dict[str, Callable[..., Trait]] = {
    "sum": SumOps,
    "amax": AMaxOps,
    "amin": traits.AMinOps,
    "argmax": traits.MaxOps,
    "argmin": traits.MinOps,
    "softmax": LogSumExpOps,
    "moments": VarMeanOps,
}
CHEAP, MAX_CHEAP = ("input", "constant", "cast", "add", "sub", "mul", "fma", "neg", "where"), 8
"""An operand of so few such steps is computed twice, which is cheaper than rescaling each piece."""

Term = tuple[Trait, int, Callable[[Value], Value]]
"""A trait, the value that it reduces, and what is made of each element first."""


class Joint(Trait):
    """Several accumulators side by side."""

    def __init__(self, members: Sequence[Trait]) -> None:
        super().__init__()
        self.members = members

    def split(self, state: State) -> list[State]:
        fields = iter(state)
        return [tuple([next(fields) for _ in member.identity()]) for member in self.members]

    def identity(self) -> State:
        return tuple([field for member in self.members for field in member.identity()])

    def combine(self, a: State, b: State) -> State:
        each = zip(self.members, self.split(a), self.split(b), strict=True)
        return tuple([field for member, x, y in each for field in member.combine(x, y)])

    def fold(self, state: State, values: Sequence[Value], position: Position) -> State:
        each = zip(self.members, self.split(state), values, strict=True)
        return tuple([field for member, x, own in each for field in member.fold(x, own, position)])


class Held:
    """The pieces that a thread holds of a row, still packed as they were in memory."""

    def __init__(
        self, pieces: Sequence[Piece], words: Mapping[Operand, Sequence[Words]], lanes: Value
    ) -> None:
        self.pieces, self.words, self._lanes = pieces, words, minimum(lanes, Int32(WARP))

    def reduce(self, row: Row, terms: Sequence[Term]) -> list[State]:
        """Over those threads of the warp that hold the same row."""
        joint = Joint([trait for trait, _, _ in terms])

        def fold(index: int, state: State) -> State:
            piece = self.pieces[index]
            found = row.on_piece([term[1] for term in terms], piece, lambda o: self.words[o][index])
            pairs = zip(terms, found, strict=True)
            values = [list(map(term[2], each.repeated(piece.length))) for term, each in pairs]
            return joint.fold(state, values, lambda place: Int64(piece.column + place))

        state = joint.identity()
        for index, piece in enumerate(self.pieces):
            state = self._if_present(piece, state, partial(fold, index))
        return joint.split(combine_groups(joint, state, self._lanes))

    def _if_present(self, piece: Piece, state: State, fold: Callable[[State], State]) -> State:
        return replace_if(piece.present, state, fold)


class HeldSingly(Held):
    """Its pieces are single elements, for which a branch would cost more than it skips."""

    def _if_present(self, piece: Piece, state: State, fold: Callable[[State], State]) -> State:
        pairs = zip(fold(state), state, strict=True)
        return tuple(select(piece.present, new, old) for new, old in pairs)


def _same(x: Value) -> Value:
    return x


class Round:
    def __init__(self, config: Config, folds: Sequence[Fold]) -> None:
        self.config, self.folds, types = config, folds, config.formula.types
        self.operands = [fold.operand for fold in folds]
        self.trait = Joint([TRAITS[f.kind](register(types[f.operand].dtype)) for f in folds])

    def fold(self, row: Row, held: Held) -> State:
        """The state of the elements that a warp holds. The row is ready for `operands`."""
        plans = [self._passes(*pair) for pair in zip(self.folds, self.trait.members, strict=True)]
        answers: list[Any] = [None] * len(plans)
        states: list[Any] = [None] * len(plans)
        while any(state is None for state in states):
            asked = {}
            for i, plan in enumerate(plans):
                if states[i] is None:
                    try:
                        asked[i] = plan.send(answers[i])
                    except StopIteration as done:
                        states[i] = done.value
            terms = [term for own in asked.values() for term in own]
            found = iter(held.reduce(row, terms) if terms else ())
            answers = [[next(found) for _ in asked.get(i, ())] for i in range(len(plans))]
        for i, fold in enumerate(self.folds):
            if fold.kind == "moments" and self._is_cheap(fold.operand):
                # Near the largest float the sums overflow, and the trait's own arithmetic does not.
                again = partial(held.reduce, row, [(VarMeanOps(), fold.operand, _same)])
                overflows = any_in_warp(~(states[i][3] < math.inf))
                states[i] = replace_if(overflows, states[i], lambda _, again=again: again()[0])
        return tuple([field for state in states for field in state])

    def _passes(self, fold: Fold, trait: Trait) -> Any:
        """Yields the terms of each pass over the pieces, gets their states, and returns its own."""
        x = fold.operand
        if fold.kind == "softmax" and self._is_cheap(x):
            ((peak,),) = yield [(AMaxOps(), x, _same)]
            shift = LogSumExpOps.shift(peak)
            ((total,),) = yield [(SumOps(), x, lambda e: fast_exp(e - shift))]
            return peak, total
        if fold.kind == "moments" and self._is_cheap(x):
            (total,), (count,) = yield [(SumOps(), x, _same), (SumOps(), x, lambda _: Float32(1))]
            inverse = fast_divide(Float32(1), maximum(count, Float32(1)))
            pivot = total * inverse
            (offsets,), (squares,) = yield [
                (SumOps(), x, lambda e: e - pivot),
                (SumOps(), x, lambda e: (e - pivot) * (e - pivot)),
            ]
            shift = offsets * inverse
            return count, pivot, shift, maximum(squares - shift * offsets, Float32(0))
        (state,) = yield [(trait, x, _same)]
        return state

    def _is_cheap(self, operand: int) -> bool:
        expression, varies = self.config.formula.expression, self.config.varies
        known = [value for value, own in enumerate(varies) if not own]
        ops = [expression.node(v).op for v in needed_for(expression, [operand], known) if varies[v]]
        return len(ops) <= MAX_CHEAP and all(op in CHEAP for op in ops)

    def results(self, state: State) -> dict[int, Value]:
        """The value of each reducer."""
        found: dict[int, Value] = {}
        for fold, own in zip(self.folds, self.trait.split(state), strict=True):
            found |= {value: _result(op, own) for op, value in fold.results}
        return found


def _result(op: str, state: State) -> Value:
    if op == "sum_exp":  # A row whose maximum is infinite has no softmax.
        return select(cute.math.abs(state[0]) == math.inf, Float32(math.nan), state[1])
    if op == "centre":
        return state[1] + state[2]
    return state[-1 if op in ("squares", "argmax", "argmin") else 0]
