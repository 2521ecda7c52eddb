"""Rewrites a `Fusion` so that it can run on some of its rows at a time."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from . import row_autodiff
from .fusion import Fusion, Port, Size, after_totals, per_element
from .graph import Builder, Term, needed_for
from .operations import REDUCERS

ROWS = ((0,),)
"""The dimensions of a vector with a value for each row."""


class Split(NamedTuple):
    body: Fusion
    """Over a matrix. It gives the results that each row has, and then what is summed over rows."""
    numbers: list[float]
    """Its last arguments, which stand for the sizes that depend on the number of rows."""
    tail: Fusion | None
    """The other results. It takes those summands, and then the arguments `tail_reads`."""
    tail_reads: list[int]
    places: list[int]
    """For each of the original results, its position among the body's and then the tail's."""


def split(fusion: Fusion, frame: Sequence[int], order: Sequence[int]) -> Split:
    """`order` lists the old positions of the arguments. No result may run along a row."""
    rows, columns = math.prod(frame[: fusion.outer_axes]), math.prod(frame[fusion.outer_axes :])
    ports, numbers = list[Port | Size](), list[float]()
    for port in fusion.inputs:
        if isinstance(port, Port):
            has = any(axis < fusion.outer_axes for axis in port.axes), fusion.runs_along_row(port)
            dims = tuple([(axis,) for axis in range(2) if has[axis]])
            port = Port(order.index(port.position), dims)
        elif port.has_rows:
            numbers.append(port.of(rows, columns))
            port = Port(len(order) + len(numbers) - 1)
        ports.append(port)

    expression, later = fusion.expression, after_totals(fusion.expression)
    early = [i for i, value in enumerate(expression.outputs) if value not in later]
    last = [i for i, value in enumerate(expression.outputs) if value in later]
    totals = [value for value, node in expression.numbered() if node.op == "total"]
    own = [expression.outputs[i] for i in early] + [expression.node(v).args[0] for v in totals]
    builder = Builder()
    inputs = [builder.input() for _ in ports]
    values = builder.replay(expression, inputs)
    body = Fusion(
        builder.finish([values[value] for value in own], inputs),
        fusion.dtypes,
        tuple(ports),
        tuple([Port(i, ROWS) for i in range(len(own))]),
        ((0,),) * len(own),
        rank=2,
        row_axes=1,
    )
    places = [
        early.index(i) if i in early else len(own) + last.index(i)
        for i in range(len(fusion.outputs))
    ]
    if not last:
        return Split(body, numbers, None, [], places)

    outputs = [expression.outputs[i] for i in last]
    fixed = sorted(needed_for(expression, outputs, totals).intersection(range(len(ports))))
    reads, tail_ports = list[int](), [Port(i, ROWS) for i in range(len(totals))]
    for port in [ports[i] for i in fixed]:
        if isinstance(port, Size):
            numbers.append(port.of(rows, columns))
        reads.append(len(order) + len(numbers) - 1 if isinstance(port, Size) else port.position)
        tail_ports.append(Port(len(tail_ports)))
    rest = builder.finish([values[v] for v in outputs], [values[v] for v in totals + fixed])
    builder = Builder()
    inputs = [builder.input() for _ in tail_ports]
    sums = [builder.apply("sum", summand) for summand in inputs[: len(totals)]]
    values = builder.replay(rest, sums + inputs[len(totals) :])
    tail = Fusion(
        builder.finish([values[value] for value in rest.outputs], inputs),
        tuple([fusion.types[value].dtype for value in totals + fixed]),
        tuple(tail_ports),
        tuple([Port(i) for i in range(len(last))]),
        ((),) * len(last),
        rank=1,
        row_axes=1,
    )
    return Split(body, numbers, tail, reads, places)


class Joint(NamedTuple):
    fusion: Fusion
    """The forward's results, and then the gradients. After the forward's arguments it takes the
    results of `picks`."""
    targets: tuple[int, ...]
    """The arguments whose gradients those are."""
    picks: Fusion | None
    """Gathers ahead of time from what a gradient overwrites."""


@functools.lru_cache(maxsize=1024)
def joint(
    body: Fusion, arguments: int, wanted: tuple[int, ...], seed: int, overwritten: tuple[int, ...]
) -> Joint | None:
    """A forward that also makes the gradients of the sum of one result.

    None if it gathers at a column that only a pass over the row can tell.
    """
    backward = row_autodiff.backward_of(body, wanted, (seed,), False)
    builder = Builder()
    inputs = [builder.input() for _ in body.inputs]
    known = {
        getattr(port, "position", port): x for port, x in zip(body.inputs, inputs, strict=True)
    }
    given = []
    for port in backward.fusion.inputs:
        source, key = backward.reads[port.position] if isinstance(port, Port) else ("size", port)
        given.append(
            builder.apply("cast", 1, detail=torch.float32) if source == "grad" else known[key]
        )
    outputs = []
    for expression, terms in ((body.expression, inputs), (backward.fusion.expression, given)):
        values = builder.replay(expression, terms)
        outputs += [values[value] for value in expression.outputs]
    count = len(body.outputs)
    gradients = [port._replace(position=count + port.position) for port in backward.fusion.outputs]
    whole = body._replace(
        expression=builder.finish(outputs, inputs),
        outputs=(*body.outputs, *gradients),
        orders=body.orders + backward.fusion.orders,
    )
    found = _with_picks(whole, arguments, overwritten)
    return found and Joint(found[0], tuple([share.position for share in backward.shares]), found[1])


def _with_picks(
    fusion: Fusion, arguments: int, overwritten: Collection[int]
) -> tuple[Fusion, Fusion | None] | None:
    """A kernel gathers from memory when it needs to, which may be after another thread's store."""
    expression, builder = fusion.expression, Builder()
    varies = per_element(expression, tuple(map(fusion.runs_along_row, fusion.inputs)))
    inputs = [builder.input() for _ in fusion.inputs]
    values = list(inputs)
    picks: dict[Term, int] = {}
    """Each gather, with the input that it is of."""

    def at_column(value: int, at: Term, bound: Term, fault: str) -> Term:
        op, args, detail = expression.node(value)
        if not varies[value]:
            return values[value]
        if op == "input":
            term = builder.apply("gather", values[value], at, bound, detail=fault)
            if getattr(fusion.inputs[value], "position", None) in overwritten:
                picks[term] = value
            return term
        if op == "column":
            return at.to(torch.int32)
        if op in ("derived", "spread"):
            return at_column(args[0], at, bound, fault)
        return builder.apply(op, *[at_column(x, at, bound, fault) for x in args], detail=detail)

    for op, args, detail in expression.nodes:
        operands = [values[arg] for arg in args]
        if op == "gather":
            values.append(at_column(args[0], operands[1], operands[2], detail))
        else:
            values.append(builder.apply(op, *operands, detail=detail))
    if not picks:
        return fusion, None
    if any(term.node.op in REDUCERS for term in builder.needed(list(picks))):
        return None
    results = tuple([Port(i, ROWS) for i in range(len(picks))])
    first = fusion._replace(
        expression=builder.finish(list(picks), inputs), outputs=results, orders=((0,),) * len(picks)
    )
    rest = fusion._replace(
        expression=builder.finish([values[v] for v in expression.outputs], [*inputs, *picks]),
        dtypes=fusion.dtypes + tuple([fusion.dtypes[value] for value in picks.values()]),
        inputs=(*fusion.inputs, *[Port(arguments + i, ROWS) for i in range(len(picks))]),
    )
    return rest, first
