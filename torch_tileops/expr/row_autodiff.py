"""Differentiates a `Fusion` into another, which reads the inputs and values saved for each row.

Gradients stay float32. One that flows from a row's elements to a value of the row is summed at
once. Sums over the rows wait until an input is reached, since every step until then is linear.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .fusion import Fusion, Port, Size, after_totals, kinds_of, per_element
from .graph import Builder, Term, data_args
from .operations import OPERATIONS, REDUCERS, STATED, carriers
from .types import types_of


class Share(NamedTuple):
    """A result of a backward, which is the gradient of an argument or a part of it."""

    position: int
    port: Port | None = None
    """If set, the result has all of the frame's outer axes, and is yet to be summed and placed."""


class Backward(NamedTuple):
    fusion: Fusion
    reads: tuple[tuple[str, int], ...]
    """Its arguments, each an "argument" of the forward, a "saved" value or a result's "grad"."""
    shares: tuple[Share, ...]


def differentiable_outputs(fusion: Fusion, wanted: Sequence[int]) -> list[bool]:
    graph = _Graph(fusion, wanted, ())
    return [term in graph.active for term in graph.results]


@functools.lru_cache(maxsize=1024)
def with_saved(fusion: Fusion, wanted: tuple[int, ...]) -> Fusion:
    """The forward, with further results for the gradients of the arguments `wanted`."""
    graph = _Graph(fusion, wanted, range(len(fusion.outputs)))
    saved = graph.saved()
    ports = [graph.port_of(term, len(fusion.outputs) + i) for i, term in enumerate(saved)]
    return fusion._replace(
        expression=graph.builder.finish([*graph.results, *saved], graph.inputs),
        outputs=(*fusion.outputs, *ports),
        orders=(*fusion.orders, *[_row_major(port) for port in ports]),
        saved=len(saved),
    )


@functools.lru_cache(maxsize=1024)
def backward_of(
    fusion: Fusion, wanted: tuple[int, ...], seeds: tuple[int, ...], uses_saved: bool = True
) -> Backward:
    """From the gradients of the results `seeds`, those of the arguments `wanted`.

    Without the saved values it is a function of the inputs, and can be differentiated again.
    """
    graph = _Graph(fusion, wanted, seeds)
    cuts = graph.saved() if uses_saved else []
    saved = _Graph(fusion, wanted, range(len(fusion.outputs))).saved()
    saved_at = {term.value: i for i, term in enumerate(saved)}  # Both graphs start alike.
    outputs, ports, shares = graph.gradients()

    sources: dict[Term, tuple[tuple[str, int] | None, Port | Size]] = {}
    for term, port in zip(graph.inputs, fusion.inputs, strict=True):
        sources[term] = ("argument", port.position) if isinstance(port, Port) else None, port
    sources |= {term: (("saved", saved_at[term.value]), graph.port_of(term, 0)) for term in cuts}
    sources |= {term: (("grad", i), fusion.outputs[i]) for i, term in graph.seeds.items()}
    inputs = [term for term in graph.builder.needed(outputs, cuts) if term in sources]
    reads = list(dict.fromkeys(filter(None, [sources[term][0] for term in inputs])))
    own = [
        port._replace(position=reads.index(read)) if read and isinstance(port, Port) else port
        for read, port in map(sources.__getitem__, inputs)
    ]
    orders = {port.position: _row_major(port) for port in ports}
    if fusion.group_axes:  # Vectors run in one direction in all of a group norm's tensors.
        like = fusion.outputs[0].dims
        orders |= {port.position: fusion.orders[0] for port in ports if port.dims == like}
    backward = fusion._replace(
        expression=graph.builder.finish(outputs, inputs),
        dtypes=tuple([graph.dtypes[term] for term in inputs]),
        inputs=tuple(own),
        outputs=tuple(ports),
        orders=tuple(orders.values()),
    )
    return Backward(backward, tuple(reads), tuple(shares))


def _row_major(port: Port) -> tuple[int, ...]:
    return tuple(reversed(range(len(port.dims))))


