"""What each row op computes, apart from how the work is spread over the GPU.

A formula's methods run while the kernel is traced. They get values by name: the call's numbers,
the row's scalars, what `finish` has made of them, and an element's inputs and columns. An
optional operand or number that the call lacks is not among them.
"""

import math
import operator
from collections.abc import Callable

import torch
from cutlass import Float32, Int32, cute

from ..primitives.arithmetic import (
    LOG2_E,
    approximate,
    fast_divide,
    fast_exp,
    fast_exp2,
    fma,
    maximum,
    minimum,
    multiply,
    nearest_integer,
    select,
)
from ..primitives.control import replace_if, require
from ..primitives.convert import ELEMENT_TYPES, pack, unpack
from ..primitives.ptx import Value
from ..primitives.sync import any_in_warp
from ..reductions.traits import AbsMaxOps, AMaxOps, LogSumExpOps, State, SumOps, Trait, VarMeanOps
from .contract import Config
from .share import Piece, Share, Values, load
from .traits import SmoothedOps, SumsOps

FLOAT32 = torch.finfo(torch.float32)


class Formula:
    trait: Trait | None = None
    """Combines the states of the warps that share a row. None if nothing is reduced."""

    def __init__(self, config: Config) -> None:
        self.dtypes = {operand.name: operand.dtype for operand in config.operands + config.numbers}

    def term(self, e: Values) -> Value:
        """What the trait gets of an element."""
        return e["x"]

    def fold(self, share: Share) -> State:
        """The state of the elements that a warp holds of the row."""
        assert self.trait
        return share.reduce(self.trait, self.term)

    def finish(self, row: Values, state: State) -> Values:
        """The row's statistics, and whatever else `apply` needs."""
        return {}

    def apply(self, e: Values) -> Values:
        """An element's outputs, and its terms of the column sums."""
        raise NotImplementedError


def _exp(x: Value, result: torch.dtype) -> Value:
    """As precise as the `result` needs, down to its subnormal numbers."""
    if result == torch.float32:
        return cute.math.exp(x)
    root = fast_exp2(x * (LOG2_E / 2))
    return root * root


def _sum_or_nan(state: State) -> Value:
    """A row whose maximum is infinite has no softmax."""
    return select(cute.math.abs(state[0]) == math.inf, Float32(math.nan), state[1])


class Softmax(Formula):
    trait: Trait = LogSumExpOps()

    def fold(self, share: Share) -> State:
        # The maximum first, so that no sum has to be rescaled within a warp.
        (peak,) = share.reduce(AMaxOps(), self.term)
        shift = LogSumExpOps.shift(peak)
        return peak, *share.reduce(SumOps(), lambda e: fast_exp(e["x"] - shift))

    def finish(self, row: Values, state: State) -> Values:
        return {"peak": state[0], "scale": 1 / _sum_or_nan(state)}

    def apply(self, e: Values) -> Values:
        return {"y": _exp(e["x"] - e["peak"], self.dtypes["y"]) * e["scale"]}


class LogSoftmax(Softmax):
    def finish(self, row: Values, state: State) -> Values:
        return {"peak": state[0], "log_sum": cute.math.log(_sum_or_nan(state))}

    def apply(self, e: Values) -> Values:
        return {"y": (e["x"] - e["peak"]) - e["log_sum"]}


class SoftmaxBackward(Formula):
    trait = SumOps()

    def term(self, e: Values) -> Value:
        return e["dy"] * e["y"]

    def finish(self, row: Values, state: State) -> Values:
        return {"total": state[0]}

    def apply(self, e: Values) -> Values:
        return {"dx": (e["dy"] - e["total"]) * e["y"]}


class LogSoftmaxBackward(SoftmaxBackward):
    def term(self, e: Values) -> Value:
        return e["dy"]

    def apply(self, e: Values) -> Values:
        return {"dx": e["dy"] - _exp(e["y"], self.dtypes["dx"]) * e["total"]}


