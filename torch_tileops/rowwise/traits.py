"""The accumulators that the row formulas need beyond the reductions' own."""

from cutlass import Float32

from ..primitives.ptx import Value
from ..reductions.traits import LogSumExpOps, State, Trait


class SumsOps(Trait):
    """Several sums side by side. An element is a tuple with a term for each."""

    def __init__(self, fields: int) -> None:
        super().__init__(Float32)
        self.fields = fields

    def identity(self) -> State:
        return tuple(Float32(0) for _ in range(self.fields))

    def lift(self, value: Value, index: Value) -> State:
        return tuple(value)

    def combine(self, a: State, b: State) -> State:
        return tuple(x + y for x, y in zip(a, b, strict=True))


class WeightedMeanOps(SumsOps):
    """The state is the sum of weighted terms and the sum of the weights."""

    def finish(self, state: State) -> tuple[Value, ...]:
        return state[0] / state[1], state[1]


class SmoothedOps(LogSumExpOps):
    """For label smoothing, two more fields: the sums of `w * (shift(maximum) - x)` and of `w`.

    Measured from the maximum, the distances do not cancel when all logits are large.
    """

    def identity(self) -> State:
        return *super().identity(), Float32(0), Float32(0)

    def combine(self, a: State, b: State) -> State:
        peak, total = super().combine(a[:2], b[:2])
        moved = [x[2] + x[3] * (self.shift(peak) - self.shift(x[0])) for x in (a, b)]
        return peak, total, moved[0] + moved[1], a[3] + b[3]
