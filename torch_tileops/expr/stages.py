"""Readies a graph of rows for a kernel: cheaper operations where they do no harm, and rounds.

A *round* is one pass over a row, which makes all reductions whose operands are known by then.
"""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ..runtime.operands import HALVES
from .fusion import Fusion, per_element
from .graph import Builder, Expression, Node, Term
from .operations import REDUCERS
from .types import Formula, Type

SMOOTH = ("add", "sub", "mul", "div", "fma", "neg", "where", "sum", "total", "derived", "spread")
"""Steps after which an error in the last bits of float32 is still one."""
TINY, HUGE, LIFT = 2.0**-100, 2.0**100, 2.0**64
"""A divisor beyond these is scaled, so that its reciprocal is a normal number."""
FOLDS = {"sum_exp": "softmax", "expected": "softmax", "centre": "moments", "squares": "moments"}


class Fold(NamedTuple):
    """One accumulator."""

    kind: str
    """The name of a reducer, "moments", or "softmax" for all of a round's that exponentiate."""
    operands: tuple[int, ...]
    values: tuple[int, ...]
    """The reducers that it answers."""
    state_bytes: int


def simplified(fusion: Fusion) -> Expression:
    """The same values, without the nodes that only gradients need."""
    expression, types = fusion.expression, fusion.types
    varying = tuple(map(fusion.runs_along_row, fusion.inputs))
    varies, loose = per_element(expression, varying), _loose(expression, fusion.saved)
    # A product with other uses must be rounded in a sum too, or the two would not cancel.
    uses = collections.Counter([arg for node in expression.nodes for arg in node.args])
    builder = Builder()
    f, values = builder.apply, [builder.input() for _ in varying]
    for value, (op, args, detail) in expression.numbered():
        operands = [values[arg] for arg in args]
        if op in ("derived", "detach", "spread"):
            term = operands[0]
        elif op == "sum" and (found := _expectation(expression, args[0], values)):
            term = found
        elif op == "cast" and _undoes(expression, types, value):
            term = operands[0].args[0]
        elif op == "exp" and (value in loose or expression.node(args[0]).detail == "log_softmax"):
            term = f("short_exp", *operands)
        elif op == "div" and varies[args[0]] and not varies[args[1]] and not operands[1].is_number:
            term = _quotient(*operands, is_loose=value in loose)
        elif op == "gather" and operands[1].node[:2] in _indices_of(operands[0]):
            term = f(operands[1].node.op.replace("arg", "a"), operands[0])
        elif (
            op in ("sum", "total")
            and (factors := _factors(operands[0], types[args[0]]))
            and uses[args[0]] == 1
        ):
            term = f(op, f("summand", *factors), detail=detail)
        else:
            term = f(op, *operands, detail=detail)
        values.append(term)
    return builder.finish([values[v] for v in expression.outputs], values[: len(varying)])


def _expectation(expression: Expression, product: int, values: Sequence[Term]) -> Term | None:
    """The sum of probabilities times log-probabilities, as in an entropy or a divergence.

    It can be made in the round that finds the softmax's own sum, and rescaled along with that.
    """

    def signed(value: int, sign: int) -> list[tuple[int, Node]]:
        node = expression.node(value)
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(node.op)
        if not signs:
            return [(sign, node)]
        return [t for arg, s in zip(node.args, signs, strict=True) for t in signed(arg, sign * s)]

    (outer, node), *more = signed(product, 1)
    for first, second in (node.args, node.args[::-1]) if node.op == "mul" and not more else ():
        (sign, weight), *more = signed(first, outer)
        is_exp = weight.op == "exp"
        weight, logs = expression.node(weight.args[0]) if is_exp else weight, signed(second, sign)
        if more or weight.detail != ("log_softmax" if is_exp else "softmax"):
            continue
        if any(log.detail != "log_softmax" for _, log in logs):
            continue
        sources = [each.args[1] for each in (weight, *[log for _, log in logs])]
        if len({_ready(expression)[source] for source in sources}) > 1:
            continue
        x, *others = [values[source] for source in sources]
        f, signs = x.builder.apply, "".join(["+" if s > 0 else "-" for s, _ in logs])
        totals = [s * f("log", f("sum_exp", z)) for (s, _), z in zip(logs, others, strict=True)]
        return f("expected", x, *others, detail=signs) / f("sum_exp", x) - sum(
            totals[1:], totals[0]
        )
    return None


