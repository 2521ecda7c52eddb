"""What a `Fusion` comes to for the row kernels, whatever its sizes: a formula and its operands."""

import functools
from typing import NamedTuple

import torch

from ..expr.fusion import Fusion, Port, after_totals, per_element
from ..expr.graph import Builder, Expression, needed_for, restricted
from ..expr.stages import Fold, read_whole, rounds_of, simplified
from ..expr.types import Formula, formula_for
from ..runtime.plan import Decline
from .params import COLUMN, INPUT, NUMBER, OUTPUT, SCALAR, STATISTIC, SUM, TABLE, Operand


class Tail(NamedTuple):
    """What follows the sums over the rows. It runs on one row, whose columns are those rows."""

    fusion: Fusion
    planes: tuple[torch.dtype, ...]
    """Its first inputs, which the first launch writes after its own outputs."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """Its further inputs and its outputs, by their positions in the whole."""


class Schedule(NamedTuple):
    formula: Formula
    varies: tuple[bool, ...]
    inputs: tuple[tuple[int, Operand], ...]
    """Those that are read, each with its position in the fusion."""
    outputs: tuple[tuple[int, Operand], ...]
    """Likewise. Positions past the fusion's own are the planes of the tail."""
    rounds: tuple[tuple[Fold, ...], ...]
    folds_columns: bool
    """A reduction reads a column operand."""
    tail: Tail | None


@functools.lru_cache(maxsize=1024)
def schedule_of(
    fusion: Fusion, numbers: tuple[torch.dtype | None, ...], arch: int
) -> Schedule | Decline:
    """`numbers` has the dtype of each input that is a kernel parameter."""
    whole = simplified(fusion)
    typed = formula_for(whole, fusion.kinds, arch)
    if isinstance(typed, Decline):
        return typed
    later = after_totals(whole)
    stored: list[tuple[int, int, str]] = []
    last = []
    for position, (value, port) in enumerate(zip(whole.outputs, fusion.outputs, strict=True)):
        if value not in later:
            stored.append((position, value, OUTPUT if fusion.runs_along_row(port) else STATISTIC))
        elif fusion.runs_along_row(port):  # It is the cast of a total.
            stored.append((position, whole.node(whole.node(value).args[0]).args[0], SUM))
        else:
            last.append(position)
    tail, terms = _tail(fusion, typed, last) if last else (None, [])
    stored += [(len(fusion.outputs) + i, value, STATISTIC) for i, value in enumerate(terms)]

    values = [value for _, value, _ in stored]
    used = sorted(needed_for(whole, values).intersection(range(whole.inputs)))
    expression = restricted(whole, values, used)
    formula = formula_for(expression, tuple([fusion.kinds[i] for i in used]), arch)
    assert isinstance(formula, Formula)
    varies = per_element(expression, tuple([fusion.runs_along_row(fusion.inputs[i]) for i in used]))
    rounds = rounds_of(formula)
    folded = read_whole(expression, [x for folds in rounds for f in folds for x in f.operands])
    in_vectors = folded | read_whole(expression, expression.outputs)
    outputs = [
        (position, Operand(value, role, formula.types[value].dtype, i))
        for i, ((position, _, role), value) in enumerate(
            zip(stored, expression.outputs, strict=True)
        )
    ]

    # A thread that sums columns holds its column operands for all rows of a segment.
    sums = [fusion.outputs[position] for position, operand in outputs if operand.role == SUM]
    fixed = max([len(port.axes) - fusion.row_axes for port in sums], default=fusion.outer_axes - 1)

    def role_of(value: int, port: Port) -> str:
        if not varies[value]:
            return SCALAR
        if value not in in_vectors:
            return TABLE
        outer = port.axes[: -fusion.row_axes]
        return COLUMN if fusion.outer_axes and all(axis < fixed for axis in outer) else INPUT

    inputs = []
    for value, i in enumerate(used):
        own = fusion.inputs[i]
        role = role_of(value, own) if isinstance(own, Port) and not numbers[i] else NUMBER
        is_shared = role == COLUMN and isinstance(own, Port) and own.axes[0] < fusion.outer_axes
        inputs.append(
            (i, Operand(value, role, numbers[i] or fusion.dtypes[i], is_shared=is_shared))
        )
    if not any(operand.role in (INPUT, OUTPUT) for _, operand in inputs + outputs):
        inputs = [(i, o._replace(role=INPUT) if o.role == COLUMN else o) for i, o in inputs]
    folds_columns = any(o.role == COLUMN and o.value in folded for _, o in inputs)
    return Schedule(formula, varies, tuple(inputs), tuple(outputs), rounds, folds_columns, tail)


def _tail(fusion: Fusion, typed: Formula, positions: list[int]) -> tuple[Tail, list[int]]:
    """With the values whose totals it takes."""
    whole = typed.expression
    outputs = [whole.outputs[position] for position in positions]
    totals = [value for value, node in whole.numbered() if node.op == "total"]
    needed = needed_for(whole, outputs, totals)
    totals = [value for value in totals if value in needed]
    inputs = [value for value in range(whole.inputs) if value in needed]
    rest: Expression = restricted(whole, outputs, [*totals, *inputs])

    builder = Builder()
    given = [builder.input() for _ in range(rest.inputs)]
    sums = [builder.apply("sum", plane) for plane in given[: len(totals)]]
    values = builder.replay(rest, sums + given[len(totals) :])
    planes = tuple([typed.types[value].dtype for value in totals])
    own = Fusion(
        builder.finish([values[output] for output in rest.outputs], given),
        planes + tuple([fusion.dtypes[i] for i in inputs]),
        (*[Port(i, ((0,),)) for i in range(len(totals))], *[Port(-1) for _ in inputs]),
        tuple([Port(i) for i in range(len(outputs))]),
        ((),) * len(outputs),
        rank=1,
        row_axes=1,
    )
    terms = [whole.node(value).args[0] for value in totals]
    return Tail(own, planes, tuple(inputs), tuple(positions)), terms
