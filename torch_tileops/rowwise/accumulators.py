"""The traits that a round needs beyond those of the reductions."""

from collections.abc import Sequence

from cutlass import Float32

from ..expr.graph import Expression
from ..expr.stages import Fold
from ..primitives.arithmetic import fast_exp
from ..primitives.ptx import Value
from ..reductions import traits
from ..reductions.traits import LogSumExpOps, Position, State, SumOps, Trait

GAP_SCALE = 2.0**-32
"""Keeps a warp's sum finite where one of two rows is masked by the lowest float, and the other's
weights will turn out to be zero."""

shift = LogSumExpOps.shift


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


class Softmaxes(Joint):
    """A maximum and a sum for each operand, and after those a sum for each "expected"."""

    def __init__(self, fold: Fold, expression: Expression) -> None:
        nodes = {value: expression.node(value) for value in fold.values}
        self.expected = {
            value: ([fold.operands.index(arg) for arg in args], signs)
            for value, (op, args, signs) in nodes.items()
            if op == "expected"
        }
        """The positions of each one's operands, and their signs."""
        self.operands = len(fold.operands)
        super().__init__([LogSumExpOps()] * self.operands + [SumOps()] * len(self.expected))

    def combine(self, a: State, b: State) -> State:
        merged = list(super().combine(a, b))
        for i, ((x, *others), signs) in enumerate(self.expected.values(), 2 * self.operands):
            merged[i] = Float32(0)
            for side in (a, b):
                moves = [shift(side[2 * z]) - shift(merged[2 * z]) for z in others]
                scale = fast_exp(side[2 * x] - shift(merged[2 * x]))
                merged[i] += side[i] * scale + side[2 * x + 1] * scale * gap(moves, signs)
        return tuple(merged)


def gap(terms: Sequence[Value], signs: str) -> Value:
    factors = [float(f"{sign}1") * GAP_SCALE for sign in signs]
    return traits.total([term * factor for term, factor in zip(terms, factors, strict=True)])
