"""A round of reductions, as far as the warp: threads fold their pieces, and lanes combine."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial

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
from ..reductions.traits import AMaxOps, State, SumOps, Trait, VarMeanOps
from .accumulators import GAP_SCALE, Joint, Softmaxes, gap, shift
from .compute import Row
from .params import Config, Operand
from .pieces import Piece

TRAITS: dict[str, Callable[..., Trait]] = {
    "sum": SumOps,
    "amax": AMaxOps,
    "amin": traits.AMinOps,
    "argmax": traits.MaxOps,
    "argmin": traits.MinOps,
    "moments": VarMeanOps,
}
CHEAP, MAX_CHEAP = ("input", "constant", "cast", "add", "sub", "mul", "fma", "neg", "where"), 8
"""An operand of so few such steps is computed twice, which is cheaper than rescaling each piece."""

Sum = tuple[Trait, Sequence[int], Callable[..., Value]]
"""A trait, some values of the formula, and what it gets of their elements."""
Passes = Generator[list[Sum], list[State], State]
"""Yields the sums of each pass over the pieces, gets their states, and returns its own."""


class Held:
    """The pieces that a thread holds of a row, still packed as they were in memory."""

    def __init__(
        self, pieces: Sequence[Piece], words: Mapping[Operand, Sequence[Words]], lanes: Value
    ) -> None:
        self.pieces, self.words, self._lanes = pieces, words, minimum(lanes, Int32(WARP))

    def reduce(self, row: Row, sums: Sequence[Sum]) -> list[State]:
        """Over those threads of the warp that hold the same row."""
        joint = Joint([trait for trait, _, _ in sums])
        targets = list(dict.fromkeys([value for _, operands, _ in sums for value in operands]))

        def fold(index: int, state: State) -> State:
            piece = self.pieces[index]
            found = row.on_piece(targets, piece, lambda o: self.words[o][index])
            elements = {v: x.repeated(piece.length) for v, x in zip(targets, found, strict=True)}
            values = [list(map(term, *[elements[v] for v in own])) for _, own, term in sums]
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
        self.config, self.folds, self.expression = config, folds, config.formula.expression
        self.operands = [operand for fold in folds for operand in fold.operands]
        self.trait = Joint([self._trait(fold) for fold in folds])

    def _trait(self, fold: Fold) -> Trait:
        if fold.kind == "softmax":
            return Softmaxes(fold, self.expression)
        return TRAITS[fold.kind](register(self.config.formula.types[fold.operands[0]].dtype))

    def fold(self, row: Row, held: Held) -> State:
        """The state of the elements that a warp holds. The row is ready for `operands`."""
        plans = dict(enumerate(map(self._passes, self.folds, self.trait.members)))
        asked = {i: next(plan) for i, plan in plans.items()}
        states = {}
        while asked:  # The accumulators share their passes.
            found = iter(held.reduce(row, [each for sums in asked.values() for each in sums]))
            for i, sums in list(asked.items()):
                try:
                    asked[i] = plans[i].send([next(found) for _ in sums])
                except StopIteration as done:
                    states[i] = done.value
                    del asked[i]
        for i, fold in enumerate(self.folds):
            if fold.kind == "moments" and self._is_cheap(fold):
                # Near the largest float the sums overflow, and the trait's own arithmetic does not.
                again = partial(held.reduce, row, [(VarMeanOps(), fold.operands, _same)])
                overflows = any_in_warp(~(states[i][3] < math.inf))
                states[i] = replace_if(overflows, states[i], lambda _, again=again: again()[0])
        return tuple([field for i in sorted(states) for field in states[i]])

    def _passes(self, fold: Fold, trait: Trait) -> Passes:
        if isinstance(trait, Softmaxes) and (trait.expected or self._is_cheap(fold)):
            return _softmaxes(fold.operands, trait)
        if fold.kind == "moments" and self._is_cheap(fold):
            return _moments(fold.operands)
        members = trait.members if isinstance(trait, Joint) else [trait]
        return _at_once([(own, [x], _same) for own, x in zip(members, fold.operands, strict=True)])

    def _is_cheap(self, fold: Fold) -> bool:
        varies = self.config.varies
        known = [value for value, own in enumerate(varies) if not own]
        steps = [
            value for value in needed_for(self.expression, fold.operands, known) if varies[value]
        ]
        is_short = len(steps) <= MAX_CHEAP * len(fold.operands)
        return is_short and all(self.expression.node(value).op in CHEAP for value in steps)

    def results(self, state: State) -> dict[int, Value]:
        """The value of each reducer."""
        found = {}
        for fold, trait, own in zip(
            self.folds, self.trait.members, self.trait.split(state), strict=True
        ):
            for value in fold.values:
                op, args, _ = self.expression.node(value)
                if isinstance(trait, Softmaxes) and op == "expected":
                    found[value] = own[2 * trait.operands + list(trait.expected).index(value)] * (
                        1 / GAP_SCALE
                    )
                else:
                    found[value] = _result(op, own[2 * fold.operands.index(args[0]) :])
        return found


def _at_once(sums: list[Sum]) -> Passes:
    states = yield sums
    return tuple([field for state in states for field in state])


def _softmaxes(operands: Sequence[int], trait: Softmaxes) -> Passes:
    """The maxima first, so that no sum has to be rescaled within a warp."""
    peaks = yield [(AMaxOps(), [x], _same) for x in operands]
    shifts = [shift(peak) for (peak,) in peaks]

    def weighted(positions: list[int], signs: str, *elements: Value) -> Value:
        x, *others = [elements[i] - shifts[i] for i in positions]
        return fast_exp(x) * gap(others, signs)

    sums: list[Sum] = [
        (SumOps(), [x], lambda element, by=by: fast_exp(element - by))
        for x, by in zip(operands, shifts, strict=True)
    ]
    sums += [(SumOps(), operands, partial(weighted, *each)) for each in trait.expected.values()]
    totals = yield sums
    pairs = [
        field for (peak,), (total,) in zip(peaks, totals, strict=False) for field in (peak, total)
    ]
    return *pairs, *[total for (total,) in totals[len(operands) :]]


def _moments(x: Sequence[int]) -> Passes:
    (total,), (count,) = yield [(SumOps(), x, _same), (SumOps(), x, lambda _: Float32(1))]
    inverse = fast_divide(Float32(1), maximum(count, Float32(1)))
    pivot = total * inverse
    (offsets,), (squares,) = yield [
        (SumOps(), x, lambda element: element - pivot),
        (SumOps(), x, lambda element: (element - pivot) * (element - pivot)),
    ]
    rest = offsets * inverse
    return count, pivot, rest, maximum(squares - rest * offsets, Float32(0))


def _result(op: str, state: State) -> Value:
    if op == "sum_exp":  # A row whose maximum is infinite has no softmax.
        return select(cute.math.abs(state[0]) == math.inf, Float32(math.nan), state[1])
    if op == "centre":
        return state[1] + state[2]
    return state[-1 if op in ("squares", "argmax", "argmin") else 0]