class _Graph:
    """The forward and the backward in one builder."""

    def __init__(self, fusion: Fusion, wanted: Sequence[int], seeds: Sequence[int]) -> None:
        self.fusion, self.builder, expression = fusion, Builder(), fusion.expression
        self.inputs = [self.builder.input() for _ in fusion.inputs]
        values = self.builder.replay(expression, self.inputs)
        self.results = [values[output] for output in expression.outputs]
        types = types_of(expression, kinds_of(fusion.dtypes), torch.float32)
        self.dtypes = {term: kind.dtype for term, kind in zip(values, types, strict=True)}
        # A group norm's kernels sum any argument's gradient from those of the elements.
        varying = [fusion.group_axes or fusion.runs_along_row(port) for port in fusion.inputs]
        varies = per_element(expression, tuple(map(bool, varying)))
        self.varies = dict(zip(values, varies, strict=True))
        self.totals = {values[value] for value in after_totals(expression)}
        for term in values:  # The derivative of `squares` needs it.
            if term.node.op == "squares":
                self.dtypes[self.builder.apply("centre", *term.args)] = torch.float32
        self.cuts = [t for t in self.builder.terms if t.node.op in (*REDUCERS, "gather", "total")]

        ports = zip(self.inputs, fusion.inputs, strict=True)
        self.wanted = {t: p for t, p in ports if isinstance(p, Port) and p.position in wanted}
        self.active = set(self.wanted)
        for term in values[expression.inputs :]:
            carried = [values[arg] for arg in carriers(term.node)]
            if self.dtypes[term].is_floating_point and self.active.intersection(carried):
                self.active.add(term)

        self.seeds = {i: self.builder.input() for i in seeds if self.results[i] in self.active}
        self.grads: dict[Term, Term] = {}
        for i, seed in self.seeds.items():
            self.dtypes[seed] = self.dtypes[self.results[i]]
            self.varies[seed] = fusion.runs_along_row(fusion.outputs[i])
            self._add(self.results[i], seed.to(torch.float32))
        for term in reversed(values[expression.inputs :]):
            if term in self.grads:
                self._propagate(term)

    def _add(self, term: Term, share: Term) -> None:
        self.grads[term] = self.grads[term] + share if term in self.grads else share

    def _propagate(self, term: Term) -> None:
        (op, _, detail), args, grad = term.node, term.args, self.grads[term]
        derivative = STATED[detail] if op == "derived" else OPERATIONS[op].derivative
        assert derivative, op
        args = args[1:] if op == "derived" else args
        for arg, share in zip(args, derivative(self._apply, grad, term, *args), strict=False):
            if share is not None and arg in self.active:
                is_repeated = self.varies[term] and not self.varies[arg]
                self._add(arg, self._sum(share) if is_repeated else share)

    def _apply(self, op: str, *operands: Term) -> Term:
        return self._sum(*operands) if op == "sum" else self.builder.apply(op, *operands)

    def _sum(self, share: Term) -> Term:
        """What was gathered needs no reduction."""
        op, args = share.node.op, share.args
        if op == "where" and args[0].node.op == "eq" and args[0].args[0].node.op == "column":
            at, zero = args[0].args[1], args[2].node
            is_gathered = at.node.op == "cast" and any(
                cut.node.op == "gather" and cut.args[1] is at.args[0] for cut in self.cuts
            )
            if is_gathered and zero.detail == "0" and not self._varies(args[1]):
                return args[1]
        if op == "add" and all(map(self._varies, args)) and "where" in [a.node.op for a in args]:
            return self._sum(args[0]) + self._sum(args[1])
        return self.builder.apply("sum", share)

    def _varies(self, term: Term) -> bool:
        if term not in self.varies:
            operands = [self.builder.terms[arg] for arg in data_args(term.node)]
            inherits = term.node.op not in REDUCERS and any(map(self._varies, operands))
            self.varies[term] = inherits or term.node.op == "column"
        return self.varies[term]

    def saved(self) -> list[Term]:
        grads = [self.grads[term] for term in self.wanted if term in self.grads]
        return [term for term in self.builder.needed(grads, self.cuts) if term in self.cuts]

    def port_of(self, saved: Term, position: int) -> Port:
        axes = () if saved in self.totals else range(self.fusion.outer_axes)
        return Port(position, tuple([(axis,) for axis in axes]))

    def gradients(self) -> tuple[list[Term], list[Port], list[Share]]:
        fusion, f = self.fusion, self.builder.apply
        reached = {term: port for term, port in self.wanted.items() if term in self.grads}
        if fusion.group_axes:
            return self._by_group(reached)
        outer = {t: tuple([a for a in p.axes if a < fusion.outer_axes]) for t, p in reached.items()}
        # A kernel sums columns over all rows, or over runs of them that all have one length.
        runs = [
            len(axes)
            for term, axes in outer.items()
            if self.varies[term] and 0 < len(axes) < fusion.outer_axes
            if axes == tuple(range(len(axes)))
        ]
        sums = [(), tuple(range(min(runs, default=0)))]

        def is_direct(term: Term) -> bool:
            is_whole = len(outer[term]) == fusion.outer_axes
            return is_whole or outer[term] in (sums if self.varies[term] else sums[:1])

        outputs, ports, shares = list[Term](), list[Port](), list[Share]()
        for position in dict.fromkeys(port.position for port in reached.values()):
            own = [term for term, port in reached.items() if port.position == position]
            parts = {reached[term].part._replace(number=0) for term in own}
            is_tiled = len(parts) == 1 and parts.pop().parts == len(own)
            is_tiled = is_tiled and (len(own) == 1 or all(self.varies[term] for term in own))
            if is_tiled and all(map(is_direct, own)):
                for term in own:
                    grad = self.grads[term]
                    if len(outer[term]) < fusion.outer_axes:
                        grad = f("total", grad, detail=len(outer[term]))
                    outputs.append(grad.to(self.dtypes[term]))
                    ports.append(reached[term]._replace(position=len(shares)))
                shares.append(Share(position))
                continue
            for term in own:
                axes = range(fusion.rank if self.varies[term] else fusion.outer_axes)
                outputs.append(self.grads[term].to(torch.float32))
                ports.append(Port(len(shares), tuple([(axis,) for axis in axes])))
                shares.append(Share(position, reached[term]))
        return outputs, ports, shares

    def _by_group(self, reached: dict[Term, Port]) -> tuple[list[Term], list[Port], list[Share]]:
        """A kernel sums over the pixels, and over whole samples, groups or a group's channels."""
        fusion, every = self.fusion, tuple(range(self.fusion.rank))
        sums = {fusion.axes_named(kept): kept for kept in ("", "n", "g", "ng", "gd", "ngd")}
        outputs, ports, shares = list[Term](), list[Port](), list[Share]()
        for term, port in reached.items():
            grad, axes = self.grads[term], port.axes if port.axes in sums else every
            if axes != every:
                grad = self.builder.apply("sum_to", grad, detail=sums[axes])
            is_direct = axes == port.axes and port.part.parts == 1
            dims = port.dims if is_direct else tuple([(a,) if a in axes else () for a in every])
            outputs.append(grad.to(self.dtypes[term] if is_direct else torch.float32))
            ports.append(Port(len(shares), dims))
            shares.append(Share(port.position, None if is_direct else port))
        return outputs, ports, shares