def _weighted(e: Values, value: Value, product: Callable[..., Value] = operator.mul) -> Value:
    if "weight" not in e:
        return value
    return product(value, e["weight"] + e["weight_offset"] if "weight_offset" in e else e["weight"])


def _affine(e: Values, value: Value) -> Value:
    return _weighted(e, value) + e["bias"] if "bias" in e else _weighted(e, value)


def _rstd(row: Values, squares: Value) -> Value:
    return approximate("rsqrt", squares * row["per_column"] + Float32(row["eps"]))


class RmsNorm(Formula):
    """With a residual, what is normalised is the sum as it is stored."""

    trait = SumOps()

    def _value(self, e: Values) -> Value:
        if "residual" not in e:
            return e["x"]
        element = ELEMENT_TYPES[self.dtypes["sum"]]
        return unpack(pack([e["x"] + e["residual"]], element), element, 1)[0]

    def term(self, e: Values) -> Value:
        value = self._value(e)
        return value * value

    def finish(self, row: Values, state: State) -> Values:
        return {"rstd": _rstd(row, state[0])}

    def apply(self, e: Values) -> Values:
        value = self._value(e)
        return {"y": _affine(e, value * e["rstd"]), "sum": value}


class LayerNorm(Formula):
    trait = VarMeanOps()

    def fold(self, share: Share) -> State:
        # Two passes over the registers are cheaper than merging a mean for each vector.
        total, count = share.reduce(SumsOps(2), lambda e: (e["x"], Float32(1)))
        inverse = fast_divide(Float32(1), maximum(count, Float32(1)))
        pivot = total * inverse

        def moments(e: Values) -> State:
            offset = e["x"] - pivot
            return offset, offset * offset

        offsets, squares = share.reduce(SumsOps(2), moments)
        shift = offsets * inverse
        state = count, pivot, shift, maximum(squares - shift * offsets, Float32(0))
        # Near the largest float these sums overflow, and the trait's own arithmetic does not.
        overflows = any_in_warp(~(squares < math.inf))
        return replace_if(overflows, state, lambda _: share.reduce(self.trait, self.term))

    def finish(self, row: Values, state: State) -> Values:
        _, large, small, squares = state
        return {"mean": large + small, "rstd": _rstd(row, squares)}

    def apply(self, e: Values) -> Values:
        return {"y": _affine(e, (e["x"] - e["mean"]) * e["rstd"])}