def _undoes(expression: Expression, types: Sequence[Type], cast: int) -> bool:
    """Whether it narrows what was only just widened."""
    (operand,), dtype = expression.node(cast).args, types[cast].dtype
    inner = expression.node(operand)
    is_widened = inner.op == "cast" and (inner.dtype, dtype in HALVES) == (torch.float32, True)
    return is_widened and types[inner.args[0]].dtype == dtype


def _indices_of(x: Term) -> list[tuple[str, tuple[int]]]:
    return [(op, (x.value,)) for op in ("argmax", "argmin")]


def _factors(term: Term, kind: Type) -> list[Term]:
    """Of a product of floats, which may be fused with the addition that takes it."""
    is_square = term.node.op == "pow" and term.args[1].node.detail == "2"
    factors = term.args[:1] * 2 if is_square else term.args if term.node.op == "mul" else []
    return factors if kind.dtype == torch.float32 else []


def _quotient(x: Term, divisor: Term, *, is_loose: bool) -> Term:
    """A division by a value of the row takes one reciprocal."""
    f, size = x.builder.apply, x.builder.apply("abs", divisor)
    one = f("cast", 1, detail=torch.float32)
    scale = f("where", size < TINY, LIFT, f("where", size > HUGE, 1 / LIFT, one))
    x, divisor = x * scale, divisor * scale
    return x * (1 / divisor) if is_loose else f("quotient", x, divisor, 1 / divisor)


def _loose(expression: Expression, saved: int) -> set[int]:
    """The values whose last bits are lost in a rounding to 16 bits, wherever they are used."""
    strict = set(expression.outputs[: len(expression.outputs) - saved])
    for value, node in reversed(list(expression.numbered())):
        rounds = node.op == "cast" and node.dtype in HALVES
        if not rounds and (value in strict or node.op not in SMOOTH):
            strict.update(node.args[:1] if node.op == "derived" else node.args)
    return set(range(expression.inputs + len(expression.nodes))) - strict


@functools.lru_cache(maxsize=1024)
def _ready(expression: Expression) -> list[int]:
    """For each value, the rounds after which it is known."""
    ready = [0] * expression.inputs
    for op, args, _ in expression.nodes:
        ready.append(max([ready[arg] for arg in args], default=0) + (op in REDUCERS))
    return ready


@functools.lru_cache(maxsize=1024)
def rounds_of(formula: Formula) -> tuple[tuple[Fold, ...], ...]:
    expression, ready = formula.expression, _ready(formula.expression)
    exponentiated = {node.args for node in expression.nodes if node.op == "sum_exp"}
    rounds: dict[int, dict[tuple[str, int], list[int]]] = {}
    for value, (op, args, _) in expression.numbered():
        if op in REDUCERS:
            kind = "softmax" if op == "amax" and args in exponentiated else FOLDS.get(op, op)
            key = kind, 0 if kind == "softmax" else args[0]
            rounds.setdefault(ready[value], {}).setdefault(key, []).append(value)

    def fold(kind: str, values: Sequence[int]) -> Fold:
        nodes = [expression.node(value) for value in values]
        operands = tuple(dict.fromkeys([arg for node in nodes for arg in node.args]))
        size = max(formula.types[operands[0]].dtype.itemsize, 4) + 8 * kind.startswith("arg")
        if kind == "softmax":
            size = 8 * len(operands) + 4 * sum(node.op == "expected" for node in nodes)
        return Fold(kind, operands, tuple(values), 16 if kind == "moments" else size)

    return tuple([tuple([fold(k[0], v) for k, v in rounds[i].items()]) for i in sorted(rounds)])


def read_whole(expression: Expression, targets: Collection[int]) -> set[int]:
    """What a pass that computes `targets` needs of every column."""
    needed = set(targets)
    for value, node in reversed(list(expression.numbered())):
        if value in needed and node.op not in (*REDUCERS, "gather"):
            needed.update(node.args)
    return needed