class NormBackward(Formula):
    """Of `layer_norm` if the rows have a mean, and otherwise of `rms_norm`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.trait = SumsOps(2 if "mean" in self.dtypes else 1)

    @staticmethod
    def _normalised(e: Values) -> Value:
        return (e["x"] - e["mean"] if "mean" in e else e["x"]) * e["rstd"]

    @staticmethod
    def _gradient(e: Values) -> Value:
        """Rounded in both passes, so that equal gradients cancel their mean exactly."""
        return _weighted(e, e["dy"], multiply)

    def term(self, e: Values) -> Value:
        grad = self._gradient(e)
        return (grad * self._normalised(e), grad)[: 2 if "mean" in e else 1]

    def finish(self, row: Values, state: State) -> Values:
        return {"means": [total * row["per_column"] for total in state]}

    def apply(self, e: Values) -> Values:
        normalised, grad = self._normalised(e), self._gradient(e)
        if "mean" in e:
            grad -= e["means"][1]
        dx = (grad - normalised * e["means"][0]) * e["rstd"]
        return {
            "dx": dx + e["dsum"] if "dsum" in e else dx,
            "dweight": e["dy"] * normalised,
            "dbias": e["dy"],
        }


def _capped(e: Values, logit: Value) -> Value:
    return e["softcap"] * cute.math.tanh(logit * e["per_softcap"]) if "softcap" in e else logit


def _element_at(row: Values, name: str, column: Value, present: Value) -> Value:
    cursor = row["cursors"][name]
    words = load(cursor, Piece(column, 1, present))
    return unpack(words, ELEMENT_TYPES[cursor.operand.dtype], 1)[0]


class CrossEntropy(Formula):
    """A row's loss is a weighted sum of `-log_softmax`, and `mass` is the sum of those weights."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.trait = SmoothedOps() if "smoothing" in self.dtypes else LogSumExpOps()

    def fold(self, share: Share) -> State:
        peak = _capped(share.row, share.reduce(AMaxOps(), self.term)[0])
        shift = LogSumExpOps.shift(peak)
        fields = 3 if "smoothing" in share.row else 1

        def terms(e: Values) -> State:
            logit, weight = _capped(e, e["x"]) - shift, e.get("weight", Float32(1))
            return (fast_exp(logit), -logit * weight, weight)[:fields]

        return peak, *share.reduce(SumsOps(fields), terms)

    def finish(self, row: Values, state: State) -> Values:
        target, zero = row["target"], Float32(0)
        counts, in_range = target != row["ignore_index"], (target >= 0) & (target < row["width"])
        share = Float32(1)
        if "weight" in row["cursors"]:
            share = _element_at(row, "weight", target, in_range)
        require(in_range | ~counts, "cross_entropy: a target is not a class, nor ignore_index")

        total = _sum_or_nan(state)
        log_sum, logit = cute.math.log(total), _capped(row, _element_at(row, "x", target, in_range))
        loss, mass = share * ((state[0] - logit) + log_sum), share
        if "smoothing" in row:
            kept, spread = 1 - row["smoothing"], row["smoothing"] * row["per_column"]
            loss = kept * loss + spread * (state[2] + state[3] * log_sum)
            mass = kept * mass + spread * state[3]
        loss, share = select(counts, loss, zero), select(counts, share, zero)
        scale = select(counts, mass, zero) / total
        return {"loss": loss, "result": loss, "share": share, "peak": state[0], "scale": scale}


class CrossEntropyBackward(Formula):
    def finish(self, row: Values, state: State) -> Values:
        grad = row["grad"] / row["total"] if "total" in row else row["grad"]
        grad = select(row["target"] == row["ignore_index"], Float32(0), grad)
        values = {"scale": grad * row["scale"], "hit": grad * row["share"]}
        if "smoothing" in row:
            values["hit"] *= 1 - row["smoothing"]
            values["spread"] = grad * row["smoothing"] * row["per_column"]
        return values | {"target": Int32(row["target"])}

    def apply(self, e: Values) -> Values:
        logit = _capped(e, e["x"])
        dx = _exp(logit - e["peak"], self.dtypes["dx"]) * e["scale"]
        dx = select(e["target"] - e["start"] == e["place"], dx - e["hit"], dx)
        if "spread" in e:
            dx -= _weighted(e, e["spread"])
        if "softcap" in e:
            tanh = cute.math.tanh(e["x"] * e["per_softcap"])
            dx *= 1 - tanh * tanh
        return {"dx": dx}


class Rescale(Formula):
    def apply(self, e: Values) -> Values:
        return {"y": e["x"] * e["factor"]}


class Quantize(Formula):
    trait = AbsMaxOps()

    def finish(self, row: Values, state: State) -> Values:
        scale = maximum(state[0] * row["per_limit"], Float32(FLOAT32.smallest_normal))
        return {
            "scale": scale,
            "divisor": minimum(scale, Float32(FLOAT32.max)),
            "inverse": 1 / scale,
        }

    def apply(self, e: Values) -> Values:
        # One correction makes it the rounded quotient. Exact ties are common in 16-bit data.
        guess = e["x"] * e["inverse"]
        quotient = fma(fma(-guess, e["divisor"], e["x"]), e["inverse"], guess)
        if self.dtypes["y"] == torch.int8:
            return {"y": nearest_integer(quotient)}
        return {"y": quotient}
